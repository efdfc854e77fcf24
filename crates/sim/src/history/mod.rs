//! What the clients of a cluster asked and were told, and the check that it is linearizable. No I/O.
//!
//! Each block is a register of its own. A write that got no answer, or an error, takes effect at
//! most once, at any later time, unless its client has since been promised a fence.

mod search;

use crate::model::Tick;
use crate::model::grain::{GRAINS_PER_BLOCK, Stamp};
use crate::{Check, ensure};
use search::{NEVER, Step};
use std::collections::BTreeMap;
use std::ops::Range;

/// How many steps of a block a violation shows, on either side of the one that cannot be placed.
const SHOWN_STEPS: usize = 8;

/// Names a write that has begun.
#[derive(Clone, Copy, PartialEq)]
pub struct Ticket(usize);

struct Request {
    /// What it does to a block, but for the grains.
    step: Step,
    volume: usize,
    first_grain: usize,
    stamps: Vec<Stamp>,
}

#[derive(Default)]
pub struct History {
    requests: Vec<Request>,
    last_tick: Tick,
}

impl History {
    pub fn tick(&mut self) -> Tick {
        self.last_tick += 1;
        self.last_tick
    }

    pub fn begin_write(
        &mut self,
        client: usize,
        volume: usize,
        grains: Range<usize>,
        stamp: Stamp,
    ) -> Ticket {
        let step = Step { writer: Some(client), ..Step::during(self.tick()..NEVER, false) };
        self.requests.push(Request {
            step,
            volume,
            first_grain: grains.start,
            stamps: vec![stamp; grains.len()],
        });
        Ticket(self.requests.len() - 1)
    }

    pub fn began(&self, write: Ticket) -> Tick {
        self.requests[write.0].step.during.start
    }

    pub fn acknowledge(&mut self, write: Ticket) {
        let (now, Request { step, .. }) = (self.tick(), &mut self.requests[write.0]);
        (step.during.end, step.certain) = (now, true);
    }

    /// A write in doubt must not land after the writes that its client begins from now on.
    pub fn fence(&mut self, write: Ticket) {
        self.requests[write.0].step.fenced = self.tick();
    }

    /// At some moment `during` this time, the grains from `first_grain` on held `stamps`.
    pub fn saw(&mut self, volume: usize, first_grain: usize, stamps: Vec<Stamp>, during: Range<Tick>) {
        self.requests.push(Request { step: Step::during(during, true), volume, first_grain, stamps });
    }

    /// A fenced write is over once its client has had a later one acknowledged, on any block.
    fn deadline(&self, Request { step, volume, .. }: &Request) -> Tick {
        if step.fenced == NEVER {
            return step.during.end;
        }
        let later =
            self.requests.iter().filter(|later| later.volume == *volume && step.is_barred_by(&later.step));
        later.map(|later| later.step.during.end).min().unwrap_or(NEVER)
    }

    pub fn check(&self) -> Check {
        let mut blocks = BTreeMap::<_, Vec<Step>>::new();
        for request in &self.requests {
            let step = Step { during: request.step.during.start..self.deadline(request), ..request.step };
            for (grain, stamp) in (request.first_grain..).zip(&request.stamps) {
                let steps = blocks.entry((request.volume, grain / GRAINS_PER_BLOCK)).or_default();
                if grain == request.first_grain || grain.is_multiple_of(GRAINS_PER_BLOCK) {
                    steps.push(step.clone());
                }
                steps.last_mut().expect("just pushed").grains[grain % GRAINS_PER_BLOCK] = Some(*stamp);
            }
        }
        for ((volume, block), mut steps) in blocks {
            steps.sort_by_key(|step| step.during.start);
            let stuck = search::linearize(&steps).err();
            let shown = |at: usize| {
                let near = &steps[at.saturating_sub(SHOWN_STEPS)..steps.len().min(at + SHOWN_STEPS)];
                let near: String = near.iter().map(|step| format!("\n    {step}")).collect();
                format!("{}, among:{near}", steps[at])
            };
            ensure!(
                stuck.is_none(),
                "block {block} of v{volume} is not linearizable: no order explains {}",
                stuck.map(shown).unwrap_or_default()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn begin(history: &mut History, client: usize, stamp: u32) -> Ticket {
        history.begin_write(client, 0, 0..3, Stamp(stamp))
    }

    fn write(history: &mut History, client: usize, stamp: u32) {
        let ticket = begin(history, client, stamp);
        history.acknowledge(ticket);
    }

    fn sees(history: &mut History, stamps: [u32; 3]) -> bool {
        let during = history.tick()..history.tick();
        history.saw(0, 0, stamps.map(Stamp).to_vec(), during);
        history.check().is_ok()
    }

    #[test]
    fn a_stale_read_is_noticed() {
        let mut history = History::default();
        write(&mut history, 0, 1);
        assert!(sees(&mut history, [1; 3]));
        write(&mut history, 1, 0);
        assert!(sees(&mut history, [0; 3]));
        assert!(!sees(&mut history, [1; 3]));
    }

    #[test]
    fn a_write_in_doubt_lands_at_any_time_but_only_once() {
        for stamp in [0, 1] {
            let mut history = History::default();
            begin(&mut history, 0, stamp);
            write(&mut history, 0, 2);
            assert!(sees(&mut history, [2; 3]) && sees(&mut history, [stamp; 3]));
            write(&mut history, 0, 3);
            assert!(!sees(&mut history, [stamp; 3]));
        }
    }

    #[test]
    fn a_fenced_write_may_land_only_before_its_client_s_next() {
        for (writer, allowed) in [(0, false), (1, true)] {
            let mut history = History::default();
            let old = begin(&mut history, 0, 1);
            history.fence(old);
            write(&mut history, writer, 2);
            assert_eq!(sees(&mut history, [1; 3]), allowed);
        }
        let mut history = History::default();
        let old = begin(&mut history, 0, 1);
        history.fence(old);
        let elsewhere = history.begin_write(0, 0, 30..33, Stamp(2));
        history.acknowledge(elsewhere);
        assert!(sees(&mut history, [0; 3]) && !sees(&mut history, [1; 3]));
    }

    #[test]
    fn a_block_changes_whole_and_partial_writes_all_stay() {
        let mut history = History::default();
        begin(&mut history, 0, 1);
        assert!(!sees(&mut history, [1, 1, 0]));

        let mut history = History::default();
        let parts = [0, 2].map(|grain| history.begin_write(0, 0, grain..grain + 1, Stamp(grain as u32 + 1)));
        parts.into_iter().for_each(|part| history.acknowledge(part));
        assert!(sees(&mut history, [1, 0, 3]) && !sees(&mut history, [0, 0, 3]));
    }
}
