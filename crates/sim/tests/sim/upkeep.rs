//! Background work that must end, and in good time, whatever cuts it short.

use crate::site::{BLOCK, Check, Served, Site, holds, text};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::{
    DriveId, DriveRecord, Lease, Memory, PoolRecord, Records, Revision, StoreId, StoreRecord,
};
use varve_drive::{Drive, Label, PieceId};
use varve_io::{ErrorKind, Result};
use varve_node::FIRST_NODE;
use varve_pool::{Native, Reach, Shelf};
use varve_rpc::Links;
use varve_sim::{Damage, DiskId, Ending, Machine, Verbosity, ensure};
use varve_store::{Action, Dataset, DatasetId, Key, Moment, Opening, Resources, Store, Transaction, Tuning};

const DATASET: DatasetId = DatasetId(1);
const MINUTE: Duration = Duration::from_secs(60);
/// More than one chunk of the address table covers, in an order that no run of addresses follows.
const SCATTERED: usize = 1201;

async fn scatter(served: &Served, byte: u8) -> Check {
    for batch in (0..SCATTERED).collect::<Vec<_>>().chunks(16) {
        let writes = batch.iter().map(|at| served.write(at * 467 % SCATTERED, byte));
        futures_util::future::try_join_all(writes).await?;
    }
    Ok(())
}

#[test]
fn a_deleted_volume_frees_its_space_across_a_restart() {
    holds(|seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            scatter(served, 1).await?;
            sleep(Duration::from_secs(10)).await;
            served.node.delete_volume("v", false, true).await.map_err(text)?;
            served.node.create_volume("v", 1 << 30, None, None).await.map_err(text)?;
            // The merge waits until the store has been quiet for two seconds.
            sleep(Duration::from_millis(1900)).await;
            let whole = (SCATTERED * BLOCK) as u64;
            while served.node.report().await.pools[0].stored_bytes == whole {
                sleep(Duration::from_millis(1)).await;
            }
            match seed % 2 {
                0 => served.node.stop().await,
                _ => {
                    site.machine.crash_after(3 * seed);
                    sleep(Duration::from_secs(10)).await;
                }
            }
            Ok(())
        })?;
        site.serve(async |served| {
            served
                .wait_for(|report| report.pools[0].stored_bytes == 0 && report.raw_used_bytes < 200 << 10)
                .await;
            Ok(())
        })
    });
}

/// One store with one dataset, on one drive.
struct Bare {
    machine: Machine,
    disk: DiskId,
    shelf: Arc<Shelf>,
    records: Records,
}

impl Bare {
    fn run(seed: u64, script: impl AsyncFnOnce(&Self) -> Check) -> Check {
        let (machine, shelf) = (Machine::new(seed, Verbosity::Quiet), Arc::new(Shelf::new(FIRST_NODE)));
        let (disk, records) = (machine.new_disk(16 << 20, 512), Records(Arc::new(Memory::default())));
        let bare = Self { machine, disk, shelf, records };
        let main = async {
            let label = Label::new(1, DriveId(1), 1, 16 << 20);
            let drive = Drive::format(bare.machine.open(disk).map_err(text)?, label).await.unwrap();
            bare.shelf.update(|inventory| {
                let record =
                    DriveRecord { id: 1, size_bytes: label.capacity_bytes(), ..DriveRecord::default() };
                Arc::make_mut(&mut inventory.map).drives.push(record);
                inventory.drives.insert(DriveId(1), drive);
            });
            let record = StoreRecord { id: 1, pool: 1, ..StoreRecord::default() };
            bare.records.swap("1", Revision(0), Some(&record)).await.map_err(text)?;
            timeout(60 * MINUTE, script(&bare)).await.map_err(|_| "the script never ends".to_owned())?
        };
        bare.machine.run(Ending::Kill, main).expect("no crash is planned")
    }

    /// With nothing cached.
    async fn open(&self, tuning: Tuning, manifest_bytes: u32) -> Check<Store> {
        let pool = PoolRecord { id: 1, copies: 1, min: 1, groups: 64, ..PoolRecord::default() };
        let reach = Reach { shelf: self.shelf.clone(), links: Links::new(None, self.shelf.clone()), core: 0 };
        let mut resources = Resources::new(1 << 20, 1 << 20, tuning);
        resources.manifest_bytes = manifest_bytes;
        let opening = Opening {
            records: self.records.clone(),
            pool: Rc::new(Native::new(reach, pool, StoreId(1), varve_cluster::Flash::Auto)),
            lease: Lease::default(),
            core: 0,
            terms: Default::default(),
            resources: Rc::new(resources),
        };
        let store = Store::open(opening).await.map_err(text)?;
        if store.catalog().get(DATASET).is_none() {
            let create = Action::Create(Dataset::new(DATASET, "d".to_owned(), vec![], None));
            store.commit(Transaction::default().change(DATASET, create), None).await.map_err(text)?;
        }
        Ok(store)
    }
}

async fn put(store: &Store, block: u64, byte: u8) -> Result<()> {
    store
        .commit(Transaction::default().write(Key::new(DATASET, 0, block), vec![byte; BLOCK].into()), None)
        .await
}

