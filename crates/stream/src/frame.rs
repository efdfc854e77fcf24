//! A frame is [`MAGIC`], a version, a length, its contents in LZ4, and a BLAKE3 digest of all that.
//!
//! Invariant: nothing of a frame but its head is looked at before its digest has been checked.

use crate::position::NUMBERS;
use crate::{BLOCK_BYTES, Batch, Extent, Header, Row};
use bytes::Bytes;
use prost::Message;
use varve_io::{Error, Result, error, fail};

pub const MAGIC: &[u8; 7] = b"VARVEST";
const VERSION: u8 = 1;
pub const HEAD_BYTES: usize = 12;
const DIGEST_BYTES: usize = 16;
/// Also of its contents when they are unpacked. A sender keeps to about half.
pub const MOST_FRAME_BYTES: usize = 8 << 20;
const MOST_ITEMS: usize = 1 << 14;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Header(Header),
    Batch(Batch),
}

#[derive(Clone, PartialEq, Message)]
struct Contents {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(fixed64, tag = "2")]
    stream: u64,
    #[prost(string, tag = "3")]
    start: String,
    #[prost(string, tag = "4")]
    end: String,
    #[prost(message, repeated, tag = "5")]
    extents: Vec<Extent>,
    #[prost(message, repeated, tag = "6")]
    rows: Vec<Row>,
}

fn damaged(why: &str) -> Error {
    error!(Invalid, "the stream is damaged: {why}")
}

/// The length of the whole frame that starts so.
pub fn frame_bytes(head: &[u8; HEAD_BYTES]) -> Result<usize> {
    let length = u32::from_le_bytes(*head.last_chunk().expect("a head is longer")) as usize;
    if !head.starts_with(MAGIC) {
        fail!(Invalid, "this is no stream from `varve send`, or it is damaged");
    } else if head[MAGIC.len()] != VERSION {
        fail!(
            Invalid,
            "the stream is damaged, or has format {}; this release reads {VERSION}",
            head[MAGIC.len()]
        );
    } else if !(HEAD_BYTES + DIGEST_BYTES..=MOST_FRAME_BYTES).contains(&length) {
        return Err(damaged("a frame's length is wrong"));
    }
    Ok(length)
}

/// Whole frames that lie end to end. Their digests are not checked.
pub fn split_frames(mut bytes: Bytes) -> Result<Vec<Bytes>> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let length =
            bytes.first_chunk().map(frame_bytes).transpose()?.filter(|length| *length <= bytes.len());
        frames.push(bytes.split_to(length.ok_or_else(|| damaged("a frame is cut short"))?));
    }
    Ok(frames)
}

fn is_sound(&Extent { object, block, blocks, ref data }: &Extent) -> bool {
    let fits = object < NUMBERS && block < NUMBERS && (1..NUMBERS - block).contains(&blocks);
    fits && (data.is_empty() || data.len() as u64 == blocks * BLOCK_BYTES as u64)
}

impl Frame {
    pub fn encode(self) -> Bytes {
        let contents = match self {
            Self::Header(header) => Contents { header: Some(header), ..Contents::default() },
            Self::Batch(Batch { stream, start, end, extents, rows }) => Contents {
                header: None,
                stream,
                start: start.to_string(),
                end: end.to_string(),
                extents,
                rows,
            },
        };
        let packed = lz4_flex::compress_prepend_size(&contents.encode_to_vec());
        let length = HEAD_BYTES + packed.len() + DIGEST_BYTES;
        assert!(length <= MOST_FRAME_BYTES);
        let mut frame = Vec::with_capacity(length);
        [MAGIC, &[VERSION][..], &(length as u32).to_le_bytes(), &packed]
            .iter()
            .for_each(|part| frame.extend_from_slice(part));
        let digest = blake3::hash(&frame);
        frame.extend_from_slice(&digest.as_bytes()[..DIGEST_BYTES]);
        frame.into()
    }

    pub fn decode(frame: &[u8]) -> Result<Self> {
        if frame.first_chunk().map(frame_bytes).transpose()? != Some(frame.len()) {
            return Err(damaged("a frame is cut short"));
        }
        let (covered, digest) = frame.split_at(frame.len() - DIGEST_BYTES);
        if blake3::hash(covered).as_bytes()[..DIGEST_BYTES] != *digest {
            return Err(damaged("a frame's checksum is wrong"));
        }
        let unpack = || {
            let (length, packed) = lz4_flex::block::uncompressed_size(&covered[HEAD_BYTES..]).ok()?;
            let bytes = (length <= MOST_FRAME_BYTES).then(|| lz4_flex::decompress(packed, length))?.ok()?;
            let Contents { header, stream, start, end, extents, rows } =
                Contents::decode(Bytes::from(bytes)).ok()?;
            if let Some(header) = header {
                return Some(Self::Header(header));
            }
            let batch = Batch { stream, start: start.parse().ok()?, end: end.parse().ok()?, extents, rows };
            let fits = batch.extents.len() + batch.rows.len() <= MOST_ITEMS && batch.start <= batch.end;
            (fits && batch.extents.iter().all(is_sound)).then_some(Self::Batch(batch))
        };
        unpack().ok_or_else(|| damaged("a frame is malformed"))
    }

    pub fn header(self) -> Result<Header> {
        match self {
            Self::Header(header) => Ok(header),
            Self::Batch(_) => Err(damaged("its start is missing")),
        }
    }

    pub fn batch(self) -> Result<Batch> {
        match self {
            Self::Batch(batch) => Ok(batch),
            Self::Header(_) => Err(damaged("another stream starts before its end")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Position;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn batch(extent: Extent, value: Option<Vec<u8>>) -> Frame {
        let rows = vec![Row { key: "key".into(), value: value.map(Bytes::from) }];
        Frame::Batch(Batch {
            stream: 7,
            start: Position::START,
            end: Position::End,
            extents: vec![extent],
            rows,
        })
    }

    #[test]
    fn extents_that_a_store_cannot_take_are_refused() {
        let hole = |object, block, blocks| Extent { object, block, blocks, data: Bytes::new() };
        let short = Extent { data: "short".into(), ..hole(0, 0, 1) };
        for extent in
            [hole(NUMBERS, 0, 1), hole(0, 0, 0), hole(0, 1, NUMBERS - 1), hole(0, u64::MAX, 2), short]
        {
            assert!(Frame::decode(&batch(extent, None).encode()).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_frame_is_read(value in any::<Option<Vec<u8>>>(), at in any::<usize>(), flip in 1..=255u8) {
            let frame = batch(Extent { object: 1, block: 2, blocks: 1, data: vec![flip; BLOCK_BYTES].into() }, value);
            let mut bytes = frame.clone().encode().to_vec();
            let at = at % bytes.len();
            prop_assert_eq!(Frame::decode(&bytes), Ok(frame));
            prop_assert!(Frame::decode(&bytes[..at]).is_err());
            bytes[at] ^= flip;
            prop_assert!(Frame::decode(&bytes).is_err());
            // With a digest that fits, it may mean something else, but it must not panic.
            let covered = bytes.len() - DIGEST_BYTES;
            let digest = blake3::hash(&bytes[..covered]);
            bytes[covered..].copy_from_slice(&digest.as_bytes()[..DIGEST_BYTES]);
            let _ = Frame::decode(&bytes);
        }
    }
}
