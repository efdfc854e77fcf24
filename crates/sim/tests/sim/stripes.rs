//! Erasure-coded pools.

use crate::site::{BLOCK, Check, Served, Site, guards, holds, path, text};
use std::cell::Cell;
use std::time::Duration;
use tokio::time::sleep;
use varve_io::sabotage::Fault;
use varve_node::{FailureDomain, PoolChange, PoolSpec, Protection};
use varve_sim::ensure;

const BLOCKS: usize = 96;

fn byte_of(block: usize) -> u8 {
    block as u8 + 1
}

/// Half of the volume goes by the bulk path, and half is packed from the journal.
fn striped(seed: u64, drives: usize, code: Protection) -> Check<Site> {
    let site = Site::with(seed, drives, 0, Some(PoolSpec::new("own", code, Some(FailureDomain::Drive))));
    site.serve(async |served| {
        let half: Vec<_> = (0..BLOCKS / 2).flat_map(|block| [byte_of(block); BLOCK]).collect();
        served.volume.write(0, half.into()).await.map_err(text)?;
        for block in BLOCKS / 2..BLOCKS {
            served.write(block, byte_of(block)).await?;
        }
        sleep(Duration::from_secs(40)).await;
        let stored_bytes = served.node.report().await.pools[1].tiers[1].stored_bytes;
        ensure!(stored_bytes == (BLOCKS * BLOCK) as u64, "only {stored_bytes} bytes are in stripes");
        Ok(())
    })?;
    Ok(site)
}

async fn is_whole(served: &Served) -> Check {
    for block in 0..BLOCKS {
        served.expect(block..block + 1, byte_of(block)).await?;
    }
    Ok(())
}

fn without(site: &Site, absent: &[usize], script: impl AsyncFnOnce(&Served) -> Check) -> Check {
    absent.iter().for_each(|drive| _ = site.machine.unplug(&path(*drive)));
    let outcome = site.serve(script);
    absent.iter().for_each(|drive| site.machine.plug(&path(*drive), site.disks[*drive]));
    outcome
}

fn choices(drives: u32, count: u32) -> impl Iterator<Item = Vec<usize>> {
    let masks = (0..1_u32 << drives).filter(move |mask| mask.count_ones() == count);
    masks.map(move |mask| (0..drives as usize).filter(|drive| mask >> drive & 1 == 1).collect())
}

#[test]
fn any_m_drives_can_be_absent_and_one_more_gives_errors_and_never_wrong_bytes() {
    for (data, parity) in [(2, 1), (4, 2), (8, 3)] {
        let site = striped(1, (data + parity) as usize, Protection::code(data, parity)).unwrap();
        for absent in choices(data + parity, parity) {
            assert_eq!(without(&site, &absent, is_whole), Ok(()), "{data}+{parity} without {absent:?}");
        }
        for absent in choices(data + parity, parity + 1) {
            let (opened, errors) = (Cell::new(false), Cell::new(0));
            let outcome = without(&site, &absent, async |served| {
                opened.set(true);
                for block in 0..BLOCKS {
                    let found = served.read(block).await.inspect_err(|_| errors.update(|errors| errors + 1));
                    ensure!(
                        found.is_err() || found == Ok(vec![byte_of(block); BLOCK]),
                        "block {block} is wrong"
                    );
                }
                Ok(())
            });
            assert_eq!(
                (outcome.is_ok(), errors.get() > 0),
                (opened.get(), opened.get()),
                "without {absent:?}"
            );
        }
        assert_eq!(site.serve(is_whole), Ok(()));
    }
}

#[test]
fn a_healthy_read_of_a_block_is_one_io() {
    holds(|seed| {
        let site = striped(seed, 6, Protection::code(4, 2))?;
        site.serve(async |served| {
            is_whole(served).await?;
            sleep(Duration::from_secs(1)).await;
            let before = served.node.report().await.counters.drive_read_bytes;
            is_whole(served).await?;
            // A cell is a little more than a block, and the disks read in steps of 512 bytes.
            let read_bytes = served.node.report().await.counters.drive_read_bytes - before;
            ensure!(read_bytes <= (BLOCKS * (BLOCK + 1024)) as u64, "{read_bytes} bytes were read");
            Ok(())
        })
    });
}

#[test]
fn a_shard_is_rebuilt_only_from_shards_that_have_been_checked() {
    guards(Fault::TrustShards, |seed| {
        let site = striped(seed, 5, Protection::code(2, 2))?;
        let (damaged, drained) = (seed as usize % 5, (seed + 1 + seed / 5) as usize % 5);
        site.serve(async |served| {
            for block in 0..BLOCKS {
                site.machine
                    .edit(site.disks[damaged], &[byte_of(block); 2048], |sector, at| sector[at + 100] ^= 1);
            }
            served.node.drain_drive(drained as u32 + 1).await.map_err(text)?;
            served.wait_for(|report| report.drives.len() == 4 && report.protected).await;
            Ok(())
        })?;
        let mut others = (0..5).filter(|other| ![damaged, drained].contains(other));
        others.try_for_each(|other| without(&site, &[damaged, other], is_whole))
    });
}

#[test]
fn a_pool_is_recoded_in_use() {
    holds(|seed| {
        let site = striped(seed, 6, Protection::code(2, 1))?;
        for (protection, absent) in [(Protection::code(3, 3), &[0, 2, 4][..]), (Protection::copies(2), &[1])]
        {
            site.serve(async |served| {
                let change = PoolChange { protection: Some(protection), ..PoolChange::default() };
                served.node.change_pool("own", change).await.map_err(text)?;
                is_whole(served).await?;
                served.wait_for(|report| report.protected && report.pools[1].converting_bytes == 0).await;
                Ok(())
            })?;
            without(&site, absent, is_whole)?;
        }
        Ok(())
    });
}
