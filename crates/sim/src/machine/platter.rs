//! The sectors of one disk, and what a crash does to them. No time, and no faults of its own.
//!
//! Invariants: a finished write is durable, and makes no other write so. An unfinished one can harm
//! only the sectors that it covers.

use crate::Dice;
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::LazyLock;
use varve_io::{SECTOR_BYTES, Span};

const RECENT_SECTORS: usize = 64;

/// The sectors of one write, by number.
pub type Sectors = Vec<(usize, Bytes)>;

pub fn garbage(dice: &Dice) -> Bytes {
    static NOISE: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..2 * SECTOR_BYTES as u64).map(|at| varve_io::mix(at, 0) as u8).collect());
    Bytes::from_static(&NOISE[dice.below(SECTOR_BYTES)..][..SECTOR_BYTES])
}

/// The numbers of the sectors that a span touches.
pub fn touched(span: &Span) -> std::ops::Range<usize> {
    let start = span.offset_bytes as usize;
    start / SECTOR_BYTES..(start + span.length_bytes).div_ceil(SECTOR_BYTES)
}

pub struct Platter {
    /// `None` reads as zeros, and takes no space on the host.
    durable: Vec<Option<Bytes>>,
    /// What a killed process left: readable, but not durable until a flush.
    cached: BTreeMap<usize, Bytes>,
    pub unfinished: BTreeMap<u64, Sectors>,
    /// Reads of these fail until they are written again.
    pub unreadable: BTreeSet<usize>,
    recent: VecDeque<usize>,
}

impl Platter {
    pub fn new(size_bytes: u64) -> Self {
        Self {
            durable: vec![None; size_bytes as usize / SECTOR_BYTES],
            cached: BTreeMap::new(),
            unfinished: BTreeMap::new(),
            unreadable: BTreeSet::new(),
            recent: VecDeque::new(),
        }
    }

    pub fn sectors(&self) -> usize {
        self.durable.len()
    }

    pub fn get(&self, sector: usize) -> Option<&Bytes> {
        self.cached.get(&sector).or(self.durable[sector].as_ref())
    }

    pub fn set(&mut self, sector: usize, bytes: Option<Bytes>) {
        self.cached.remove(&sector);
        self.unreadable.remove(&sector);
        self.durable[sector] = bytes;
    }

    pub fn read(&self, spans: &[Span]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(spans.iter().map(|span| span.length_bytes).sum());
        for span in spans {
            let (start, end) = (span.offset_bytes as usize, span.offset_bytes as usize + span.length_bytes);
            for sector in touched(span) {
                let base = sector * SECTOR_BYTES;
                let part = start.max(base) - base..end.min(base + SECTOR_BYTES) - base;
                match self.get(sector) {
                    Some(held) => bytes.extend_from_slice(&held[part]),
                    None => bytes.resize(bytes.len() + part.len(), 0),
                }
            }
        }
        bytes
    }

    pub fn land(&mut self, sectors: Sectors) {
        for (sector, bytes) in sectors {
            self.set(sector, Some(bytes));
            self.recent.push_back(sector);
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_SECTORS));
    }

    /// Leaves each sector old, new or garbage.
    pub fn tear(&mut self, sectors: Sectors, dice: &Dice) {
        let (old, garbled) = dice.one_of(&[(100, 0), (0, 0), (0, 0), (50, 0), (30, 50), (5, 5), (0, 100)]);
        for (sector, bytes) in sectors {
            if !dice.percent(old) {
                self.set(sector, Some(if dice.percent(garbled) { garbage(dice) } else { bytes }));
            }
        }
    }

    pub fn flush(&mut self) {
        for (sector, bytes) in std::mem::take(&mut self.cached) {
            self.durable[sector] = Some(bytes);
        }
    }

    /// The process dies, and the disk keeps its power.
    pub fn kill(&mut self, dice: &Dice) {
        for sectors in std::mem::take(&mut self.unfinished).into_values() {
            let arrived = dice.one_of(&[0, 60, 100, 100]);
            self.cached.extend(sectors.into_iter().filter(|_| dice.percent(arrived)));
        }
    }

    pub fn cut_power(&mut self, dice: &Dice) {
        let cached = std::mem::take(&mut self.cached).into_iter().collect();
        self.tear(cached, dice);
        for sectors in std::mem::take(&mut self.unfinished).into_values() {
            self.tear(sectors, dice);
        }
    }

    /// The sectors that hold something.
    pub fn written(&self) -> Vec<usize> {
        (0..self.sectors()).filter(|sector| self.durable[*sector].is_some()).collect()
    }

    /// The last sectors written, where the journal's tail and the newest root lie.
    pub fn recent(&self) -> Vec<usize> {
        self.recent.iter().copied().collect()
    }

    pub fn edit(&mut self, sector: usize, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.get(sector).map_or_else(|| vec![0; SECTOR_BYTES], |held| held.to_vec());
        change(&mut bytes);
        self.set(sector, Some(bytes.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the first sector holds after a kill, perhaps a flush, and a power cut, over many tries.
    fn fates(flush: bool) -> BTreeSet<&'static str> {
        let (dice, sector) = (Dice::new(0, 0), |byte| Bytes::from(vec![byte; SECTOR_BYTES]));
        let fate = |_| {
            let mut platter = Platter::new(8192);
            platter.land(vec![(0, sector(1))]);
            while platter.get(0) != Some(&sector(2)) {
                platter.unfinished.insert(0, vec![(0, sector(2))]);
                platter.kill(&dice);
            }
            platter.land(vec![(1, sector(3))]);
            if flush {
                platter.flush();
            }
            platter.cut_power(&dice);
            assert_eq!(platter.get(1), Some(&sector(3)));
            let is = |byte| platter.get(0) == Some(&sector(byte));
            [(is(1), "old"), (is(2), "new")].iter().find(|fate| fate.0).map_or("garbage", |fate| fate.1)
        };
        (0..100).map(fate).collect()
    }

    #[test]
    fn only_a_flush_makes_a_killed_write_durable() {
        assert_eq!(fates(false), ["garbage", "new", "old"].into());
        assert_eq!(fates(true), ["new"].into());
    }
}
