//! Deduplication, block by block.

use crate::references::merged_blocks;
use crate::site::{Check, Served, Site, guards, holds, text};
use std::time::Duration;
use tokio::time::sleep;
use varve_io::sabotage::Fault;
use varve_node::{DEFAULT_TENANT, TenantChange};
use varve_sim::{catch_panics, ensure};

async fn deduplicate(served: &Served) -> Check {
    let change = TenantChange { dedupe: Some(true), ..TenantChange::default() };
    served.node.set_tenant(DEFAULT_TENANT, change).await.map_err(text)?;
    sleep(Duration::from_secs(5)).await;
    Ok(())
}

#[test]
fn no_write_is_matched_with_a_block_that_has_died() {
    let script = |seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            deduplicate(served).await?;
            served.write(0, 1).await?;
            served.write(0, 2).await?;
            ensure!(merged_blocks(served).await? == 1, "the overwritten block lives on");
            served.write(1, 1).await?;
            ensure!(merged_blocks(served).await? == 2, "the new block is not counted");
            Ok(())
        })?;
        site.serve(async |served| served.expect(1..2, 1).await)
    };
    guards(Fault::KeepStalePrints, |seed| catch_panics(|| script(seed)));
}

#[test]
fn equal_blocks_are_found_after_their_fingerprints_are_lost_and_live_until_the_last_goes() {
    holds(|seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            served.write(0, 1).await?;
            deduplicate(served).await
        })?;
        for block in 1..4 {
            site.serve(async |served| {
                site.machine.crash_after(20 + 7 * seed);
                served.write(block, 1).await?;
                merged_blocks(served).await.map(drop)
            })?;
        }
        site.serve(async |served| {
            served.fill(0..4, 1).await.map_err(text)?;
            served.fill(4..100, 0).await.map_err(text)?;
            merged_blocks(served).await?;
            for gone in 0..4 {
                let stored = merged_blocks(served).await?;
                ensure!(stored == 1, "{stored} blocks are stored for one");
                served.expect(gone..4, 1).await?;
                served.write(gone, 0).await?;
            }
            ensure!(merged_blocks(served).await? == 0, "a block outlives its last copy");
            served.expect(0..100, 0).await
        })
    });
}
