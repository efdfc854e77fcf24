//! A gateway's handle on one volume.

use crate::bytes_io::{Answer, Commit, Extent, Extents, Read, Write, Zero, touched, trim_to};
use crate::directory::Target;
use crate::moving::{follow, is_leaving};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::rc::Rc;
use varve_client::{Attach, Attachment, Client, Operation};
use varve_io::{LocalFuture, Payload, Result, error, fail};
use varve_store::{BLOCK_BYTES, Moment, Store, interrupted};

pub const MAX_TRANSFER_BYTES: u64 = 32 << 20;

/// One session. Any offset and length inside the volume will do. Dropping it ends the session.
///
/// A write or a zeroing is durable on every copy when it returns. Its future must not be dropped.
pub struct Volume {
    attachment: Attachment,
    size_bytes: u64,
    read_only: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Open(Target, Attach);

impl Operation for Open {
    const METHOD: u16 = 400;
    type Reply = u64;

    async fn run(self, store: &Store) -> Result<u64> {
        let Self(Target { dataset, moment, last_rollback, .. }, attach) = self;
        let _catalog = store.lock_catalog().await;
        store.check()?;
        let unchanged = store.catalog().get(dataset).is_some_and(|found| match moment {
            Moment::NOW => found.last_rollback() == last_rollback,
            Moment(generation) => found.snapshots.iter().any(|snapshot| snapshot.generation == generation),
        });
        match unchanged {
            true => attach.run(store, dataset, moment).await,
            false if is_leaving(store, dataset) => Err(interrupted()),
            false if attach.is_first() => {
                Err(error!(NotFound, "the volume has just been deleted or rolled back; connect again"))
            }
            false => Err(error!(Conflict, "the volume has been deleted or rolled back; connect again")),
        }
    }
}

impl Volume {
    pub async fn attach(client: &Client, target: &Target) -> Result<Self> {
        let present = Rc::new(RefCell::new(target.clone()));
        let (kept, finder) = (present.clone(), client.clone());
        let open = move |attach| Open(kept.borrow().clone(), attach);
        let moved = move || -> LocalFuture<'static, _> {
            let (client, present, old) = (finder.clone(), present.clone(), present.borrow().clone());
            Box::pin(async move {
                let Some(new) = follow(&client, &old).await? else { return Ok(None) };
                present.replace(new);
                Ok(Some(present.borrow().store))
            })
        };
        let attachment = Attachment::begin(client, target.store, open, moved).await?;
        Ok(Self { attachment, size_bytes: target.size_bytes, read_only: target.read_only })
    }

    /// The connection is gone. Writes that have not yet entered the journal fail from now on.
    pub fn fence(&self) {
        self.attachment.fence();
    }

    /// It cannot be resumed, as when its node has been cut off, so its client should connect again.
    pub fn has_ended(&self) -> bool {
        self.attachment.has_ended()
    }

    fn check(&self, offset: u64, length: u64, most_bytes: u64) -> Result<()> {
        if offset.checked_add(length).is_none_or(|end| end > self.size_bytes) {
            fail!(Invalid, "{length} bytes at {offset} reach past the volume's end at {}", self.size_bytes);
        }
        if length > most_bytes {
            fail!(Invalid, "a request of {length} bytes is over the limit of {most_bytes}");
        }
        Ok(())
    }

    fn check_writable(&self) -> Result<()> {
        if self.read_only {
            fail!(ReadOnly, "a snapshot is read-only; `varve clone` makes a volume from it");
        }
        Ok(())
    }

    pub async fn read(&self, offset: u64, length: u32) -> Result<Payload> {
        let length = u64::from(length);
        self.check(offset, length, MAX_TRANSFER_BYTES)?;
        if length == 0 {
            return Ok(Payload::new());
        }
        let mut may_locate = true;
        loop {
            let read = |session| Read { session, blocks: touched(offset, length), may_locate };
            let blocks = match self.attachment.ask(read).await? {
                Answer::Data(data) => Ok(data.0),
                Answer::Withheld => Err(interrupted()),
                Answer::Located(located) => Box::pin(self.attachment.fetch(located)).await,
            };
            match blocks {
                Ok(blocks) => return Ok(trim_to(blocks, offset, length)),
                Err(_) => may_locate = false,
            }
        }
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        self.check_writable()?;
        self.check(offset, data.len() as u64, MAX_TRANSFER_BYTES)?;
        let write =
            |session, id, skip, data: Bytes| Write { session, id, offset: offset + skip, data: data.into() };
        if (offset as usize | data.len()).is_multiple_of(BLOCK_BYTES)
            && self.attachment.is_bulk(offset, data.len() as u64)
        {
            let commit = |session, id, skip, placed| Commit { session, id, offset: offset + skip, placed };
            return Box::pin(self.attachment.write_in_bulk(data, commit, write)).await;
        }
        self.attachment.change(|session, id| write(session, id, 0, data.clone())).await
    }

    /// The range reads as zeros afterwards, and its whole blocks take no space.
    pub async fn zero(&self, offset: u64, length: u64) -> Result<()> {
        self.check_writable()?;
        self.check(offset, length, u64::MAX)?;
        Box::pin(self.attachment.change(|session, id| Zero { session, id, offset, length })).await
    }

    /// Consecutive extents from `offset`. They may cover less than `length`.
    pub async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>> {
        self.check(offset, length, u64::MAX)?;
        Box::pin(self.attachment.ask(|session| Extents { session, offset, length })).await
    }
}
