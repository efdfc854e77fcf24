//! An index page: sorted entries in rows of one width, searched without being unpacked.
//!
//! Each column holds a difference from the page's least value, in as few bytes as the page needs.
//! A volume written at random takes about seven bytes a block.

use super::Entry;
use crate::key::{Address, BLOCK_BYTES, Key};
use varve_io::{Result, fail};
use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const FORMAT: u8 = 1;
const HEADER_BYTES: usize = size_of::<Header>();
/// Any field is loaded as 16 bytes, so that much is left over at the end.
const ROWS_BYTES: usize = BLOCK_BYTES - HEADER_BYTES - 16;
/// Among keys that are drawn at random, a row is seldom further than this from its even place.
const NEAR_ROWS: usize = 16;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    format: u8,
    /// Of key, blocks less one, generation, and address plus one or zero for a hole.
    widths: [u8; 4],
    rows: U16,
    key: U128,
    generation: U64,
    address: U64,
}

impl Header {
    fn row_bytes(&self) -> usize {
        self.widths.iter().map(|width| usize::from(*width)).sum()
    }
}

pub struct Page {
    header: Header,
    row_bytes: usize,
    /// Rows for each key between its first and its last.
    density: f32,
    bytes: Box<[u8; BLOCK_BYTES]>,
}

impl Page {
    pub fn parse(block: &[u8]) -> Result<Self> {
        let bytes: Box<[u8; BLOCK_BYTES]> = Box::<[u8]>::from(block).try_into().expect("a page is one block");
        let (header, _) = Header::read_from_prefix(&bytes[..]).expect("a page holds a header");
        let too_wide = header.widths.iter().zip([16, 8, 8, 8]).any(|(width, most)| *width > most);
        let too_long = header.row_bytes() * usize::from(header.rows.get()) > ROWS_BYTES;
        if header.format != FORMAT || too_wide || too_long {
            fail!(Damaged, "an index page has format {}, or is malformed", header.format);
        }
        Ok(Self::new(header, bytes))
    }

    fn new(header: Header, bytes: Box<[u8; BLOCK_BYTES]>) -> Self {
        let page = Self { header, row_bytes: header.row_bytes(), density: 0.0, bytes };
        let keys = page.len().checked_sub(1).map_or(0, |last| page.last_key(last));
        Self { density: page.len() as f32 / (keys as f32 + 1.0), ..page }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..]
    }

    pub fn len(&self) -> usize {
        self.header.rows.get().into()
    }

    #[inline]
    fn field(&self, at: &mut usize, column: usize) -> u128 {
        let width = self.header.widths[column];
        let raw = u128::from_le_bytes(self.bytes[*at..*at + 16].try_into().expect("16 bytes"));
        *at += usize::from(width);
        raw & !u128::MAX.unbounded_shl(8 * u32::from(width))
    }

    #[inline]
    pub fn get(&self, row: usize) -> Entry {
        let at = &mut (HEADER_BYTES + row * self.row_bytes);
        Entry {
            key: Key(self.header.key.get() + self.field(at, 0)),
            blocks: self.field(at, 1) as u64 + 1,
            generation: self.header.generation.get() + self.field(at, 2) as u64,
            address: match self.field(at, 3) as u64 {
                0 => Address::HOLE,
                more => Address(self.header.address.get() + more - 1),
            },
        }
    }

    /// Of a row's entry, counted from the page's first key.
    #[inline]
    fn last_key(&self, row: usize) -> u128 {
        let at = &mut (HEADER_BYTES + row * self.row_bytes);
        self.field(at, 0).saturating_add(self.field(at, 1))
    }

    /// The first row whose entry ends after `key`.
    pub fn seek(&self, key: Key) -> usize {
        let key = key.0.saturating_sub(self.header.key.get());
        let (mut low, mut high) = (0, self.len());
        let narrow = |low: &mut usize, high: &mut usize, row: usize| {
            if (*low..*high).contains(&row) {
                if self.last_key(row) < key { *low = row + 1 } else { *high = row }
            }
        };
        // Keys are mostly spread evenly, and a search from the middle would wait for six lines of memory.
        let guess = (u64::try_from(key).unwrap_or(u64::MAX) as f32 * self.density) as usize;
        narrow(&mut low, &mut high, guess.saturating_sub(NEAR_ROWS));
        narrow(&mut low, &mut high, guess.saturating_add(NEAR_ROWS));
        while low < high {
            let middle = (low + high) / 2;
            narrow(&mut low, &mut high, middle);
        }
        low
    }
}

