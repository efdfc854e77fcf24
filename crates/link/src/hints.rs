//! What a mount has heard of its shares and files, and which nodes that makes it prefer. No I/O.
//!
//! Invariant: a hint that is wrong or missing costs only a hop between nodes.

use crate::message::{Home, UNIT_BYTES, WINDOW_UNITS};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::NodeId;
use varve_share::{FileId, ShareId};

/// How often the home of a share that is in use is asked for.
const SURVEY_PAUSE: Duration = Duration::from_secs(1);
const WINDOW_LIFE: Duration = Duration::from_secs(10);
const MOST_WINDOWS: usize = 128;
const MOST_SHARES: usize = 4096;
/// Each takes two of the few grants that a store gives out.
const MOST_WRITERS: usize = 4;

#[derive(Default)]
struct Share {
    home: Option<Home>,
    changes: u64,
    surveyed: Option<Instant>,
    is_surveying: bool,
}

struct Window {
    asked: Instant,
    /// Empty until the answer comes.
    units: Vec<Vec<NodeId>>,
}

#[derive(Default)]
pub struct Hints {
    shares: BTreeMap<ShareId, Share>,
    windows: BTreeMap<(FileId, u64), Window>,
}

impl Hints {
    fn share(&mut self, share: ShareId) -> &mut Share {
        if self.shares.len() >= MOST_SHARES && !self.shares.contains_key(&share) {
            self.shares.pop_first();
        }
        self.shares.entry(share).or_default()
    }

    pub fn home(&self, share: ShareId) -> Option<Home> {
        self.shares.get(&share)?.home
    }

    /// The share has had at least this many.
    pub fn changes(&self, share: ShareId) -> u64 {
        self.shares.get(&share).map_or(0, |share| share.changes)
    }

    pub fn note_changes(&mut self, share: ShareId, changes: u64) {
        let known = &mut self.share(share).changes;
        *known = changes.max(*known);
    }

    /// If it is, the caller asks, and then calls [`Self::end_survey`].
    pub fn is_survey_due(&mut self, share: ShareId, now: Instant) -> bool {
        let share = self.share(share);
        share.surveyed.is_none_or(|at| now >= at + SURVEY_PAUSE)
            && !std::mem::replace(&mut share.is_surveying, true)
    }

    pub fn end_survey(&mut self, share: ShareId, home: Option<Home>, now: Instant) {
        let share = self.share(share);
        (share.home, share.surveyed, share.is_surveying) = (home.or(share.home), Some(now), false);
    }

    /// The window that a read here should ask about: its own, or from half way the next.
    pub fn window_due(&mut self, file: FileId, offset: u64, now: Instant) -> Option<u64> {
        let (unit, is_young) = (offset / UNIT_BYTES, |window: &Window| now < window.asked + WINDOW_LIFE);
        let near = [unit, unit + WINDOW_UNITS / 2].map(|unit| unit / WINDOW_UNITS);
        let due =
            near.into_iter().find(|window| !self.windows.get(&(file, *window)).is_some_and(is_young))?;
        if self.windows.len() >= MOST_WINDOWS {
            self.windows.retain(|_, window| is_young(window));
        }
        // Reads that leap about a large file would otherwise ask for a window each.
        if self.windows.len() >= MOST_WINDOWS {
            return None;
        }
        self.windows.entry((file, due)).or_insert(Window { asked: now, units: Vec::new() }).asked = now;
        Some(due)
    }

    pub fn note_holders(&mut self, file: FileId, window: u64, units: Vec<Vec<NodeId>>) {
        if let Some(window) = self.windows.get_mut(&(file, window)) {
            window.units = units;
        }
    }

    /// The nodes that hold the data here, best first. They take turns by the unit.
    pub fn readers(&self, file: FileId, offset: u64) -> Vec<NodeId> {
        let unit = offset / UNIT_BYTES;
        let window = self.windows.get(&(file, unit / WINDOW_UNITS));
        let holders = window.and_then(|window| window.units.get((unit % WINDOW_UNITS) as usize));
        rotated(holders.cloned().unwrap_or_default(), unit)
    }

    /// The nodes to take a large write, best first. The owner's would put it in the journal.
    pub fn writers(&self, mut nodes: Vec<NodeId>, seed: u32, file: FileId, offset: u64) -> Vec<NodeId> {
        let Some(home) = self.home(file.share) else { return Vec::new() };
        nodes.retain(|node| *node != home.node);
        let mut nodes = rotated(nodes, seed.into());
        let few = nodes.len().min(MOST_WRITERS);
        let turn = file.inode.wrapping_add(offset / UNIT_BYTES) % few.max(1) as u64;
        nodes[..few].rotate_left(turn as usize);
        nodes
    }
}

fn rotated(mut nodes: Vec<NodeId>, turn: u64) -> Vec<NodeId> {
    let turn = turn % nodes.len().max(1) as u64;
    nodes.rotate_left(turn as usize);
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    const FILE: FileId = FileId { share: ShareId(1), view: 0, inode: 9 };

    #[test]
    fn a_stream_is_written_through_a_few_nodes_and_never_the_owner() {
        let mut hints = Hints::default();
        hints.end_survey(FILE.share, Some(Home { node: NodeId(2), core: 0 }), Instant::now());
        for count in 2..20 {
            let first =
                |unit| hints.writers((1..=count).map(NodeId).collect(), 7, FILE, unit * UNIT_BYTES)[0];
            let used: BTreeSet<_> = (0..64).map(first).collect();
            assert_eq!(used.len(), MOST_WRITERS.min(count as usize - 1));
            assert!(!used.contains(&NodeId(2)));
        }
    }

    #[test]
    fn a_stream_asks_for_each_window_once_and_ahead() {
        let (mut hints, now) = (Hints::default(), Instant::now());
        let ask = |unit| Some((unit, hints.window_due(FILE, unit * UNIT_BYTES, now)?));
        assert_eq!((0..128).filter_map(ask).collect::<Vec<_>>(), [(0, 0), (32, 1), (96, 2)]);
        hints.note_holders(FILE, 1, vec![vec![NodeId(4), NodeId(5)]; 2]);
        let first = |unit| hints.readers(FILE, unit * UNIT_BYTES).first().map(|node| node.0);
        assert_eq!([63, 64, 65, 66].map(first), [None, Some(4), Some(5), None]);
    }

    #[test]
    fn leaping_reads_ask_for_a_bounded_number_of_windows() {
        let (mut hints, now) = (Hints::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|at| hints.window_due(FILE, at << 30, now)).count(), MOST_WINDOWS);
        assert!(hints.window_due(FILE, 1 << 50, now + WINDOW_LIFE).is_some());
    }
}
