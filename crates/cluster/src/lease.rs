//! A node's right to answer reads for the stores that it owns.
//!
//! Invariant: a lease whose record is gone has run out on its holder's clock.
//!
//! The holder renews by reading its record: found undoubted, the lease holds for [`LEASE_TIME`] from
//! before that read. Whoever misses the node marks the record doubted, waits longer than that, and
//! deletes it unless the holder has cleared the mark. So a healthy cluster writes nothing, and the
//! proof needs only linearizable reads and clocks that run at nearly one rate.

use crate::{NodeId, Record, Records, Revision, Versioned};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use tokio::time::Instant;
use varve_io::sabotage::{Fault, broken};
use varve_io::{ErrorKind, Result};

pub const LEASE_TIME: Duration = Duration::from_secs(3);
/// A tenth more, for clocks that run at different rates.
const DOUBT_TIME: Duration = Duration::from_millis(3300);
/// After this long without a renewal, the next is a write. Before 3.4.42, 3.5.28 and 3.6.9, an etcd
/// that has been paused can answer a read from its past.
const READ_WITHIN: Duration = Duration::from_millis(1500);

/// Names one lease for ever.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct Holder {
    #[prost(uint32, tag = "1")]
    pub node: u32,
    #[prost(fixed64, tag = "2")]
    pub nonce: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LeaseRecord {
    #[prost(message, required, tag = "1")]
    pub holder: Holder,
    #[prost(bool, tag = "2")]
    pub doubted: bool,
    /// How often its holder has written it since making it. A record at zero proves nothing: the
    /// request that made it may have landed a second time, after it was taken away.
    #[prost(uint64, tag = "3")]
    pub writes: u64,
}

impl Record for LeaseRecord {
    const PREFIX: &'static str = "lease/";
}

/// It lapses while it cannot be renewed, and may then hold again. Once it has ended it never does.
///
/// The default is a single machine's, which has no record and holds until it is ended.
#[derive(Clone, Debug, Default)]
pub struct Lease(Arc<Term>);

#[derive(Debug, Default)]
struct Term {
    recorded: Option<(Holder, Instant)>,
    /// Counted from the instant in `recorded`.
    until_micros: AtomicU64,
    ended: AtomicBool,
}

impl Lease {
    pub fn holder(&self) -> Option<Holder> {
        self.0.recorded.map(|(holder, _)| holder)
    }

    pub fn holds(&self) -> bool {
        let in_time = |(_, began): (Holder, Instant)| {
            began.elapsed() < Duration::from_micros(self.0.until_micros.load(Ordering::Acquire))
        };
        !self.has_ended() && self.0.recorded.is_none_or(in_time)
    }

    pub fn has_ended(&self) -> bool {
        self.0.ended.load(Ordering::Acquire)
    }

    pub fn end(&self) {
        self.0.ended.store(true, Ordering::Release);
    }
}

impl Records {
    /// Fails with `Conflict` while an earlier lease of the node is on record. `nonce` must be random.
    pub async fn acquire(&self, node: NodeId, nonce: u64) -> Result<Lease> {
        let holder = Holder { node: node.0, nonce };
        let lease = Lease(Arc::new(Term { recorded: Some((holder, Instant::now())), ..Term::default() }));
        let mut revision = Revision::default();
        for writes in 0..=1 {
            let record = LeaseRecord { holder, doubted: false, writes };
            revision = self.swap(&node.0.to_string(), revision, Some(&record)).await?;
        }
        lease.0.until_micros.store(LEASE_TIME.as_micros() as u64, Ordering::Release);
        Ok(lease)
    }

    /// Extends the lease, or ends it if its record is gone.
    pub async fn renew(&self, lease: &Lease) -> Result<()> {
        let Some((holder, began)) = lease.0.recorded else { return Ok(()) };
        let (until, name) = (began.elapsed() + LEASE_TIME, holder.node.to_string());
        let is_own =
            |found: &Versioned<LeaseRecord>| found.record.holder == holder && found.record.writes > 0;
        let Some(found) = self.get::<LeaseRecord>(&name).await?.filter(is_own) else {
            lease.end();
            return Ok(());
        };
        let renewed = Duration::from_micros(lease.0.until_micros.load(Ordering::Acquire)) - LEASE_TIME;
        if found.record.doubted || began.elapsed() > renewed + READ_WITHIN {
            let record = LeaseRecord { holder, doubted: false, writes: found.record.writes + 1 };
            self.swap(&name, found.revision, Some(&record)).await?;
        }
        lease.0.until_micros.fetch_max(until.as_micros() as u64, Ordering::Release);
        Ok(())
    }

    /// Ends the lease, and spares others the wait for it to run out.
    pub async fn surrender(&self, lease: &Lease) -> Result<()> {
        lease.end();
        let Some(holder) = lease.holder() else { return Ok(()) };
        match self.get::<LeaseRecord>(&holder.node.to_string()).await? {
            Some(found) if found.record.holder == holder => {
                self.swap::<LeaseRecord>(&found.name, found.revision, None).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Takes a node's lease away, unless the node shows that it is alive. Returns whether it is gone.
    pub async fn doubt(&self, node: NodeId) -> Result<bool> {
        let Some(mut found) = self.get::<LeaseRecord>(&node.0.to_string()).await? else { return Ok(true) };
        let evict = async {
            if !std::mem::replace(&mut found.record.doubted, true) {
                found.revision = self.swap(&found.name, found.revision, Some(&found.record)).await?;
            }
            if !broken(Fault::HastyEviction) {
                tokio::time::sleep(DOUBT_TIME).await;
            }
            self.swap::<LeaseRecord>(&found.name, found.revision, None).await
        };
        match evict.await {
            Err(error) if error.kind == ErrorKind::Conflict => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Whether the lease may still hold.
    pub async fn is_leased(&self, holder: Holder) -> Result<bool> {
        let found = self.get::<LeaseRecord>(&holder.node.to_string()).await?;
        Ok(found.is_some_and(|found| found.record.holder == holder))
    }
}
