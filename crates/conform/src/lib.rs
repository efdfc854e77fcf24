//! The checks that every pool engine must pass, in each of its tiers. A failure is a panic.
//!
//! The simulator's tests run them on simulated drives and objects, and `varve-conform` on real ones.

use bytes::Bytes;
use std::sync::Arc;
use varve_cluster::{
    DriveClass, DriveId, DriveRecord, Epoch, Flash, Map, NodeId, PoolRecord, Protection, StoreId,
};
use varve_drive::{Drive, Label};
use varve_io::{Buffer, Disk, SECTOR_BYTES, mix};
use varve_pool::{Backends, Layout, Note, Pool, PoolError, Reach, Reserve, Shelf, StripeReader, Tier};
use varve_rpc::Links;

/// Neither whole sectors nor whole columns.
const UNIT_BYTES: u32 = 3 * 4112;
const APPENDS: u64 = 3;

pub fn pool(protection: Protection) -> PoolRecord {
    let (data_shards, copies) = (protection.data_shards, protection.as_copies());
    PoolRecord { id: 1, data_shards, copies, min: 1, groups: u32::MAX, ..PoolRecord::default() }
}

/// Formats the disks, and checks a pool on them.
pub async fn check(
    disks: Vec<(Arc<dyn Disk>, DriveClass)>,
    backends: Arc<dyn Backends>,
    cluster: u64,
    record: PoolRecord,
) {
    let shelf = Arc::new(Shelf::new(NodeId(1)).with_backends(backends));
    let (mut map, mut drives) = (Map { cluster, pools: vec![record.clone()], ..Map::default() }, Vec::new());
    for ((disk, class), id) in disks.into_iter().zip(1..) {
        let label = Label::new(cluster, DriveId(id), mix(cluster, id.into()), disk.size_bytes());
        drives.push((DriveId(id), Drive::format(disk, label).await.expect("a drive is formatted")));
        let (size_bytes, class) = (label.capacity_bytes(), class.into());
        map.drives.push(DriveRecord { id, size_bytes, class, host: 1, ..DriveRecord::default() });
    }
    shelf.update(|inventory| {
        (inventory.map, inventory.drives) = (Arc::new(map), drives.into_iter().collect())
    });
    let reach = Reach { links: Links::new(None, shelf.clone()), shelf, core: 0 };
    let open = |store| varve_pool::open(reach.clone(), record.clone(), StoreId(store), Flash::Auto);
    let (pool, neighbour) = (open(1), open(2));

    assert!(pool.writable() && pool.trouble().is_none());
    let tiers = [Tier::Log, Tier::Capacity, Tier::Cold, Tier::Cache]
        .into_iter()
        .filter(|tier| pool.shape().form(*tier).open);
    let tiers: Vec<_> = tiers.collect();
    assert_eq!(tiers.contains(&Tier::Cold), record.cold.is_some());
    for (tier, number) in tiers.into_iter().zip(1..) {
        keeps_a_segment(&*pool, &*neighbour, tier, number).await;
    }
    fences_an_old_owner(&*pool, &*neighbour).await;
    keeps_the_newest_note(&*pool, &*neighbour).await;
}

fn noise(seed: u64, bytes: u64) -> Bytes {
    let words = (0..bytes.div_ceil(8)).flat_map(|at| mix(seed, at).to_le_bytes());
    Buffer::padded(&words.collect::<Vec<_>>()).freeze().slice(..bytes as usize)
}

