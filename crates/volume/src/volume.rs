//! A gateway's handle on one volume.

use crate::attributes::Attributes;
use crate::bytes_io::{Extent, Extents, Read, Write, Zero};
use crate::directory::Target;
use bytes::Bytes;
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_io::{Payload, Result, error, fail};
use varve_store::{Moment, SessionId, Store};

pub const MAX_TRANSFER_BYTES: u64 = 32 << 20;

/// One session. Any offset and length inside the volume will do. Dropping it ends the session.
///
/// A write or a zeroing is durable on every copy when it returns. Its future must not be dropped.
pub struct Volume {
    client: Client,
    store: StoreId,
    session: SessionId,
    size_bytes: u64,
    read_only: bool,
}

struct Attach(Target);

impl Operation for Attach {
    type Reply = SessionId;

    async fn run(self, store: &Store) -> Result<SessionId> {
        let Target { dataset, moment, size_bytes, .. } = self.0;
        let _catalog = store.lock_catalog().await;
        let changed = || error!(NotFound, "the volume has just been deleted or rolled back; connect again");
        let found = store.catalog().get(dataset).cloned().ok_or_else(changed)?;
        let unchanged = match moment {
            Moment::NOW => Attributes::read(&found.attributes)?.size_bytes >= size_bytes,
            Moment(generation) => found.snapshots.iter().any(|snapshot| snapshot.generation == generation),
        };
        if unchanged { Ok(store.sessions().begin(dataset, moment)) } else { Err(changed()) }
    }
}

struct Fence(SessionId);

impl Operation for Fence {
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        store.sessions().fence(self.0);
        Ok(())
    }
}

impl Volume {
    pub async fn attach(client: &Client, target: &Target) -> Result<Self> {
        let session = client.call(target.store, Attach(target.clone())).await?;
        let Target { store, size_bytes, read_only, .. } = *target;
        Ok(Self { client: client.clone(), store, session, size_bytes, read_only })
    }

    /// The connection is gone. Writes that have not yet entered the journal fail from now on.
    pub fn fence(&self) {
        match self.client.owned(self.store) {
            Ok(store) => store.sessions().fence(self.session),
            Err(_) => drop(self.client.cores().call(self.store, Fence(self.session))),
        }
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
        self.check(offset, length.into(), MAX_TRANSFER_BYTES)?;
        self.client.call(self.store, Read { session: self.session, offset, length: length.into() }).await
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        self.check_writable()?;
        self.check(offset, data.len() as u64, MAX_TRANSFER_BYTES)?;
        self.client.call(self.store, Write { session: self.session, offset, data }).await
    }

    /// The range reads as zeros afterwards, and its whole blocks take no space.
    pub async fn zero(&self, offset: u64, length: u64) -> Result<()> {
        self.check_writable()?;
        self.check(offset, length, u64::MAX)?;
        self.client.call(self.store, Zero { session: self.session, offset, length }).await
    }

    /// Consecutive extents from `offset`. They may cover less than `length`.
    pub async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>> {
        self.check(offset, length, u64::MAX)?;
        self.client.call(self.store, Extents { session: self.session, offset, length }).await
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.fence();
    }
}
