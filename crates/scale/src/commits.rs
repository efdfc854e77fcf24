//! Counts what a real store, on simulated disks, commits to the cluster state.

use bytes::Bytes;
use futures_util::future::try_join_all;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{
    Change, DriveId, DriveRecord, Entry, Holder, Lease, Memory, NodeId, PoolRecord, Records, Revision, State,
    StoreId, StoreRecord, decode, encode,
};
use varve_drive::{Drive, Label};
use varve_io::{LocalFuture, Result, error, mix};
use varve_pool::{Pool, Reach, Shelf};
use varve_rpc::Links;
use varve_sim::{Ending, Machine, Verbosity};
use varve_store::{
    Action, BLOCK_BYTES, Dataset, DatasetId, Key, Moment, Opening, Packer, RequestId, Resources, SessionId,
    Store, Transaction, Tuning,
};

/// Large enough for segments of the full size.
const DISK_BYTES: u64 = 6 << 30;
const VOLUME_BLOCKS: u64 = 1 << 28;
const DATASET: DatasetId = DatasetId(1);
/// Ids are as long as in the largest cluster.
const STORE: StoreId = StoreId(32_000);
const FIRST_DRIVE: u32 = 15_000;
/// Just long enough for the store to take a checkpoint after each write.
const TRICKLE_PAUSE: Duration = Duration::from_millis(2300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Idle,
    /// One small write, and a pause, to a store that holds 64 MiB.
    Trickle,
    /// The same to an empty store, whose index is so small that each write is worth a full merge.
    FirstTrickle,
    /// Random writes of 4 KiB, through the journal.
    Small,
    /// Writes of 1 MiB, into granted segments.
    Bulk,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Commits {
    pub count: u64,
    /// Of the largest, with its key.
    pub record_bytes: usize,
    pub written_bytes: u64,
    /// Simulated.
    pub seconds: f64,
}

impl Commits {
    pub fn per_byte(&self) -> f64 {
        self.count as f64 / self.written_bytes as f64
    }
}

#[derive(Default)]
struct Counter(Memory, Mutex<Commits>);

impl Counter {
    fn commits(&self) -> MutexGuard<'_, Commits> {
        self.1.lock().expect("a panic ends the process")
    }
}

impl State for Counter {
    fn get<'a>(&'a self, key: &'a str) -> LocalFuture<'a, Result<Option<Entry>>> {
        self.0.get(key)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> LocalFuture<'a, Result<Vec<Entry>>> {
        self.0.list(prefix)
    }

    fn commit(&self, changes: Vec<Change>) -> LocalFuture<'_, Result<Option<Revision>>> {
        let mut commits = self.commits();
        commits.count += 1;
        for Change { key, value, .. } in &changes {
            // In a cluster the record also names its owner, and has aged.
            let record = value.as_ref().and_then(|value| decode(value).ok()).unwrap_or_default();
            let holder = Some(Holder { node: 1000, nonce: u64::MAX });
            let record = StoreRecord { holder, core: 31, home: 1000, version: 1 << 30, ..record };
            commits.record_bytes = commits.record_bytes.max(key.len() + encode(&record).len());
        }
        self.0.commit(changes)
    }
}

