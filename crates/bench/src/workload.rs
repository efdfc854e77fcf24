//! Which operation comes next. An *item* is a block, an object or a file of a dataset.

use crate::noise::Random;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Makes every item, in order.
    Fill,
    Read,
    Write,
    /// 70% reads.
    Mixed,
    /// 40% reads and 40% writes of pages, mostly at hot spots, and 20% appends to a log.
    Database,
    SequentialRead,
    SequentialWrite,
    /// See [`FILE_SERVER`].
    FileServer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Make,
    Read,
    Write,
    LookUp,
    Stat,
    List,
    SetMode,
    Create,
    Rename,
    Remove,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub verb: Verb,
    pub item: u64,
    pub items: u32,
}

/// In percent.
const FILE_SERVER: [(Verb, u64); 9] = [
    (Verb::LookUp, 25),
    (Verb::Stat, 25),
    (Verb::Read, 12),
    (Verb::List, 5),
    (Verb::Write, 8),
    (Verb::SetMode, 5),
    (Verb::Create, 8),
    (Verb::Rename, 4),
    (Verb::Remove, 8),
];

const PAGE_ITEMS: u32 = 2;
/// The log is the last sixteenth. The pages are in 16 tables, and the first twentieth of each is hot.
const TABLES: u64 = 16;
const HOT_PART: u64 = 20;
const HOT_PERCENT: u64 = 80;
pub const LEAST_DATABASE_ITEMS: u64 = 1024;

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fill => "fill",
            Self::Read => "read",
            Self::Write => "write",
            Self::Mixed => "mixed",
            Self::Database => "database",
            Self::SequentialRead => "sequential-read",
            Self::SequentialWrite => "sequential-write",
            Self::FileServer => "file-server",
        }
    }
}

impl Verb {
    pub fn is_write(self) -> bool {
        !matches!(self, Self::Read | Self::LookUp | Self::Stat | Self::List)
    }
}

/// One client's operations, without end.
pub struct Operations {
    workload: Workload,
    items: u64,
    random: Random,
    cursor: u64,
}

impl Operations {
    pub fn new(workload: Workload, items: u64, seed: u64) -> Self {
        let mut random = Random::new(seed);
        // Clients that stream start apart.
        let cursor = if workload == Workload::Fill { 0 } else { random.below(items) };
        Self { workload, items, random, cursor }
    }

    pub fn draw(&mut self) -> Operation {
        let (percent, any) = (self.random.below(100), self.random.below(self.items));
        let (verb, item) = match self.workload {
            Workload::Fill => (Verb::Make, self.advance(self.items)),
            Workload::SequentialRead => (Verb::Read, self.advance(self.items)),
            Workload::SequentialWrite => (Verb::Write, self.advance(self.items)),
            Workload::Read => (Verb::Read, any),
            Workload::Mixed if percent < 70 => (Verb::Read, any),
            Workload::Write | Workload::Mixed => (Verb::Write, any),
            Workload::FileServer => (file_verb(percent), any),
            Workload::Database => return self.database(percent),
        };
        Operation { verb, item, items: 1 }
    }

    fn advance(&mut self, items: u64) -> u64 {
        self.cursor += 1;
        (self.cursor - 1) % items
    }

    fn database(&mut self, percent: u64) -> Operation {
        let log_items = self.items / 16;
        let log_start = self.items - log_items;
        if percent >= 80 {
            return Operation { verb: Verb::Write, item: log_start + self.advance(log_items), items: 1 };
        }
        let table_pages = log_start / u64::from(PAGE_ITEMS) / TABLES;
        let hot_pages = table_pages / HOT_PART;
        let within = match self.random.below(100) < HOT_PERCENT {
            true => self.random.below(hot_pages),
            false => hot_pages + self.random.below(table_pages - hot_pages),
        };
        let page = self.random.below(TABLES) * table_pages + within;
        let verb = if percent < 40 { Verb::Read } else { Verb::Write };
        Operation { verb, item: page * u64::from(PAGE_ITEMS), items: PAGE_ITEMS }
    }
}

fn file_verb(percent: u64) -> Verb {
    let mut below = 0;
    let found = FILE_SERVER.iter().find(|(_, share)| {
        below += share;
        percent < below
    });
    found.expect("the shares add up to 100").0
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn sample(workload: Workload, items: u64) -> Vec<Operation> {
        let mut operations = Operations::new(workload, items, 1);
        (0..100_000).map(|_| operations.draw()).collect()
    }

    fn percent(all: &[Operation], which: impl Fn(&&Operation) -> bool) -> usize {
        (100 * all.iter().filter(which).count() + all.len() / 2) / all.len()
    }

    #[test]
    fn each_mix_has_its_share_of_writes() {
        use Workload::*;
        for (workload, writes) in [(Read, 0), (Mixed, 30), (FileServer, 33), (Database, 60), (Write, 100)] {
            assert_eq!(
                percent(&sample(workload, 1 << 20), |one| one.verb.is_write()),
                writes,
                "{workload:?}"
            );
        }
    }

    #[test]
    fn a_twentieth_of_the_pages_takes_four_fifths_of_the_requests() {
        let (mut counts, mut all) = (vec![0; 4800], sample(Workload::Database, 10_240));
        all.retain(|one| one.items == PAGE_ITEMS);
        all.iter().for_each(|one| counts[one.item as usize / 2] += 1);
        counts.sort_unstable();
        assert!((79..=80).contains(&(100 * counts[4560..].iter().sum::<usize>() / all.len())));
    }

    #[test]
    fn a_fill_misses_nothing() {
        assert!(sample(Workload::Fill, 100_000).iter().map(|one| one.item).eq(0..100_000));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_lies_past_the_end(items in LEAST_DATABASE_ITEMS..3000, seed: u64) {
            for workload in [Workload::Database, Workload::Mixed, Workload::SequentialRead] {
                let mut operations = Operations::new(workload, items, seed);
                prop_assert!((0..300).map(|_| operations.draw()).all(|one| one.item + u64::from(one.items) <= items));
            }
        }
    }
}
