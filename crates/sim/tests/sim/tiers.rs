//! Hybrid pools, the cold tier, and pools on Ceph.

use crate::site::{BLOCK, Check, FOR_EVER, Served, Site, attach, holds, path, text};
use std::time::Duration;
use tokio::time::sleep;
use varve_node::{
    CacheReport, CephRecord, ColdRecord, Flash, PoolChange, PoolReport, PoolSpec, Progress, Protection,
};
use varve_pool::PoolError;
use varve_sim::ensure;

const BLOCKS: usize = 1024;
const HOT: std::ops::Range<usize> = 0..200;
const SETTLING: Duration = Duration::from_secs(40);

async fn pool(served: &Served) -> PoolReport {
    served.node.report().await.pools.remove(1)
}

async fn fill(served: &Served) -> Check {
    for first in (0..BLOCKS).step_by(32) {
        served.fill(first..first + 32, 7).await.map_err(text)?;
    }
    sleep(SETTLING).await;
    Ok(())
}

fn hybrid(seed: u64, flashes: usize) -> Check<Site> {
    let site = Site::with(seed, flashes + 3, 3, Some(PoolSpec::new("own", Protection::copies(2), None)));
    site.serve(fill).map(|()| site)
}

pub fn with_cold_tier(seed: u64) -> Site {
    let mut own = PoolSpec::new("own", Protection::copies(2), None);
    own.terms.cold = Some(ColdRecord { url: "sim".to_owned(), ..ColdRecord::default() });
    own.terms.cold_after_seconds = Some(Some(100));
    Site::with(seed, 3, 0, Some(own))
}

fn on_ceph(seed: u64) -> Site {
    let mut own = PoolSpec::new("own", Protection::copies(1), None);
    own.ceph =
        Some(CephRecord { conf: "/ceph.conf".to_owned(), pool: "sim".to_owned(), ..CephRecord::default() });
    own.terms = PoolChange::default();
    Site::with(seed, 3, 0, Some(own))
}

async fn recall(served: &Served) -> Check {
    let change = PoolChange { cold_after_seconds: Some(None), ..PoolChange::default() };
    served.node.change_pool("own", change).await.map_err(text)
}

async fn misses(served: &Served, reading: impl Future<Output = Check>) -> Check<u64> {
    let count = async || pool(served).await.cache.map_or(0, |CacheReport { misses, .. }| misses);
    let before = count().await;
    reading.await?;
    sleep(Duration::from_secs(2)).await;
    Ok(count().await - before)
}

#[test]
fn the_cache_is_shared_by_clones_is_warm_after_a_power_cut_and_can_be_lost() {
    holds(|seed| {
        let site = hybrid(seed, 1)?;
        site.serve(async |served| {
            ensure!(misses(served, served.expect(HOT, 7)).await? == 200, "the cache was warm from the start");
            served.node.create_snapshot("v", "s").await.map_err(text)?;
            served.node.clone_snapshot("v", "s", "c").await.map_err(text)?;
            let clone = Served { node: served.node.clone(), volume: attach(&served.node, "c").await? };
            ensure!(misses(served, clone.expect(HOT, 7)).await? == 0, "a clone misses");
            served.write(0, 8).await
        })?;
        site.serve(async |served| {
            sleep(Duration::from_secs(3)).await;
            ensure!(
                misses(served, served.expect(1..200, 7)).await? == 0,
                "the cache is cold after a restart"
            );
            served.expect(0..1, 8).await
        })?;
        site.serve(async |served| {
            site.decay(0, 7);
            served.expect(1..BLOCKS, 7).await
        })?;
        site.machine.unplug(&path(0));
        site.serve(async |served| served.expect(1..BLOCKS, 7).await)
    });
}

#[test]
fn a_volume_is_pinned_to_the_flash_and_then_kept_off_it() {
    holds(|seed| {
        let site = hybrid(seed, 2)?;
        let moved = async |served: &Served, flash| {
            served.node.set_flash("v", flash, Progress::default()).await.map_err(text)?;
            sleep(SETTLING).await;
            let drives = served.node.report().await.drives;
            Check::Ok(
                [&drives[..2], &drives[2..]]
                    .map(|class| class.iter().map(|drive| drive.held_bytes).sum::<u64>()),
            )
        };
        site.serve(async |served| {
            let [_, on_disks] = moved(served, Flash::Always).await?;
            ensure!(on_disks == 0, "{on_disks} bytes are left on the disks");
            let [on_flash, _] = moved(served, Flash::Never).await?;
            ensure!(on_flash == 0, "{on_flash} bytes are left on the flash");
            served.expect(0..BLOCKS, 7).await
        })
    });
}

#[test]
fn old_data_goes_cold_outlasts_an_outage_and_is_called_back() {
    holds(|seed| {
        let site = with_cold_tier(seed);
        site.serve(async |served| {
            fill(served).await?;
            ensure!(site.machine.object_bytes() == 0, "young data has gone cold");
            sleep(3 * SETTLING).await;
            let cold_bytes = pool(served).await.tiers[1].stored_bytes;
            ensure!(cold_bytes >= (BLOCKS * BLOCK) as u64 / 10 * 9, "only {cold_bytes} bytes have gone cold");

            site.machine.cut_off_objects(FOR_EVER);
            served.fill(BLOCKS..BLOCKS + 100, 9).await.map_err(text)?;
            ensure!(served.read(0).await.is_err(), "cold data is read in an outage");
            ensure!(!served.node.report().await.protected, "an outage goes unreported");
            site.machine.cut_off_objects(Duration::from_secs(20));
            served.expect(0..BLOCKS, 7).await?;

            recall(served).await?;
            sleep(SETTLING).await;
            ensure!(site.machine.object_bytes() == 0, "some objects are left");
            site.machine.cut_off_objects(FOR_EVER);
            served.expect(0..BLOCKS, 7).await?;
            served.expect(BLOCKS..BLOCKS + 100, 9).await
        })
    });
}

