//! Bytes within blocks. No I/O.

use crate::key::BLOCK_BYTES;
use bytes::Buf;
use std::ops::Range;
use varve_io::Payload;

const BLOCK: u64 = BLOCK_BYTES as u64;

/// The blocks that some bytes touch.
pub fn touched(offset: u64, length: u64) -> Range<u64> {
    offset / BLOCK..(offset + length).div_ceil(BLOCK)
}

/// Cuts the blocks that some bytes touch down to those bytes.
pub fn trim_to(mut blocks: Payload, offset: u64, length: u64) -> Payload {
    let last = blocks.last_mut().expect("some block was read");
    last.truncate(last.len() - ((offset + length).next_multiple_of(BLOCK) - offset - length) as usize);
    blocks[0].advance((offset % BLOCK) as usize);
    blocks
}
