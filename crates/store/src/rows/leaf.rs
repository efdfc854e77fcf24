//! A leaf: sorted rows in a whole number of blocks. No I/O.
//!
//! It is a format byte and a count, and then for each row three varints (the key's length, the
//! value's length plus one or else zero, and the generation), the key and the value.

use super::Row;
use crate::key::BLOCK_BYTES;
use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};
use std::ops::Range;
use varve_io::{Result, error};

const FORMAT: u8 = 1;
const HEADER_BYTES: usize = 5;
const MOST_VARINT_BYTES: usize = 16;

pub struct Leaf {
    bytes: Bytes,
    starts: Vec<u32>,
    /// With its padding.
    length_bytes: usize,
}

struct Fields {
    key: Range<usize>,
    generation: u64,
    value: Option<Range<usize>>,
}

impl Fields {
    fn at(bytes: &[u8], start: usize) -> Option<Self> {
        let mut rest = bytes.get(start..)?;
        let mut number = || decode_varint(&mut rest).ok();
        let (key_bytes, value_bytes, generation) = (number()? as usize, number()? as usize, number()?);
        let key_start = bytes.len() - rest.len();
        let key = key_start..key_start.checked_add(key_bytes)?;
        let value = value_bytes.checked_sub(1).map(|length| key.end..key.end.saturating_add(length));
        Some(Self { key, generation, value }).filter(|fields| fields.end() <= bytes.len())
    }

    fn end(&self) -> usize {
        self.value.as_ref().unwrap_or(&self.key).end
    }
}

impl Leaf {
    /// The leaf at the start of `bytes`.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let outline = || {
            let count =
                bytes.strip_prefix(&[FORMAT])?.first_chunk().map(|count| u32::from_le_bytes(*count))?;
            let (mut starts, mut end) = (Vec::with_capacity(bytes.len().min(count as usize)), HEADER_BYTES);
            for _ in 0..count {
                starts.push(end as u32);
                end = Fields::at(&bytes, end)?.end();
            }
            (count > 0).then_some((starts, end.next_multiple_of(BLOCK_BYTES)))
        };
        let (starts, length_bytes) =
            outline().ok_or_else(|| error!(Damaged, "a leaf of rows is malformed"))?;
        Ok(Self { bytes, starts, length_bytes })
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn length_bytes(&self) -> usize {
        self.length_bytes
    }

    pub fn memory_bytes(&self) -> usize {
        self.length_bytes + size_of_val(&self.starts[..])
    }

    fn fields(&self, start: u32) -> Fields {
        Fields::at(&self.bytes, start as usize).expect("the leaf was parsed")
    }

    pub fn get(&self, row: usize) -> Row {
        let Fields { key, generation, value } = self.fields(self.starts[row]);
        Row { key: self.bytes.slice(key), generation, value: value.map(|value| self.bytes.slice(value)) }
    }

    /// The first row whose key is not below `key`.
    pub fn seek(&self, key: &[u8]) -> usize {
        self.starts.partition_point(|start| &self.bytes[self.fields(*start).key] < key)
    }
}

#[derive(Default)]
pub struct LeafBuilder {
    rows: Vec<u8>,
    pub count: usize,
}

impl LeafBuilder {
    /// Whether `row` fits in `least_bytes`, or in the padding of a leaf that is longer already.
    pub fn fits(&self, row: &Row, least_bytes: usize) -> bool {
        let (used, value_bytes) = (HEADER_BYTES + self.rows.len(), row.value.as_ref().map_or(0, Bytes::len));
        used + MOST_VARINT_BYTES + row.key.len() + value_bytes
            <= used.next_multiple_of(BLOCK_BYTES).max(least_bytes)
    }

    pub fn push(&mut self, row: &Row) {
        let value_bytes = row.value.as_ref().map_or(0, |value| value.len() as u64 + 1);
        for number in [row.key.len() as u64, value_bytes, row.generation] {
            encode_varint(number, &mut self.rows);
        }
        self.rows.extend_from_slice(&row.key);
        self.rows.extend_from_slice(row.value.as_deref().unwrap_or_default());
        self.count += 1;
    }

    /// Appends the leaf and its padding, and starts a new one.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        out.push(FORMAT);
        out.extend((std::mem::take(&mut self.count) as u32).to_le_bytes());
        out.append(&mut self.rows);
        out.resize(out.len().next_multiple_of(BLOCK_BYTES), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn keeps_and_finds_what_it_took(
            taken in btree_map(vec(any::<u8>(), 0..40), (any::<u64>(), proptest::option::of(0..9000usize)), 1..30),
        ) {
            let row = |(key, (generation, length)): (Vec<u8>, (u64, Option<usize>))| {
                Row { key: key.into(), generation, value: length.map(|length| vec![length as u8; length].into()) }
            };
            let (rows, mut builder, mut out): (Vec<_>, _, _) = (taken.into_iter().map(row).collect(), LeafBuilder::default(), vec![]);
            rows.iter().for_each(|row| builder.push(row));
            builder.finish(&mut out);
            let leaf = Leaf::parse(out.clone().into()).unwrap();
            prop_assert_eq!((leaf.len(), leaf.length_bytes()), (rows.len(), out.len()));
            for (at, row) in rows.iter().enumerate() {
                prop_assert_eq!((&leaf.get(at), leaf.seek(&row.key)), (row, at));
            }
        }

        #[test]
        fn a_count_beyond_its_bytes_is_refused(rest in vec(any::<u8>(), 0..200)) {
            prop_assert!(Leaf::parse([&[FORMAT, 0, 0, 0, 1][..], &rest].concat().into()).is_err());
        }
    }
}
