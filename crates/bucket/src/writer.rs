//! Takes the data of one object or part, in constant memory.
//!
//! Little data travels with the request that commits it. More goes to a draft, which nothing shows
//! until then, and which is discarded if that never comes.

use crate::bucket::{Bucket, detached};
use crate::budget::Room;
use crate::fault::{Fault, Outcome};
use crate::object::MAX_PUT_BYTES;
use crate::owner::drafts::{Begin, Commit, Data, Discard, Fill};
use crate::owner::uploads::Upload;
use crate::rows::Draft;
use bytes::Bytes;
use std::collections::VecDeque;
use varve_client::traffic::Access;
use varve_io::{ErrorKind, LocalFuture, error};
use varve_store::BLOCK_BYTES;

const BLOCK: u64 = BLOCK_BYTES as u64;
const MOST_FLIGHTS: usize = 4;

/// Discards its draft when it is dropped.
struct Guard {
    bucket: Bucket,
    draft: Option<Draft>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(draft) = self.draft {
            // If this fails, the owner finds the draft abandoned in time.
            drop(self.bucket.send(Discard(draft), ()));
        }
    }
}

pub struct Writer {
    guard: Guard,
    upload: Option<Upload>,
    most_bytes: u64,
    taken_bytes: u64,
    buffer: Option<(Vec<u8>, Room)>,
    flights: VecDeque<LocalFuture<'static, Outcome<()>>>,
}

/// Data that is ready to become an object or a part.
pub struct Content {
    pub(crate) data: Data,
    pub(crate) upload: Option<Upload>,
    size_bytes: u64,
    guard: Guard,
    _room: Option<Room>,
}

impl Content {
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub(crate) fn keep(mut self) {
        self.guard.draft = None;
    }
}

fn whole_blocks(mut data: Vec<u8>) -> Bytes {
    data.resize(data.len().next_multiple_of(BLOCK_BYTES), 0);
    data.into()
}

impl Writer {
    pub(crate) fn new(bucket: Bucket, upload: Option<Upload>, most_bytes: u64) -> Outcome<Self> {
        if most_bytes > MAX_PUT_BYTES {
            return Err(error!(Invalid, "one request may bring at most {} GiB", MAX_PUT_BYTES >> 30).into());
        }
        let guard = Guard { bucket, draft: None };
        Ok(Self { guard, upload, most_bytes, taken_bytes: 0, buffer: None, flights: VecDeque::new() })
    }

    /// After an error, or if this future is dropped, drop the writer.
    pub async fn write(&mut self, mut data: &[u8]) -> Outcome<()> {
        if data.len() as u64 > self.most_bytes - self.taken_bytes {
            return Err(error!(Invalid, "the data is longer than {} bytes", self.most_bytes).into());
        }
        while !data.is_empty() {
            if self.buffer.is_none() {
                let wanted_bytes = (self.most_bytes - self.taken_bytes).next_multiple_of(BLOCK);
                // It waits for its rate before it takes memory, which all tenants share.
                let is_first = self.taken_bytes == 0;
                self.guard.bucket.pacer().pay(is_first.into(), 0).await;
                let room = self.guard.bucket.buckets.0.writing.take(wanted_bytes).await;
                self.buffer = Some((Vec::with_capacity(room.bytes() as usize), room));
            }
            let (buffer, room) = self.buffer.as_mut().expect("it has just been made");
            let (now, later) = data.split_at(data.len().min(room.bytes() as usize - buffer.len()));
            buffer.extend_from_slice(now);
            self.guard.bucket.pacer().charge(Access::Write, now.len() as u64);
            (data, self.taken_bytes) = (later, self.taken_bytes + now.len() as u64);
            if buffer.len() as u64 == room.bytes() && self.taken_bytes < self.most_bytes {
                Box::pin(self.flush()).await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> Outcome<()> {
        let Some((buffer, room)) = self.buffer.take() else { return Ok(()) };
        let bucket = self.guard.bucket.clone();
        let begin = Begin { upload: self.upload.clone(), blocks: self.most_bytes.div_ceil(BLOCK) };
        let draft = match self.guard.draft {
            Some(draft) => draft,
            None => *self.guard.draft.insert(bucket.change(begin).await?),
        };
        let (start_bytes, is_part) = (self.taken_bytes - buffer.len() as u64, self.upload.is_some());
        self.flights.push_back(Box::pin(detached(async move {
            let (_room, attachment, data) = (room, &bucket.link.attachment, whole_blocks(buffer));
            let _turn = bucket.pacer().turn(data.len() as u64).await;
            let block = |skip_bytes| (start_bytes + skip_bytes) / BLOCK;
            let fill = |session, _, skip, data: Bytes| Fill {
                session,
                draft,
                block: block(skip),
                data: data.into(),
            };
            let commit =
                |session, id, skip, placed| Commit { session, id, draft, block: block(skip), placed };
            let outcome = match data.len() as u64 >= bucket.buckets.0.client.least_bulk_bytes() {
                true => attachment.write_in_bulk(data, commit, fill).await,
                false => attachment.change(|session, id| fill(session, id, 0, data.clone())).await,
            };
            outcome.map_err(|error| {
                if is_part && error.kind == ErrorKind::NotFound { Fault::NoUpload } else { error.into() }
            })
        })));
        self.land(MOST_FLIGHTS - 1).await
    }

    async fn land(&mut self, left: usize) -> Outcome<()> {
        while self.flights.len() > left {
            self.flights.pop_front().expect("there are some").await?;
        }
        Ok(())
    }

    /// Nothing is visible until the content is put.
    pub async fn finish(mut self) -> Outcome<Content> {
        if self.guard.draft.is_some()
            || self.taken_bytes >= self.guard.bucket.buckets.0.client.least_bulk_bytes()
        {
            Box::pin(self.flush()).await?;
            self.land(0).await?;
        }
        let (buffer, room) = self.buffer.unzip();
        let inline = || Data::Inline(whole_blocks(buffer.unwrap_or_default()).into());
        let data = self.guard.draft.map_or_else(inline, Data::Drafted);
        Ok(Content {
            data,
            upload: self.upload,
            size_bytes: self.taken_bytes,
            guard: self.guard,
            _room: room,
        })
    }
}
