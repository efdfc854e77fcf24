//! Opens a store. There is no other way than taking it over, so every start tests recovery.
//!
//! The order matters: see that the old owner has let go or lost its lease, raise the epoch, fence
//! the drives, replay, protect the tail again, publish.

use crate::counts::Counts;
use crate::journal;
use crate::manifest;
use crate::media::{Media, PATIENCE};
use crate::owner::{Owner, add};
use crate::recorder::Recorder;
use crate::requests::Requests;
use crate::resources::Resources;
use crate::store::Store;
use crate::terms::Terms;
use crate::upkeep::Upkeep;
use crate::view::View;
use prost::Message;
use std::collections::BTreeMap;
use std::rc::Rc;
use tokio::task::spawn_local;
use varve_cluster::{Epoch, Lease, Records, StoreRecord};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Error, ErrorKind, LocalFuture, Result, error, fail};
use varve_pool::{Layout, Pool};

pub struct Opening {
    pub records: Records,
    pub pool: Rc<dyn Pool>,
    pub lease: Lease,
    /// The caller's, so that other nodes can reach the store.
    pub core: u32,
    pub resources: Rc<Resources>,
    pub terms: Terms,
}

impl Store {
    /// If too few drives are up to write, the store serves reads, and finishes its takeover when
    /// enough are back. On a single machine a read may until then see a write that was never
    /// acknowledged and that another takeover, from other drives, would not find. In a cluster such
    /// reads wait. The caller has no other opening of this store.
    pub fn open(opening: Opening) -> LocalFuture<'static, Result<Self>> {
        let id = opening.pool.store();
        // Boxed, so that the store's tasks are compiled in this crate and not in each caller's.
        Box::pin(async move {
            let (lease, pool) = (opening.lease.clone(), opening.pool.clone());
            let explain = |error: Error| match error.kind {
                // A later owner may have deleted what this one was reading.
                ErrorKind::Damaged if !lease.holds() => error!(Unavailable, "this node's lease has run out"),
                ErrorKind::Unavailable if pool.shape().borrowed => {
                    pool.trouble().map_or(error, |trouble| error!(Unavailable, "{trouble}"))
                }
                _ => error,
            };
            take_over(opening).await.map_err(|error| explain(error).about(format!("{id} cannot open")))
        })
    }
}

async fn take_over(Opening { records, pool, lease, core, resources, terms }: Opening) -> Result<Store> {
    // The note comes first, because an owner that has lost its lease may still publish.
    let note = pool.newest_note().await;
    let found = records.get::<StoreRecord>(&pool.store().0.to_string()).await?;
    let mut current = found.ok_or_else(|| error!(NotFound, "it is not in the cluster state"))?;
    let age = (current.record.generation, current.record.version);
    if note.is_some_and(|note| note.age() > age) && !broken(Fault::TrustStaleState) {
        fail!(Conflict, "the cluster state is older than the drives; stop all nodes and run `varve recover`");
    }
    if let Some(holder) = current.record.holder.filter(|holder| Some(*holder) != lease.holder())
        && records.is_leased(holder).await?
        && !broken(Fault::IgnoreHolder)
    {
        fail!(Conflict, "node {} owns it", holder.node);
    }
    (current.record.holder, current.record.core) = (lease.holder(), core);
    current.record.vault = terms.vault;
    current.record.epoch += 1;
    current.record.version += 1;
    current.revision = records.swap(&current.name, current.revision, Some(&current.record)).await?;
    let epoch = Epoch(current.record.epoch);
    let decode = |encoded: &Vec<u8>| {
        Layout::decode(&encoded[..]).map_err(|cause| error!(Damaged, "its record is malformed: {cause}"))
    };
    let layouts = current
        .record
        .journal
        .iter()
        .chain(&current.record.grants)
        .map(decode)
        .collect::<Result<Vec<_>>>()?;
    let fenced = pool.fence(epoch, &layouts).await?;

    let (media, generation) =
        (Media::new(pool, current.record.salt, resources.keyring.clone()), current.record.generation);
    let checkpoint = manifest::load(&media, &current.record.root).await?;
    let granted: Vec<_> =
        layouts[current.record.journal.len()..].iter().map(|layout| layout.number).collect();
    let journal: BTreeMap<_, _> =
        layouts.into_iter().map(|layout| (layout.number, Rc::new(layout))).collect();
    let last_number = journal.keys().copied().fold(checkpoint.last_number, u64::max);
    let view = View {
        tree: Rc::new(checkpoint.tree),
        journal,
        catalog: checkpoint.cut.catalog.clone(),
        ..View::default()
    };
    let owner = Rc::new(Owner::new(epoch, lease, media, Recorder::new(records, current), resources, view));
    owner.terms.set(terms);
    owner.last_number.set(last_number);
    owner.fresh.borrow_mut().position = checkpoint.cut.position;
    owner.requests.replace(Requests::load(&checkpoint.cut.requests));
    owner.counts.replace(Counts::load(&checkpoint.cut.counts));
    owner.totals.lost_blocks.set(checkpoint.lost_blocks);
    owner.count_tree();
    journal::replay(&owner, &fenced, &granted).await?;

    add(&owner.resources.stores, 1);
    owner.tasks.replace(vec![
        spawn_local(journal::write(owner.clone())).abort_handle(),
        spawn_local(journal::keep_spares(owner.clone())).abort_handle(),
        spawn_local(crate::hot::keep(owner.clone(), generation)).abort_handle(),
        spawn_local(crate::dedupe::dedupe(owner.clone())).abort_handle(),
        spawn_local(Upkeep::new(owner.clone(), checkpoint.cut).run()).abort_handle(),
    ]);
    let ready = owner.wait_until(|| owner.desk.settled.get() || !owner.pool().writable());
    tokio::time::timeout(PATIENCE, ready).await.unwrap_or(Ok(()))?;
    owner.opened.set(tokio::time::Instant::now());
    Ok(Store(owner))
}
