//! The safety rules that show only below the node: two owners of one store, and one drive's space.

use crate::site::{BLOCK, Check, guards, text};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;
use varve_cluster::{
    DriveId, DriveRecord, Epoch, Lease, Memory, PoolRecord, Records, Revision, StoreId, StoreRecord,
};
use varve_drive::{Drive, Label, PieceId};
use varve_io::sabotage::Fault;
use varve_io::{Buffer, Result};
use varve_node::FIRST_NODE;
use varve_pool::{Native, Reach, Shelf};
use varve_rpc::Links;
use varve_sim::{Ending, Machine, Verbosity, ensure};
use varve_store::{Action, Dataset, DatasetId, Key, Moment, Opening, Resources, Store, Transaction, Tuning};

const DISK_BYTES: u64 = 8 << 20;
const DATASET: DatasetId = DatasetId(1);

fn label(drive: u32) -> Label {
    Label::new(1, DriveId(drive), drive.into(), DISK_BYTES)
}

/// Drives and a cluster state that any number of owners can reach.
struct Shared {
    shelf: Arc<Shelf>,
    records: Records,
}

impl Shared {
    async fn new(machine: &Machine, drives: u32) -> Result<Self> {
        let (shelf, records) = (Arc::new(Shelf::new(FIRST_NODE)), Records(Arc::new(Memory::default())));
        for id in 1..=drives {
            let drive =
                Drive::format(machine.open(machine.new_disk(DISK_BYTES, 512))?, label(id)).await.unwrap();
            shelf.update(|inventory| {
                let size_bytes = drive.label().capacity_bytes();
                Arc::make_mut(&mut inventory.map).drives.push(DriveRecord {
                    id,
                    size_bytes,
                    ..DriveRecord::default()
                });
                inventory.drives.insert(DriveId(id), drive);
            });
        }
        records
            .swap("1", Revision(0), Some(&StoreRecord { id: 1, pool: 1, ..StoreRecord::default() }))
            .await?;
        Ok(Self { shelf, records })
    }

    async fn open(&self, lease: Lease) -> Result<Store> {
        let pool = PoolRecord { id: 1, copies: 2, min: 1, groups: 64, ..PoolRecord::default() };
        Store::open(Opening {
            records: self.records.clone(),
            pool: Rc::new(Native::new(
                Reach { shelf: self.shelf.clone(), links: Links::new(None, self.shelf.clone()), core: 0 },
                pool,
                StoreId(1),
                varve_cluster::Flash::Auto,
            )),
            lease,
            core: 0,
            terms: Default::default(),
            resources: Rc::new(Resources::new(1 << 20, 1 << 20, Tuning::default())),
        })
        .await
    }
}

async fn create_dataset(store: &Store) -> Result<()> {
    let create = Action::Create(Dataset::new(DATASET, "d".to_owned(), vec![], None));
    store.commit(Transaction::default().change(DATASET, create), None).await
}

async fn write(store: &Store, byte: u8) -> Result<()> {
    store.commit(Transaction::default().write(Key::new(DATASET, 0, 0), vec![byte; BLOCK].into()), None).await
}

async fn read(store: &Store) -> Result<u8> {
    Ok(store.read(Key::new(DATASET, 0, 0), 1, Moment::NOW).await?[0][0])
}

/// The old owner has written 1, and runs on after the new one has taken over.
fn two_owners(seed: u64, script: impl AsyncFnOnce(Store, Lease, Store) -> Check) -> Check {
    let machine = Machine::new(seed, Verbosity::Quiet);
    let take_over = async {
        let (shared, lease) = (Shared::new(&machine, 2).await?, Lease::default());
        let old = shared.open(lease.clone()).await?;
        create_dataset(&old).await?;
        write(&old, 1).await?;
        Ok((old, lease, shared.open(Lease::default()).await?))
    };
    let main = async {
        let (old, lease, new) = take_over.await.map_err(text)?;
        script(old, lease, new).await
    };
    machine.run(Ending::Kill, main).expect("no crash is planned")
}

