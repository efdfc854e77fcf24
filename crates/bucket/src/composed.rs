//! Swift's large objects, which stand for other objects in a row.
//!
//! Invariants: a segment comes only from a bucket of the same tenant that the reader's [`Gate`] admits.
//! One that has changed since the list was made fails the read, and is never passed off as the old.

use crate::bucket::{Bucket, Opened, Source};
use crate::fault::{Fault, Outcome};
use crate::listing::{Entry, Query};
use crate::object::{Composed, Description, Object};
use crate::reader::Reader;
use crate::writer::Content;
use bytes::Bytes;
use md5::{Digest, Md5};
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use varve_io::{LocalFuture, Payload, error};

pub const MAX_DYNAMIC_SEGMENTS: usize = 10_000;
/// How deep manifests may lie in each other, the outermost included.
pub const MAX_NESTING: usize = 10;

/// Whether a reader may read a bucket's objects, or with `true`, list them as well.
pub type Gate = Rc<dyn Fn(&Bucket, bool) -> bool>;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Segment {
    #[prost(string, tag = "1")]
    pub bucket: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// This and the size are what [`Object::as_segment`] gave when the list was made.
    #[prost(string, tag = "3")]
    pub etag: String,
    #[prost(uint64, tag = "4")]
    pub size_bytes: u64,
    /// The part of it that is used.
    #[prost(uint64, tag = "5")]
    pub offset_bytes: u64,
    #[prost(uint64, tag = "6")]
    pub length_bytes: u64,
    /// Stands in place of an object.
    #[prost(bytes = "vec", optional, tag = "7")]
    pub data: Option<Vec<u8>>,
    /// It is a static large object itself.
    #[prost(bool, tag = "8")]
    pub is_nested: bool,
    #[prost(string, tag = "9")]
    pub content_type: String,
    #[prost(uint64, tag = "10")]
    pub modified_ms: u64,
}

/// The data of a static large object.
#[derive(prost::Message)]
struct Manifest {
    #[prost(message, repeated, tag = "1")]
    segments: Vec<Segment>,
}

impl Object {
    fn as_static(&self) -> Option<&Composed> {
        self.description.composed.as_ref().filter(|composed| composed.location.is_none())
    }

    /// Its size and ETag, which for a static large object are those of its segments together.
    pub fn as_segment(&self) -> (u64, &str) {
        self.as_static()
            .map_or((self.size_bytes, &self.description.etag), |whole| (whole.size_bytes, &whole.etag))
    }
}

impl Opened {
    /// Those of a static large object. Any other has none.
    pub async fn segments(&self) -> Outcome<Vec<Segment>> {
        if self.object.as_static().is_none() {
            return Ok(Vec::new());
        }
        let (mut reader, mut bytes) = (self.read(0..self.object.size_bytes), Vec::new());
        while let Some(payload) = reader.next().await? {
            payload.iter().for_each(|slice| bytes.extend_from_slice(slice));
        }
        Ok(varve_cluster::decode::<Manifest>(&bytes)?.segments)
    }
}

impl Bucket {
    /// What to put as the data of a static large object.
    pub async fn manifest(&self, segments: Vec<Segment>) -> Outcome<Content> {
        let bytes = varve_cluster::encode(&Manifest { segments });
        let mut writer = self.writer(None, bytes.len() as u64)?;
        writer.write(&bytes).await?;
        writer.finish().await
    }

    /// Turns a large object of this bucket into a plain one with its segments' data, and gives any
    /// other back as it is. `None` if the gate refuses a segment's bucket. A read fails with
    /// [`Fault::BadPart`] at a segment that is missing or has changed.
    pub async fn compose(&self, opened: Opened, gate: Gate) -> Outcome<Option<Opened>> {
        let Some(composed) = &opened.object.description.composed else { return Ok(Some(opened)) };
        let reach = Reach { home: self.clone(), gate };
        let (segments, etag) = match composed.location.as_ref().and_then(|location| location.split_once('/'))
        {
            Some((bucket, prefix)) => {
                let Some(segments) = reach.list(bucket, prefix).await? else { return Ok(None) };
                let digest = segments.iter().fold(Md5::new(), |md5, segment| md5.chain_update(&segment.etag));
                let etag =
                    format!("{:032x}-{}", u128::from_be_bytes(digest.finalize().into()), segments.len());
                (segments, etag)
            }
            None => {
                let segments = opened.segments().await?;
                let stored = segments.iter().filter(|segment| segment.data.is_none());
                for bucket in stored.map(|segment| &segment.bucket).collect::<BTreeSet<_>>() {
                    if reach.open(bucket, false).await.map_err(missing)?.is_none() {
                        return Ok(None);
                    }
                }
                (segments, opened.object.description.etag.clone())
            }
        };
        let size_bytes = segments.iter().try_fold(0u64, |sum, segment| sum.checked_add(segment.length_bytes));
        let size_bytes = size_bytes.ok_or_else(|| error!(Invalid, "the segments together are too large"))?;
        let description = Description { etag, composed: None, checksum: None, ..opened.object.description };
        Ok(Some(Opened {
            object: Object { size_bytes, description, parts: 0, ..opened.object },
            parts: Vec::new(),
            source: Source::Composed(Rc::new(Plan { reach, segments, depth: 1 })),
        }))
    }
}

