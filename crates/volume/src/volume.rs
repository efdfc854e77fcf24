//! A gateway's handle on one volume.

use crate::bytes_io::{Commit, Extent, Extents, Read, Write, Zero};
use crate::exports::{Inspect, Reserve};
use crate::offload::{Copy, Swap};
use crate::reservations::{Refusal, Request};
use crate::settings::Profile;
use bytes::Bytes;
use std::cell::Cell;
use varve_client::traffic::Access;
use varve_client::{Attachment, Client};
use varve_dataset::{Kind, Target};
use varve_io::{Payload, Result, fail};
use varve_store::BLOCK_BYTES;
use varve_store::{touched, trim_to};

pub const MAX_TRANSFER_BYTES: u64 = 32 << 20;
pub const MAX_SWAP_BYTES: u64 = 16 << 10;

/// One session. Any offset and length inside the volume will do. Dropping it ends the session.
///
/// A write or a zeroing is durable on every copy when it returns. Its future must not be dropped.
pub struct Volume {
    attachment: Attachment,
    size_bytes: Cell<u64>,
    read_only: bool,
}

impl Volume {
    pub async fn attach(client: &Client, target: &Target) -> Result<Self> {
        if target.kind != Kind::Volume {
            fail!(Invalid, "a {} cannot be attached as a volume", target.kind);
        }
        let attachment = varve_dataset::attach(client, target).await?;
        Ok(Self { attachment, size_bytes: target.size_bytes.into(), read_only: target.read_only })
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
        if offset.checked_add(length).is_none_or(|end| end > self.size_bytes.get()) {
            fail!(
                Invalid,
                "{length} bytes at {offset} reach past the volume's end at {}",
                self.size_bytes.get()
            );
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

    async fn admit(&self, access: Access, bytes: u64) -> impl Sized {
        let pacer = self.attachment.pacer();
        (pacer.traffic.begin(access, bytes), pacer.admit(bytes).await)
    }

    pub async fn read(&self, offset: u64, length: u32) -> Result<Payload> {
        let length = u64::from(length);
        self.check(offset, length, MAX_TRANSFER_BYTES)?;
        if length == 0 {
            return Ok(Payload::new());
        }
        let _turn = self.admit(Access::Read, length).await;
        self.attachment.pacer().probe.read(0, offset, length);
        let read = |session, may_locate| Read { session, blocks: touched(offset, length), may_locate };
        Ok(trim_to(self.attachment.read(read).await?, offset, length))
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        self.check_writable()?;
        self.check(offset, data.len() as u64, MAX_TRANSFER_BYTES)?;
        let _turn = self.admit(Access::Write, data.len() as u64).await;
        self.attachment.pacer().probe.write(0, offset, data.len() as u64);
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
        let _turn = self.admit(Access::Other, 0).await;
        Box::pin(self.attachment.change(|session, id| Zero { session, id, offset, length })).await
    }

    /// Writes `data` if the volume holds `expected`, in one step. Otherwise says which byte differs first.
    pub async fn compare_and_write(
        &self,
        offset: u64,
        expected: &[u8],
        data: &[u8],
    ) -> Result<Option<usize>> {
        assert!(expected.len() == data.len() && !data.is_empty());
        self.check_writable()?;
        self.check(offset, data.len() as u64, MAX_SWAP_BYTES)?;
        let _turn = self.admit(Access::Write, data.len() as u64).await;
        let swap =
            |session, id| Swap { session, id, offset, expected: expected.to_vec(), data: data.to_vec() };
        self.attachment.change(swap).await
    }

    /// Copies by reference as much of the start of a range as can be, and returns that length. It is zero
    /// unless both offsets start a block and the volumes share a store. The ranges must not overlap.
    pub async fn copy(
        &self,
        (source, identity): (&Target, u64),
        from: u64,
        to: u64,
        length: u64,
    ) -> Result<u64> {
        const BLOCK: u64 = BLOCK_BYTES as u64;
        self.check_writable()?;
        self.check(to, length, u64::MAX)?;
        if !(from | to).is_multiple_of(BLOCK) || length < BLOCK {
            return Ok(0);
        }
        let _turn = self.admit(Access::Other, 0).await;
        let (source, from, to, blocks) =
            ((source.dataset, identity), from / BLOCK, to / BLOCK, length / BLOCK);
        Ok(self.attachment.change(|session, id| Copy { session, id, source, from, to, blocks }).await?
            * BLOCK)
    }

    /// As it is now, without secrets. If the volume has grown, this session reaches all of it from now on.
    pub async fn inspect(&self) -> Result<Profile> {
        let profile = self.attachment.ask(Inspect).await?;
        self.size_bytes.update(|size_bytes| size_bytes.max(profile.size_bytes));
        Ok(profile)
    }

    /// For the client that the target has named.
    pub async fn reserve(&self, request: Request) -> Result<Option<Refusal>> {
        self.attachment.change(|session, id| Reserve(session, id, request)).await
    }

    /// Consecutive extents from `offset`. They may cover less than `length`.
    pub async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>> {
        self.check(offset, length, u64::MAX)?;
        let _turn = self.admit(Access::Other, 0).await;
        Box::pin(self.attachment.ask(|session| Extents { session, offset, length })).await
    }
}