#[test]
fn an_old_owner_cannot_write() {
    guards(Fault::IgnoreFence, |seed| {
        two_owners(seed, async |old, _, new| {
            ensure!(
                write(&old, 2).await.is_err(),
                "the old owner acknowledges a write that the new one lacks"
            );
            ensure!(read(&new).await == Ok(1), "the new owner lacks the old one's write");
            write(&new, 3).await.map_err(text)
        })
    });
}

#[test]
fn an_old_owner_answers_no_read_after_its_lease() {
    guards(Fault::IgnoreLease, |seed| {
        two_owners(seed, async |old, lease, new| {
            lease.end();
            write(&new, 2).await.map_err(text)?;
            let answer = read(&old).await;
            ensure!(answer.is_err(), "the old owner answers {answer:?}");
            Ok(())
        })
    });
}

#[test]
fn an_old_owner_s_sweep_spares_a_later_epoch() {
    guards(Fault::DeleteLaterEpoch, |seed| {
        let machine = Machine::new(seed, Verbosity::Quiet);
        let main = async {
            let all = Shared::new(&machine, 3).await?;
            let old = all.open(Lease::default()).await?;
            create_dataset(&old).await?;
            sleep(Duration::from_secs(60)).await;

            // The new owner reaches the third drive only after its takeover, so that has no fence.
            let some = Shared { shelf: Arc::new(Shelf::new(FIRST_NODE)), records: all.records.clone() };
            let whole = all.shelf.inventory();
            some.shelf.update(|inventory| {
                (inventory.map, inventory.drives) = (whole.map.clone(), whole.drives.clone());
                inventory.drives.remove(&DriveId(3));
            });
            let new = some.open(Lease::default()).await?;
            some.shelf.update(|inventory| inventory.drives = whole.drives.clone());
            for block in (0..200).step_by(4) {
                let write =
                    Transaction::default().write(Key::new(DATASET, 0, block), vec![1; 4 * BLOCK].into());
                new.commit(write, None).await?;
            }
            // An idle owner sweeps every ten minutes.
            sleep(Duration::from_secs(550)).await;
            Ok(new.scrub(|_| ()).await?.damaged)
        };
        let damaged = machine.run(Ending::Kill, main).expect("no crash is planned").map_err(text)?;
        ensure!(damaged == 0, "{damaged} of the new owner's pieces are gone");
        Ok(())
    });
}

#[test]
fn space_is_reused_only_after_its_release_is_durable() {
    guards(Fault::ReuseBeforeRelease, |seed| {
        let machine = Machine::new(seed, Verbosity::Quiet);
        let disk = machine.new_disk(DISK_BYTES, 4096);
        let [old, new] = [1, 2].map(|number| PieceId { store: 1, epoch: 1, number, serial: 0 });
        let sector = |byte| Buffer::padded(&[byte; BLOCK]).freeze();
        let cut_short = machine.run(Ending::PowerCut, async {
            let drive = Drive::format(machine.open(disk).unwrap(), label(1)).await.unwrap();
            drive.create(old).await?;
            drive.create(new).await?;
            drive.append(old, 0, sector(1)).await?;
            // The release goes to two mirrors, and the third write is the new piece's data.
            machine.crash_after(3);
            tokio::try_join!(biased; drive.delete(Epoch(1), vec![old]), drive.append(new, 0, sector(2)))
        });
        assert_eq!(cut_short, None);
        let found = machine.run(Ending::Kill, async {
            Drive::open(machine.open(disk).unwrap(), label(1)).await.unwrap().read(old, 0, BLOCK).await.ok()
        });
        ensure!(found.flatten().is_none_or(|bytes| bytes == sector(1)), "a piece holds another's bytes");
        Ok(())
    });
}