fn missing(fault: Fault) -> Fault {
    match fault {
        Fault::NoBucket | Fault::NoObject | Fault::Marker { .. } => Fault::BadPart,
        fault => fault,
    }
}

#[derive(Clone)]
struct Reach {
    home: Bucket,
    gate: Gate,
}

impl Reach {
    async fn open(&self, name: &str, lists: bool) -> Outcome<Option<Bucket>> {
        // What lies beside a manifest in a snapshot is read from that snapshot.
        let bucket = match name {
            _ if name == self.home.name() => self.home.clone(),
            // A gate judges a bucket, and may not mean to open its snapshots.
            _ if name.contains('@') => return Ok(None),
            _ => self.home.buckets.get(name).await?,
        };
        if bucket.tenant() != self.home.tenant() {
            return Err(Fault::NoBucket);
        }
        Ok((self.gate)(&bucket, lists).then_some(bucket))
    }

    async fn list(&self, name: &str, prefix: &str) -> Outcome<Option<Vec<Segment>>> {
        let Some(bucket) = self.open(name, true).await? else { return Ok(None) };
        let query = Query { prefix: prefix.to_owned(), limit: MAX_DYNAMIC_SEGMENTS, ..Query::default() };
        let listing = bucket.list(query).await?;
        if listing.is_truncated {
            return Err(error!(
                Invalid,
                "a dynamic large object has at most {MAX_DYNAMIC_SEGMENTS} segments"
            )
            .into());
        }
        let segment = |entry| {
            let Entry::Object { name: object_name, object, .. } = entry else { return None };
            let (size_bytes, etag) = object.as_segment();
            let (bucket, name, etag) = (name.to_owned(), object_name, etag.to_owned());
            Some(Segment { bucket, name, etag, size_bytes, length_bytes: size_bytes, ..Segment::default() })
        };
        Ok(Some(listing.entries.into_iter().filter_map(segment).collect()))
    }
}

pub(crate) struct Plan {
    reach: Reach,
    segments: Vec<Segment>,
    depth: usize,
}

/// A reader's place in a plan.
#[derive(Default)]
pub(crate) struct Cursor {
    /// The first segment that may hold what is yet to be read, and where in the whole it starts.
    index: usize,
    start_bytes: u64,
    reader: Option<Box<Reader>>,
}

impl Plan {
    /// The next bytes, which it takes off the front of `range`. Boxed, because readers nest.
    pub fn next<'a>(
        &'a self,
        cursor: &'a mut Cursor,
        range: Option<&'a mut Range<u64>>,
    ) -> LocalFuture<'a, Outcome<Option<Payload>>> {
        Box::pin(async move {
            let Some(range) = range else { return Ok(None) };
            loop {
                if let Some(reader) = &mut cursor.reader
                    && let Some(payload) = reader.next().await?
                {
                    return Ok(Some(payload));
                }
                cursor.reader = None;
                if range.is_empty() {
                    return Ok(None);
                }
                let (segment, start_bytes) = (&self.segments[cursor.index], cursor.start_bytes);
                (cursor.index, cursor.start_bytes) = (cursor.index + 1, start_bytes + segment.length_bytes);
                let end = range.end.min(cursor.start_bytes);
                if range.start >= end {
                    continue;
                }
                let within = |at| at - start_bytes + segment.offset_bytes;
                let part = within(std::mem::replace(&mut range.start, end))..within(end);
                if let Some(data) = &segment.data {
                    let data = Bytes::copy_from_slice(&data[part.start as usize..part.end as usize]);
                    return Ok(Some(Payload::from_buf([data])));
                }
                cursor.reader = Some(Box::new(self.open(segment).await.map_err(missing)?.read(part)));
            }
        })
    }

    async fn open(&self, segment: &Segment) -> Outcome<Opened> {
        let bucket = self.reach.open(&segment.bucket, false).await?.ok_or(Fault::BadPart)?;
        let mut opened = bucket.get(&segment.name, None).await?;
        let is_encrypted = opened.object.description.customer_key.is_some();
        if is_encrypted || opened.object.as_segment() != (segment.size_bytes, &segment.etag) {
            return Err(Fault::BadPart);
        }
        if opened.object.as_static().is_some() {
            if self.depth == MAX_NESTING {
                return Err(error!(Invalid, "large objects nest at most {MAX_NESTING} deep").into());
            }
            let plan =
                Self { reach: self.reach.clone(), segments: opened.segments().await?, depth: self.depth + 1 };
            (opened.source, opened.parts) = (Source::Composed(Rc::new(plan)), Vec::new());
            opened.object.size_bytes = segment.size_bytes;
        }
        Ok(opened)
    }
}