async fn trim_all(store: &Store) -> Check {
    let trim = Transaction::default().zero(Key::new(DATASET, 0, 0), 1 << 20);
    store.commit(trim.freeing_space(), None).await.map_err(text)
}

#[test]
fn a_checkpoint_does_not_wait_for_the_end_of_a_merge_step() {
    let tuning = Tuning { page_rows: 16, section_leaves: 2, merge_stacks: 2000, ..Tuning::default() };
    let script = async |bare: &Bare| {
        let store = bare.open(tuning, u32::MAX).await?;
        futures_util::future::try_join_all((0..1000).map(|block| put(&store, 2 * block, 1)))
            .await
            .map_err(text)?;
        sleep(MINUTE).await;
        trim_all(&store).await?;
        store.checkpoint(MINUTE).await;
        sleep(Duration::from_secs(1)).await;
        let idle = bare.machine.ios();
        while bare.machine.ios() == idle {
            sleep(Duration::from_millis(1)).await;
        }
        store.checkpoint(MINUTE).await;
        let left = store.stored_bytes(DATASET) / BLOCK as u64;
        ensure!((500..1000).contains(&left), "the merge has left {left} blocks");
        sleep(MINUTE).await;
        ensure!(store.stored_bytes(DATASET) == 0, "the merge has not gone on");
        Ok(())
    };
    assert_eq!(Bare::run(0, script), Ok(()));
}

#[test]
fn an_unreadable_index_page_does_not_stop_writes() {
    const FAR: u64 = 0x1234_5678_9abc;
    let script = async |bare: &Bare| {
        let store = bare.open(Tuning::default(), u32::MAX).await?;
        put(&store, FAR, 1).await.map_err(text)?;
        store.checkpoint(MINUTE).await;
        store.close();
        let key = (u128::from(DATASET.0) << 96 | u128::from(FAR)).to_le_bytes();
        ensure!(bare.machine.edit(bare.disk, &key, |sector, at| sector[at] ^= 1) > 0, "no page has the key");

        let store = bare.open(Tuning::default(), u32::MAX).await?;
        for round in 0..200 {
            put(&store, u64::from(round % 10), round).await.map_err(text)?;
            store.checkpoint(MINUTE).await;
            sleep(Duration::from_millis(100 * u64::from(round % 30))).await;
        }
        let read = async |block| Ok(store.read(Key::new(DATASET, 0, block), 1, Moment::NOW).await?[0][0]);
        let (near, far): (Result<u8>, Result<u8>) = (read(9).await, read(FAR).await);
        ensure!(
            near == Ok(199) && far.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged),
            "{near:?}, {far:?}"
        );
        let blocks = store.stored_bytes(DATASET) / BLOCK as u64;
        ensure!(blocks < 50, "{blocks} blocks are kept for 11");
        Ok(())
    };
    assert_eq!(Bare::run(0, script), Ok(()));
}

#[test]
fn a_store_refuses_writes_before_its_manifest_is_too_large() {
    let script = async |bare: &Bare| {
        let (store, mut block) = (bare.open(Tuning::default(), 600).await?, 0);
        let refusal = loop {
            match put(&store, block, 1).await {
                Ok(()) => block += 1,
                Err(error) => break error,
            }
        };
        ensure!(
            refusal.kind == ErrorKind::NoSpace && refusal.message.contains("as much as one store can"),
            "{refusal}"
        );
        trim_all(&store).await?;
        sleep(MINUTE).await;
        put(&store, 0, 2).await.map_err(text)
    };
    assert_eq!(Bare::run(0, script), Ok(()));
}

/// Returns how many I/Os it takes to open a drive whose log has this many records.
fn reads_to_open(seed: u64, records: u64, bad_sectors: usize) -> Check<u64> {
    let machine = Machine::new(seed, Verbosity::Quiet);
    let disk = machine.new_disk(32 << 20, 512);
    let label = Label { area_bytes: 2 << 20, ..Label::new(1, DriveId(1), 1, 32 << 20) };
    machine.run(Ending::PowerCut, async {
        let drive = Drive::format(machine.open(disk).unwrap(), label).await.unwrap();
        for number in 0..records {
            drive.create(PieceId { store: 1, epoch: 1, number, serial: 0 }).await.unwrap();
        }
    });
    machine.damage(disk, Damage::Unreadable, bad_sectors, false);
    let before = machine.ios();
    let open =
        async { Drive::open(machine.open(disk).unwrap(), label).await.map(|drive| drive.list(StoreId(1))) };
    let pieces = machine
        .run(Ending::PowerCut, open)
        .expect("no crash is planned")
        .map_err(|error| error.to_string())?;
    ensure!(pieces.len() as u64 == records, "{} of {records} pieces are found", pieces.len());
    Ok(machine.ios() - before)
}

#[test]
fn a_long_log_opens_in_a_few_reads() {
    let reads = reads_to_open(0, 256, 0).unwrap();
    assert!(reads < 16, "{reads} reads");
}

#[test]
fn a_bad_sector_in_one_mirror_loses_no_record() {
    holds(|seed| reads_to_open(seed, 256, 1).map(drop));
}
