//! One file's writes that are not yet durable. No I/O.
//!
//! Invariant: a piece is sent only when every earlier piece that shares a block with it is done. So
//! the file ends as if the writes had been made one by one.

use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;

const MOST_PIECES: usize = 64;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub block_bytes: u64,
    /// Small writes gather in pieces that end at multiples of this.
    pub piece_bytes: u64,
    pub sent_bytes: u64,
    pub full_bytes: u64,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { block_bytes: 4096, piece_bytes: 1 << 20, sent_bytes: 8 << 20, full_bytes: 12 << 20 }
    }
}

#[derive(Clone)]
pub struct Piece {
    /// Counts from one, in the order of the writes.
    pub number: u64,
    pub offset: u64,
    pub data: Bytes,
    is_sent: bool,
}

impl Piece {
    fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.data.len() as u64
    }
}

fn meet(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

#[derive(Default)]
pub struct Buffer {
    sizes: Sizes,
    pieces: VecDeque<Piece>,
    last_number: u64,
    /// The piece that is still growing. It is later than all others.
    tail: Vec<u8>,
    tail_offset: u64,
    /// The tail follows a whole piece, and will probably become one.
    is_streaming: bool,
    bytes: u64,
}

impl Buffer {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The writer should wait.
    pub fn is_full(&self) -> bool {
        self.bytes > self.sizes.full_bytes || self.pieces.len() > MOST_PIECES
    }

    fn tail_range(&self) -> Range<u64> {
        self.tail_offset..self.tail_offset + self.tail.len() as u64
    }

    fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.pieces.iter().map(Piece::range).chain((!self.tail.is_empty()).then(|| self.tail_range()))
    }

    pub fn end(&self) -> u64 {
        self.ranges().map(|range| range.end).max().unwrap_or(0)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.ranges().any(|own| meet(&own, range))
    }

    pub fn write(&mut self, mut offset: u64, data: Bytes) {
        let Sizes { block_bytes, piece_bytes, .. } = self.sizes;
        let length = data.len() as u64;
        // It is not copied, and so keeps a whole request's memory: under twice its own size.
        if (piece_bytes / 2..=piece_bytes).contains(&length) && (offset | length).is_multiple_of(block_bytes)
        {
            self.seal();
            self.bytes += length;
            return self.push(offset, data);
        }
        let mut rest = &data[..];
        while !rest.is_empty() {
            if !(self.tail_offset..=self.tail_range().end).contains(&offset) {
                self.seal();
                self.tail_offset = offset;
            }
            if self.tail.is_empty() && self.is_streaming {
                self.tail.reserve_exact(piece_bytes as usize);
            }
            let room = (piece_bytes - offset % piece_bytes) as usize;
            let part = rest.split_off(..room.min(rest.len())).expect("it is no longer than the rest");
            let covered = &mut self.tail[(offset - self.tail_offset) as usize..];
            let (over, beyond) = part.split_at(covered.len().min(part.len()));
            covered[..over.len()].copy_from_slice(over);
            self.tail.extend_from_slice(beyond);
            self.bytes += beyond.len() as u64;
            offset += part.len() as u64;
            if part.len() == room {
                self.seal();
            }
        }
    }

    fn push(&mut self, offset: u64, data: Bytes) {
        self.last_number += 1;
        self.pieces.push_back(Piece { number: self.last_number, offset, data, is_sent: false });
    }

    /// Lets the tail be sent. Returns the number of the last piece so far.
    pub fn seal(&mut self) -> u64 {
        self.is_streaming = self.tail.len() as u64 == self.sizes.piece_bytes;
        if !self.tail.is_empty() {
            let (offset, mut data) = (self.tail_offset, std::mem::take(&mut self.tail));
            self.tail_offset += data.len() as u64;
            data.shrink_to(2 * data.len());
            self.push(offset, data.into());
        }
        self.last_number
    }

    /// The pieces that may be sent now.
    pub fn take_ready(&mut self) -> Vec<Piece> {
        let Sizes { block_bytes, sent_bytes, .. } = self.sizes;
        let blocks = |piece: &Piece| piece.offset / block_bytes..piece.range().end.div_ceil(block_bytes);
        let (mut ready, mut ahead_bytes) = (Vec::new(), 0);
        for at in 0..self.pieces.len().min(MOST_PIECES) {
            let piece = &self.pieces[at];
            ahead_bytes += piece.data.len() as u64;
            if ahead_bytes > sent_bytes {
                break;
            }
            if !piece.is_sent
                && !self.pieces.range(..at).any(|earlier| meet(&blocks(earlier), &blocks(piece)))
            {
                ready.push(piece.clone());
                self.pieces[at].is_sent = true;
            }
        }
        ready
    }

    pub fn has_sent(&self) -> bool {
        self.pieces.iter().any(|piece| piece.is_sent)
    }

    pub fn finish(&mut self, number: u64) {
        let at = self.pieces.iter().position(|piece| piece.number == number);
        let piece = at.and_then(|at| self.pieces.remove(at)).expect("a piece is finished once");
        self.bytes -= piece.data.len() as u64;
    }

    pub fn is_done_through(&self, number: u64) -> bool {
        self.pieces.front().is_none_or(|first| first.number > number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SIZES: Sizes = Sizes { block_bytes: 4, piece_bytes: 16, sent_bytes: 48, full_bytes: 64 };

    #[test]
    fn small_writes_in_a_row_become_aligned_pieces() {
        let mut buffer = Buffer { sizes: SIZES, ..Buffer::default() };
        (0..13).for_each(|at| buffer.write(5 + 3 * at, vec![1; 3].into()));
        buffer.seal();
        let ranges: Vec<_> = buffer.take_ready().iter().map(Piece::range).collect();
        assert_eq!(ranges, [5..16, 16..32, 32..44]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_order_of_completion_gives_the_same_file(steps in prop::collection::vec((0..6, 0..80usize, 1..24usize), 1..120)) {
            let mut buffer = Buffer { sizes: SIZES, ..Buffer::default() };
            let (mut model, mut stored, mut sent, mut end) = ([0; 128], [0; 128], Vec::<Piece>::new(), 0);
            let drain = std::iter::once((3, 0, 0)).chain(std::iter::repeat_n((4, 1, 0), 400));
            for (step, (kind, at, length)) in steps.into_iter().chain(drain).enumerate() {
                let (at, length) = match kind {
                    0 => (end % 100, length),
                    1 => (at / 4 * 4, length.next_multiple_of(4)),
                    _ => (at, length),
                };
                if kind < 3 {
                    end = at + length;
                    model[at..end].fill(step as u8 + 1);
                    buffer.write(at as u64, model[at..end].to_vec().into());
                    prop_assert!(buffer.end() >= end as u64);
                } else if kind == 3 {
                    buffer.seal();
                } else if !sent.is_empty() {
                    let piece = sent.swap_remove(at % sent.len());
                    prop_assert!(!buffer.is_done_through(piece.number));
                    stored[piece.offset as usize..][..piece.data.len()].copy_from_slice(&piece.data);
                    buffer.finish(piece.number);
                }
                sent.extend(buffer.take_ready());
                prop_assert!(sent.iter().all(|piece| piece.data.len() as u64 <= SIZES.piece_bytes));
                prop_assert!(sent.iter().map(|piece| piece.data.len() as u64).sum::<u64>() <= SIZES.sent_bytes);
                prop_assert_eq!(buffer.bytes(), buffer.ranges().map(|range| range.end - range.start).sum::<u64>());
                prop_assert!((0..128).all(|at| stored[at] == model[at] || buffer.overlaps(&(at as u64..at as u64 + 1))));
            }
            prop_assert_eq!((stored, buffer.bytes()), (model, 0));
        }
    }
}
