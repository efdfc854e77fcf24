//! Opens a store. There is no other way than taking it over, so every start tests recovery.
//!
//! The order matters: raise the epoch, fence the drives, replay, protect the tail again, publish.

use crate::journal;
use crate::manifest;
use crate::media::{Media, PATIENCE};
use crate::owner::{Owner, add};
use crate::recorder::Recorder;
use crate::resources::Resources;
use crate::store::Store;
use crate::upkeep::Upkeep;
use crate::view::View;
use prost::Message;
use std::collections::BTreeMap;
use std::rc::Rc;
use tokio::task::spawn_local;
use varve_cluster::{Epoch, Lease, Records, StoreRecord};
use varve_io::sabotage::{Fault, broken};
use varve_io::{LocalFuture, Result, error, fail};
use varve_pool::{Layout, Pool};

pub struct Opening {
    pub records: Records,
    pub pool: Rc<dyn Pool>,
    pub lease: Lease,
    pub resources: Rc<Resources>,
}

impl Store {
    /// If too few drives are up to write, the store serves reads, and finishes its takeover when
    /// enough are back. Until then a read may see a write that was never acknowledged and that
    /// another takeover, from other drives, would not find.
    pub fn open(opening: Opening) -> LocalFuture<'static, Result<Self>> {
        let id = opening.pool.store();
        // Boxed, so that the store's tasks are compiled in this crate and not in each caller's.
        Box::pin(
            async move { take_over(opening).await.map_err(|error| error.about(format!("{id} cannot open"))) },
        )
    }
}

async fn take_over(Opening { records, pool, lease, resources }: Opening) -> Result<Store> {
    let found = records.get::<StoreRecord>(&pool.store().0.to_string()).await?;
    let mut current = found.ok_or_else(|| error!(NotFound, "it is not in the cluster state"))?;
    let age = (current.record.generation, current.record.version);
    if pool.newest_note().await.is_some_and(|note| note.age() > age) && !broken(Fault::TrustStaleState) {
        fail!(
            Conflict,
            "the node's directory is older than the drives; stop the node and run `varve recover`"
        );
    }
    current.record.epoch += 1;
    current.record.version += 1;
    current.revision = records.swap(&current.name, current.revision, Some(&current.record)).await?;
    let epoch = Epoch(current.record.epoch);
    let fenced = pool.fence(epoch).await?;

    let media = Media::new(pool, current.record.salt);
    let checkpoint = manifest::load(&media, &current.record.root).await?;
    let mut journal = BTreeMap::new();
    for encoded in &current.record.journal {
        let layout = Layout::decode(&encoded[..])
            .map_err(|cause| error!(Damaged, "its record is malformed: {cause}"))?;
        journal.insert(layout.number, Rc::new(layout));
    }
    let last_number = journal.keys().copied().fold(checkpoint.last_number, u64::max);
    let view = View {
        tree: Rc::new(checkpoint.tree),
        journal,
        catalog: checkpoint.cut.catalog.clone(),
        ..View::default()
    };
    let owner = Rc::new(Owner::new(epoch, lease, media, Recorder::new(records, current), resources, view));
    owner.last_number.set(last_number);
    owner.fresh.borrow_mut().position = checkpoint.cut.position;
    journal::replay(&owner, &fenced).await?;

    add(&owner.resources.stores, 1);
    owner.tasks.replace(vec![
        spawn_local(journal::write(owner.clone())).abort_handle(),
        spawn_local(journal::keep_spares(owner.clone())).abort_handle(),
        spawn_local(Upkeep::new(owner.clone(), checkpoint.cut).run()).abort_handle(),
    ]);
    let ready = owner.wait_until(|| owner.desk.settled.get() || !owner.pool().writable());
    tokio::time::timeout(PATIENCE, ready).await.unwrap_or(Ok(()))?;
    Ok(Store(owner))
}