async fn open(machine: &Machine, records: Records) -> Result<(Store, Rc<dyn Pool>)> {
    let shelf = Arc::new(Shelf::new(NodeId(1)));
    for id in FIRST_DRIVE..FIRST_DRIVE + 3 {
        let label = Label::new(1, DriveId(id), id.into(), DISK_BYTES);
        let drive = Drive::format(machine.open(machine.new_disk(DISK_BYTES, 4096))?, label).await;
        let drive = drive.map_err(|cause| error!(Unavailable, "{cause}"))?;
        shelf.update(|inventory| {
            let record = DriveRecord { id, size_bytes: label.capacity_bytes(), ..DriveRecord::default() };
            Arc::make_mut(&mut inventory.map).drives.push(record);
            inventory.drives.insert(DriveId(id), drive);
        });
    }
    let record =
        StoreRecord { id: STORE.0, pool: 1, tenant: "default".to_owned(), salt: 1, ..StoreRecord::default() };
    records.swap(&STORE.0.to_string(), Revision::default(), Some(&record)).await?;
    let pool =
        PoolRecord { id: 1, copies: 3, min: 2, groups: varve_placement::GROUPS, ..PoolRecord::default() };
    let reach = Reach { links: Links::new(None, shelf.clone()), shelf, core: 0 };
    let pool: Rc<dyn Pool> = varve_pool::open(reach, pool, STORE, varve_cluster::Flash::Auto);
    assert_eq!(pool.shape().segment_bytes, 32 << 20);
    let resources = Rc::new(Resources::new(64 << 20, 64 << 20, Tuning::default()));
    let store = Store::open(Opening {
        records,
        pool: pool.clone(),
        lease: Lease::default(),
        core: 0,
        resources,
        terms: Default::default(),
    })
    .await?;
    let create = Action::Create(Dataset::new(DATASET, "volume".to_owned(), vec![], None));
    store.commit(Transaction::default().change(DATASET, create), None).await?;
    Ok((store, pool))
}

async fn write_small(store: &Store, blocks: u64, at_once: u64, pause: Duration) -> Result<()> {
    let data = Bytes::from(vec![1; BLOCK_BYTES]);
    for first in (0..blocks).step_by(at_once as usize) {
        let key = |at| Key::new(DATASET, 0, mix(first, at + at_once) % VOLUME_BLOCKS);
        try_join_all(
            (0..at_once).map(|at| store.commit(Transaction::default().write(key(at), data.clone()), None)),
        )
        .await?;
        sleep(pause).await;
    }
    Ok(())
}

async fn write_bulk(store: &Store, pool: &dyn Pool, mebibytes: u64) -> Result<()> {
    let (id, data) = (SessionId { caller: 1, attempt: 1 }, vec![1; 1 << 20]);
    store.begin_session(id, (DATASET, Moment::NOW), false, None).await?;
    let resources = Resources::new(64 << 20, 64 << 20, Tuning::default());
    let (session, mut number) = (store.sessions().get(id)?, 0);
    while number < mebibytes {
        let mut packer = Packer::new(store.grant(&session).await?, pool, &resources)?;
        while number < mebibytes
            && let Some(append) = packer.append(pool, &data)
        {
            let (request, key) = (RequestId { number, floor: number }, Key::new(DATASET, 0, number << 8));
            store.commit_placed(&session, request, key, append.await?).await?;
            number += 1;
        }
        store.give_back(id.caller, packer.segment());
    }
    Ok(())
}

/// Writes this much, or for the slow loads waits about as many seconds.
pub fn count_commits(load: Load, mebibytes: u64) -> Result<Commits> {
    let (machine, counter) = (Machine::new(0, Verbosity::Quiet), Arc::new(Counter::default()));
    let main = async {
        let (store, pool) = open(&machine, Records(counter.clone())).await?;
        if load == Load::Trickle {
            write_small(&store, 64 << 8, 256, Duration::ZERO).await?;
        }
        sleep(Duration::from_secs(60)).await;
        counter.commits().count = 0;
        let (began, before_bytes) = (Instant::now(), store.health().await.written_bytes);
        match load {
            Load::Idle => sleep(Duration::from_secs(mebibytes)).await,
            Load::Trickle | Load::FirstTrickle => {
                write_small(&store, mebibytes / 2, 1, TRICKLE_PAUSE).await?
            }
            Load::Small => write_small(&store, mebibytes << 8, 256, Duration::ZERO).await?,
            Load::Bulk => write_bulk(&store, &*pool, mebibytes).await?,
        }
        let (written_bytes, seconds) =
            (store.health().await.written_bytes - before_bytes, began.elapsed().as_secs_f64());
        Ok(Commits { written_bytes, seconds, ..*counter.commits() })
    };
    machine.run(Ending::Kill, main).expect("no crash is planned")
}