async fn numbers(pool: &dyn Pool) -> Vec<u64> {
    let mut numbers: Vec<_> = pool.list().await.into_iter().map(|(number, _)| number).collect();
    if let Some(listing) = pool.list_outside() {
        numbers.extend(listing.await.expect("objects are listed").iter().map(|layout| layout.number));
    }
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

async fn keeps_a_segment(pool: &dyn Pool, neighbour: &dyn Pool, tier: Tier, number: u64) {
    let (epoch, room) = (Epoch(1), |reserve| pool.room_bytes(tier, reserve));
    assert!(
        0 < room(Reserve::Write) && room(Reserve::Write) <= room(Reserve::Move),
        "{tier:?} has nested reserves"
    );
    let layout = pool.create(epoch, number, tier, UNIT_BYTES).await.expect("a segment is made");
    assert!(pool.suits(&layout, tier) && layout.is_known());
    assert_eq!(layout.places.len() as u32, pool.shape().form(tier).protection.width);

    // Appends overlap in time, and start without being awaited.
    let append_bytes = layout.stripes.map_or(5 * SECTOR_BYTES as u64, |stripes| stripes.stripe_bytes());
    let part = |at: u64| noise(mix(number, at), append_bytes);
    let appends: Vec<_> = (0..APPENDS).map(|at| pool.append(&layout, at * append_bytes, part(at))).collect();
    for append in appends.into_iter().rev() {
        assert_eq!(append.await, Ok(()), "{tier:?} takes appends");
    }
    pool.seal(epoch, &layout, APPENDS * append_bytes).await;
    gives_back(pool, &layout, &(0..APPENDS).map(part).collect::<Vec<_>>().concat()).await;

    let assessment = pool.assess(&layout, APPENDS * append_bytes, &[]);
    assert!(assessment.readable && (assessment.protected || tier == Tier::Cache));
    if tier != Tier::Cache && !layout.is_outside() && assessment.copies > 1 {
        let plan = pool
            .assess(&layout, APPENDS * append_bytes, &layout.places[..1])
            .plan
            .expect("a bad piece has a plan");
        let added = pool.rebuild(&layout, &plan, epoch, 1).await.expect("a piece is made");
        for at in 0..APPENDS {
            assert_eq!(pool.append(&added, at * append_bytes, part(at)).await, Ok(()));
        }
        assert_eq!(pool.delete(epoch, vec![layout.at(layout.places[..1].to_vec())]).await, Ok(()));
        let mended = layout.at([plan.keep, added.places.clone()].concat());
        assert!(pool.assess(&mended, APPENDS * append_bytes, &[]).protected);
        gives_back(pool, &mended, &(0..APPENDS).map(part).collect::<Vec<_>>().concat()).await;
        assert_eq!(pool.delete(epoch, vec![added]).await, Ok(()));
    }

    assert_eq!((numbers(pool).await, numbers(neighbour).await), (vec![number], vec![]));
    for _ in 0..2 {
        assert_eq!(pool.delete(epoch, vec![layout.clone()]).await, Ok(()), "deleting can be repeated");
    }
    assert_eq!(numbers(pool).await, [0u64; 0]);
    assert_eq!(pool.read(&layout, layout.places[0], 0, 1).await, Err(PoolError::BadPiece));
}

/// Any range inside a unit reads back from each place that has it, and from the other shards.
async fn gives_back(pool: &dyn Pool, layout: &Layout, whole: &[u8]) {
    for offset in (0..whole.len()).step_by(UNIT_BYTES as usize).flat_map(|unit| [unit, unit + 4001]) {
        let expected = &whole[offset..whole.len().min(offset + 4112)];
        let shard = layout.code().map_or(0, |code| code.locate(offset as u64).1);
        let mut sources = pool.sources(layout, offset as u64);
        sources.retain(|place| place.shard == shard);
        assert!(!sources.is_empty());
        for source in sources {
            assert!(
                pool.read(layout, source, offset as u64, expected.len()).await.expect("it is read")
                    == expected
            );
        }
        if let Some(code) = layout.code() {
            let reader = StripeReader { pool, layout, code, suspects: vec![] };
            assert!(reader.restore(offset as u64, expected.len()).await.expect("it is restored") == expected);
            assert_eq!(reader.read(code.locate(offset as u64).0, true).await.faults, []);
        }
    }
    if layout.stripes.is_none() {
        let beyond = pool.read(layout, layout.places[0], 1 << 24, SECTOR_BYTES).await;
        assert_eq!(beyond, Ok(Bytes::new()), "a read past the end is short");
    }
}

async fn fences_an_old_owner(pool: &dyn Pool, neighbour: &dyn Pool) {
    let make = async |pool: &dyn Pool, epoch, number| {
        pool.create(Epoch(epoch), number, Tier::Log, 0).await.expect("a segment is made")
    };
    let (journal, sector) =
        ([make(pool, 1, 10).await, make(pool, 1, 11).await], noise(0, SECTOR_BYTES as u64));
    let other = make(neighbour, 1, 10).await;
    assert_eq!(pool.append(&journal[0], 0, sector.clone()).await, Ok(()));

    let fenced = pool.fence(Epoch(2), &journal).await.expect("the fence holds");
    for layout in &journal {
        assert!(layout.places.iter().all(|place| fenced.contains(&place.drive())));
        assert_eq!(pool.append(layout, SECTOR_BYTES as u64, sector.clone()).await, Err(PoolError::Fenced));
    }
    assert_eq!(pool.fence(Epoch(1), &[]).await, Err(PoolError::Fenced));
    assert_eq!(pool.read(&journal[0], journal[0].places[0], 0, SECTOR_BYTES).await, Ok(sector.clone()));
    assert_eq!(neighbour.append(&other, 0, sector.clone()).await, Ok(()), "a fence covers one store");

    let own = make(pool, 2, 12).await;
    assert_eq!(pool.append(&own, 0, sector.clone()).await, Ok(()));
    assert_eq!(pool.delete(Epoch(2), [&journal[..], std::slice::from_ref(&own)].concat()).await, Ok(()));
    assert_eq!(
        pool.append(&own, 0, sector).await,
        Err(PoolError::BadPiece),
        "an append does not bring a segment back"
    );
    assert_eq!(neighbour.delete(Epoch(1), vec![other]).await, Ok(()));
    assert_eq!(numbers(pool).await, [0u64; 0]);
}

async fn keeps_the_newest_note(pool: &dyn Pool, neighbour: &dyn Pool) {
    let note = |version| Note { subject: pool.store().0, generation: 1, version, body: vec![version as u8] };
    for version in [5, 4] {
        assert_eq!(pool.note(Epoch(2), note(version)).await, Ok(()));
    }
    assert_eq!(pool.note(Epoch(1), note(6)).await, Err(PoolError::Fenced));
    assert!(pool.newest_note().await == Some(note(5)) && neighbour.newest_note().await.is_none());
}
