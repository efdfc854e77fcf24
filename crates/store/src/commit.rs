//! A commit in two steps, for a dataset that decides each transaction from those queued before it.
//!
//! Invariant: transactions take effect in the order in which they are queued. When one fails, so do
//! all that are queued behind it, and [`Store::failures`] rises before anything else is queued.

use crate::session::Session;
use crate::store::Store;
use crate::transaction::Transaction;
use varve_io::Result;
use varve_pool::{Reserve, Tier};

/// Leave to queue one transaction.
pub struct Admitted {
    bytes: u64,
}

impl Store {
    /// Waits for room. The transaction may then still gain a few rows.
    pub async fn admit(&self, transaction: &Transaction) -> Result<Admitted> {
        self.0.admit(transaction).await.map(|()| Admitted { bytes: transaction.bytes() })
    }

    /// Queues it at once. The future says when it is durable on every copy, and visible.
    pub fn submit(
        &self,
        admitted: Admitted,
        transaction: Transaction,
        session: Option<&Session>,
    ) -> Result<impl Future<Output = Result<()>>> {
        assert!(transaction.blocks <= 256 && !transaction.effects.is_empty());
        self.0.check()?;
        session.map_or(Ok(()), Session::check)?;
        self.0.sources.vet(&transaction)?;
        self.0.admission.charge(transaction.bytes().saturating_sub(admitted.bytes));
        let deletes = transaction.reserve() == Reserve::Delete;
        let landed = self.0.enqueue(transaction);
        Ok(async move {
            landed.await?;
            if deletes {
                // Writers of other stores must hear that there is hope before they give up.
                self.0.desk.wake.notify_one();
            }
            Ok(())
        })
    }

    /// How often the journal has given up on all that was queued.
    pub fn failures(&self) -> u64 {
        self.0.journal.failures.get()
    }

    /// Waits until all that is queued now has taken effect or has failed.
    pub async fn settle(&self) -> Result<()> {
        self.0.drain_journal().await
    }

    /// About how much more data the pool would take.
    pub fn room_bytes(&self) -> u64 {
        self.0.unreserved_bytes(Tier::Capacity).min(self.0.quota_left_bytes())
    }
}