#[test]
fn a_proxy_that_answers_for_the_bucket_costs_no_data() {
    let site = with_cold_tier(1);
    let outcome = site.serve(async |served| {
        fill(served).await?;
        site.machine.impersonate_bucket(true);
        sleep(3 * SETTLING).await;
        ensure!(pool(served).await.tiers[1].stored_bytes == 0, "data that was dropped counts as cold");
        site.machine.impersonate_bucket(false);
        served.wait_for(|report| report.pools[1].converting_bytes == 0).await;

        site.machine.impersonate_bucket(true);
        recall(served).await?;
        sleep(SETTLING).await;
        site.machine.impersonate_bucket(false);
        served.expect(0..BLOCKS, 7).await
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn the_bucket_cannot_change_during_the_first_upload() {
    let site = with_cold_tier(1);
    let outcome = site.serve(async |served| {
        fill(served).await?;
        while site.machine.object_bytes() == 0 {
            sleep(Duration::from_millis(1)).await;
        }
        recall(served).await?;
        let cold = Some(ColdRecord { url: "other".to_owned(), ..ColdRecord::default() });
        let change =
            || served.node.change_pool("own", PoolChange { cold: cold.clone(), ..PoolChange::default() });
        ensure!(change().await.is_err(), "the bucket changes under an upload");
        sleep(SETTLING).await;
        change().await.map_err(text)
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn an_object_that_the_bucket_refuses_is_not_given_up() {
    let site = with_cold_tier(1);
    let outcome = site.serve(async |served| {
        fill(served).await?;
        sleep(3 * SETTLING).await;
        let cold_bytes = site.machine.object_bytes();
        site.machine.refuse_object_reads(Some(PoolError::BadPiece));
        ensure!(served.read(0).await.is_err(), "a refused object is read");
        served.write(BLOCKS, 9).await?;
        recall(served).await?;
        sleep(SETTLING).await;
        ensure!(site.machine.object_bytes() == cold_bytes, "an object that was never read is deleted");

        site.machine.refuse_object_reads(None);
        served.expect(0..BLOCKS, 7).await?;
        while site.machine.object_bytes() > 0 {
            sleep(SETTLING).await;
        }
        served.expect(0..BLOCKS, 7).await
    });
    assert_eq!(outcome, Ok(()));
}

/// Ceph's client gives `Down` for EIO.
#[test]
fn an_io_error_on_ceph_fails_reads_and_costs_no_data() {
    let site = on_ceph(1);
    let outcome = site.serve(async |served| {
        fill(served).await?;
        // The segment is then worth cleaning.
        served.fill(HOT.end..BLOCKS, 8).await.map_err(text)?;
        sleep(Duration::from_secs(5)).await;
        site.machine.refuse_object_reads(Some(PoolError::Down));
        ensure!(served.read(0).await.is_err(), "an object with an I/O error is read");
        served.write(BLOCKS, 9).await?;
        sleep(3 * SETTLING).await;
        site.machine.refuse_object_reads(None);
        served.expect(HOT, 7).await?;
        served.expect(HOT.end..BLOCKS, 8).await?;
        served.expect(BLOCKS..BLOCKS + 1, 9).await
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn requests_wait_through_an_outage_of_ceph_unless_it_is_long() {
    holds(|seed| {
        let site = on_ceph(seed);
        site.serve(async |served| {
            served.fill(HOT, 7).await.map_err(text)?;
            site.machine.cut_off_objects(Duration::from_secs(10));
            served.write(0, 8).await?;
            ensure!(!site.machine.objects_are_away(), "a write is acknowledged in an outage");
            site.machine.cut_off_objects(Duration::from_secs(10));
            served.expect(1..HOT.end, 7).await?;

            site.machine.cut_off_objects(FOR_EVER);
            ensure!(served.write(BLOCKS, 9).await.is_err(), "a write is acknowledged in an outage");
            ensure!(!served.node.report().await.protected, "an outage goes unreported");
            site.machine.cut_off_objects(Duration::ZERO);
            served.write(BLOCKS, 10).await
        })?;
        site.serve(async |served| {
            served.expect(0..1, 8).await?;
            served.expect(1..HOT.end, 7).await?;
            served.expect(BLOCKS..BLOCKS + 1, 10).await
        })
    });
}

#[test]
fn deleting_a_pool_on_ceph_removes_its_objects() {
    holds(|seed| {
        let site = on_ceph(seed);
        site.serve(async |served| {
            served.fill(HOT, 7).await.map_err(text)?;
            ensure!(served.node.delete_pool("own").await.is_err(), "a pool is deleted with its volume");
            served.node.delete_volume("v", true, true).await.map_err(text)?;
            served.node.delete_pool("own").await.map_err(text)?;
            sleep(SETTLING).await;
            ensure!(site.machine.object_bytes() == 0, "some objects are left");
            Ok(())
        })
    });
}