#[derive(Clone, Copy)]
struct Bounds {
    blocks: u64,
    generations: (u64, u64),
    addresses: (u64, u64),
}

const EMPTY: Bounds = Bounds { blocks: 1, generations: (u64::MAX, 0), addresses: (u64::MAX, 0) };

pub struct PageBuilder {
    entries: Vec<Entry>,
    bounds: Bounds,
    widths: [u8; 4],
    most_rows: usize,
}

impl PageBuilder {
    pub fn new(most_rows: usize) -> Self {
        Self { entries: vec![], bounds: EMPTY, widths: [0; 4], most_rows: most_rows.min(u16::MAX.into()) }
    }

    pub fn last(&self) -> Option<&Entry> {
        self.entries.last()
    }

    /// Returns false, and takes nothing, if the page is full.
    #[inline]
    pub fn push(&mut self, entry: Entry) -> bool {
        let widen = |(low, high): (u64, u64), value: u64| (low.min(value), high.max(value));
        let Bounds { blocks, generations, mut addresses } = self.bounds;
        if !entry.address.is_hole() {
            addresses = widen(addresses, entry.address.0);
        }
        let bounds = Bounds {
            blocks: blocks.max(entry.blocks),
            generations: widen(generations, entry.generation),
            addresses,
        };
        let width = |most: u64| (71 - most.leading_zeros() as u8) / 8;
        let keys = entry.key.0 - self.entries.first().unwrap_or(&entry).key.0;
        let widths = [
            (135 - keys.leading_zeros() as u8) / 8,
            width(bounds.blocks - 1),
            width(bounds.generations.1 - bounds.generations.0),
            width((addresses.1 + 1).saturating_sub(addresses.0)),
        ];
        let rows = self.entries.len() + 1;
        if rows > self.most_rows || rows * usize::from(widths.iter().sum::<u8>()) > ROWS_BYTES {
            return false;
        }
        (self.bounds, self.widths) = (bounds, widths);
        self.entries.push(entry);
        true
    }

    /// Takes the entries, of which there must be some.
    pub fn finish(&mut self) -> Page {
        let header = Header {
            format: FORMAT,
            widths: self.widths,
            rows: (self.entries.len() as u16).into(),
            key: self.entries[0].key.0.into(),
            generation: self.bounds.generations.0.into(),
            address: self.bounds.addresses.0.into(),
        };
        let mut bytes = Box::new([0; BLOCK_BYTES]);
        bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let mut at = HEADER_BYTES;
        for entry in self.entries.drain(..) {
            let address =
                if entry.address.is_hole() { 0 } else { entry.address.0 - header.address.get() + 1 };
            let fields = [
                entry.key.0 - header.key.get(),
                u128::from(entry.blocks - 1),
                u128::from(entry.generation - header.generation.get()),
                u128::from(address),
            ];
            for (field, width) in fields.into_iter().zip(header.widths) {
                bytes[at..at + 16].copy_from_slice(&field.to_le_bytes());
                at += usize::from(width);
            }
        }
        self.bounds = EMPTY;
        Page::new(header, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn of_any_width(most_bits: u32) -> impl Strategy<Value = u128> {
        (any::<u128>(), 0..=most_bits).prop_map(|(value, bits)| value.unbounded_shr(128 - bits))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn keeps_and_finds_what_it_took(
            rows in prop::collection::vec((of_any_width(112), of_any_width(47), of_any_width(63), of_any_width(63)), 1..300),
        ) {
            let (mut builder, mut taken, mut key) = (PageBuilder::new(usize::MAX), vec![], Key(0));
            for (gap, blocks, generation, address) in rows {
                let (blocks, generation, address) = (blocks as u64 + 1, generation as u64, Address(address as u64));
                let entry = Entry { key: Key(key.0 + gap), blocks, generation, address };
                if !builder.push(entry) {
                    break;
                }
                key = entry.end();
                taken.push(entry);
            }
            let page = Page::parse(builder.finish().bytes()).unwrap();
            prop_assert_eq!(page.len(), taken.len());
            for (row, entry) in taken.iter().enumerate() {
                prop_assert_eq!(page.get(row), *entry);
                prop_assert_eq!((page.seek(entry.key), page.seek(entry.end())), (row, row + 1));
            }
        }
    }
}
