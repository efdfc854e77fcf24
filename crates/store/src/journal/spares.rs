//! Puts empty journal segments on record ahead of their use, so that no write waits for the
//! cluster state.

use crate::owner::Owner;
use prost::Message;
use std::rc::Rc;
use std::time::Duration;
use varve_io::sabotage::{Fault, broken};
use varve_pool::{PoolError, Tier};

/// Spares take no space until they are written. They are made in batches, to share a publication.
const MOST_SPARES: usize = 6;
const FEWEST_SPARES: usize = 3;
/// Drives that keep failing use spares up. They must not fill the tables that a checkpoint needs.
const MOST_ON_RECORD: usize = 128;

pub async fn keep_spares(owner: Rc<Owner>) {
    let journal = &owner.journal;
    if owner.wait_until(|| owner.desk.settled.get()).await.is_err() {
        return;
    }
    loop {
        let spares = journal.spares.borrow().len();
        if spares >= FEWEST_SPARES {
            journal.spare_taken.notified().await;
            continue;
        }
        // The pen also keeps the sweep away from segments that are not on record yet.
        let mut pen = owner.recorder.take().await;
        let create = |_| owner.create(owner.next_number(), Tier::Log, 0);
        let wanted = if owner.pool().writable() && owner.view().journal.len() < MOST_ON_RECORD {
            MOST_SPARES - spares
        } else {
            0
        };
        let mut made = Vec::new();
        for outcome in futures_util::future::join_all((0..wanted).map(create)).await {
            match outcome {
                Ok(layout) => made.push(Rc::new(layout)),
                Err(PoolError::Fenced) => return owner.halt_fenced(),
                Err(_) => owner.desk.sweep_wanted.set(true),
            }
        }
        if made.is_empty() {
            drop(pen);
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        }
        let encoded =
            made.iter().filter(|_| !broken(Fault::UnrecordedJournal)).map(|layout| layout.encode_to_vec());
        if pen.publish(owner.pool(), |record| record.journal.extend(encoded)).await.is_err() {
            return owner.halt_fenced();
        }
        owner.update(|view| view.journal.extend(made.iter().map(|layout| (layout.number, layout.clone()))));
        journal.spares.borrow_mut().extend(made);
        journal.wake.notify_one();
    }
}
