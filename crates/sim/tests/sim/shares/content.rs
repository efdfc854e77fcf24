//! The bytes of one file in the model.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

pub const BLOCK: u64 = 4096;

/// A block that is not here must be a hole. One that is here, and all zeros, may be.
#[derive(Clone, Default)]
pub struct Content {
    pub size: u64,
    blocks: BTreeMap<u64, Rc<Vec<u8>>>,
}

/// Each block that the bytes touch, and the part of it.
pub fn parts(bytes: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    let blocks = if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) };
    blocks.map(move |block| (block, within(block, &bytes)))
}

fn within(block: u64, bytes: &Range<u64>) -> Range<usize> {
    let [start, end] =
        [bytes.start, bytes.end].map(|at| at.saturating_sub(block * BLOCK).min(BLOCK) as usize);
    start..end
}

impl Content {
    pub fn read(&self, offset: u64, length: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (block, part) in parts(offset..self.size.min(offset + length)) {
            bytes.extend_from_slice(
                &self.blocks.get(&block).map_or(&[0; BLOCK as usize][..], |data| data)[part],
            );
        }
        bytes
    }

    pub fn write(&mut self, offset: u64, mut data: &[u8]) {
        let end = offset + data.len() as u64;
        self.size = self.size.max(end);
        for (block, part) in parts(offset..end) {
            let block = self.blocks.entry(block).or_insert_with(|| vec![0; BLOCK as usize].into());
            let some = data.split_off(..part.len()).unwrap();
            Rc::make_mut(block)[part].copy_from_slice(some);
        }
    }

    pub fn punch(&mut self, bytes: Range<u64>) {
        self.blocks.retain(|block, data| {
            let part = within(*block, &bytes);
            if !part.is_empty() {
                Rc::make_mut(data)[part.clone()].fill(0);
            }
            part.len() < BLOCK as usize
        });
    }

    pub fn truncate(&mut self, size: u64) {
        self.punch(size..u64::MAX);
        self.size = size;
    }

    /// Whole blocks at like offsets keep their holes.
    pub fn copy(&mut self, offset: u64, source: &Self, from: u64, length: u64) {
        for (block, part) in parts(offset..offset + length) {
            let at = block * BLOCK + part.start as u64;
            let origin = at - offset + from;
            self.write(at, &source.read(origin, part.len() as u64));
            if part.len() == BLOCK as usize
                && origin.is_multiple_of(BLOCK)
                && !source.may_hold(origin / BLOCK)
            {
                self.blocks.remove(&block);
            }
        }
    }

    fn may_hold(&self, block: u64) -> bool {
        self.blocks.contains_key(&block)
    }

    fn must_hold(&self, blocks: Range<u64>) -> impl Iterator<Item = u64> {
        let some = self.blocks.range(blocks.start..blocks.end.max(blocks.start));
        some.filter(|(_, data)| data[..] != [0; BLOCK as usize]).map(|(block, _)| *block)
    }

    /// The runs of bytes that need not be holes.
    pub fn extents(&self) -> Vec<Range<u64>> {
        let blocks: Vec<_> = self.blocks.keys().collect();
        let runs = blocks.chunk_by(|a, b| **a + 1 == **b).flat_map(|run| run.chunks(200));
        runs.map(|run| run[0] * BLOCK..(run[run.len() - 1] + 1) * BLOCK).collect()
    }

    pub fn may_use(&self, bytes: u64) -> bool {
        (self.must_hold(0..u64::MAX).count()..=self.blocks.len()).contains(&((bytes / BLOCK) as usize))
            && bytes.is_multiple_of(BLOCK)
    }

    pub fn may_seek(&self, offset: u64, hole: bool, found: Option<u64>) -> bool {
        let first = offset / BLOCK;
        match found {
            _ if offset >= self.size => found.is_none(),
            None => !hole && self.must_hold(first..u64::MAX).next().is_none(),
            Some(at) if at < offset || at > self.size => false,
            Some(at) if hole => {
                parts(offset..at).take(self.blocks.len() + 1).all(|(block, _)| self.may_hold(block))
                    && (at == self.size || self.must_hold(at / BLOCK..at / BLOCK + 1).next().is_none())
            }
            Some(at) => {
                at < self.size
                    && self.may_hold(at / BLOCK)
                    && self.must_hold(first..at / BLOCK).next().is_none()
            }
        }
    }
}
