//! Faults whose outcome is promised more exactly than the model checks.

use crate::site::{BLOCK, FOR_EVER, Site, holds, path, text};
use std::time::Duration;
use tokio::time::Instant;
use varve_drive::STALL_AFTER;
use varve_node::{DriveState, ErrorKind};
use varve_sim::{Ailment, ensure};

#[test]
fn a_hanging_drive_costs_one_bounded_pause_and_is_named() {
    holds(|seed| {
        let (site, hung) = (Site::new(seed, 3, 3), seed as usize % 3);
        site.serve(async |served| {
            served.fill(0..100, 1).await.map_err(text)?;
            site.afflict(hung, Ailment::Hangs, FOR_EVER);
            let mut pauses = Vec::new();
            for block in 0..100 {
                let began = Instant::now();
                served.expect(block..block + 1, 1).await?;
                served.write(block, 2).await?;
                pauses.extend(Some(began.elapsed()).filter(|took| *took > Duration::from_secs(1)));
            }
            let bound = STALL_AFTER + Duration::from_secs(1);
            ensure!(pauses.len() == 1 && pauses[0] < bound, "the pauses are {pauses:?}");
            let report = served.node.report().await;
            let unwell = report.drives.iter().filter(|drive| drive.state != DriveState::Up);
            let named: Vec<_> = unwell.map(|drive| (drive.path.clone(), drive.state)).collect();
            ensure!(named == [(path(hung), DriveState::Stalled)] && !report.protected, "{report:?}");
            served.expect(0..100, 2).await
        })
    });
}

#[test]
fn a_trim_during_a_rebuild_stays_trimmed_and_frees_its_space() {
    holds(|seed| {
        let site = Site::new(seed, 3, 2);
        site.serve(async |served| served.fill(0..1000, 1).await.map_err(text))?;
        site.machine.unplug(&path(0));
        site.serve(async |served| {
            let report = served
                .wait_for(|report| report.drives[0].given_up && report.counters.rebuilt_bytes > 0)
                .await;
            ensure!(!report.protected, "the rebuild ended before the trim");
            served.volume.zero(100 * BLOCK as u64, 800 * BLOCK as u64).await.map_err(text)?;
            served
                .wait_for(|report| report.protected && report.raw_used_bytes < 2 * 300 * BLOCK as u64)
                .await;
            Ok(())
        })?;
        site.machine.unplug(&path(1 + seed as usize % 2));
        site.serve(async |served| {
            served.expect(0..100, 1).await?;
            served.expect(100..900, 0).await?;
            served.expect(900..1000, 1).await
        })
    });
}

#[test]
fn the_default_pool_still_reads_with_two_of_three_drives_gone() {
    holds(|seed| {
        let site = Site::new(seed, 3, 3);
        site.serve(async |served| served.fill(0..400, 1).await.map_err(text))?;
        let gone = [1, 2].map(|step| (seed as usize + step) % 3);
        gone.iter().for_each(|drive| _ = site.machine.unplug(&path(*drive)));
        site.serve(async |served| {
            served.expect(0..400, 1).await?;
            let refusal = served.fill(0..1, 2).await.map_err(|error| error.kind);
            ensure!(refusal == Err(ErrorKind::Unavailable), "a write to one copy gives {refusal:?}");
            served.expect(0..400, 1).await?;
            site.machine.plug(&path(gone[0]), site.disks[gone[0]]);
            served.wait_for(|report| report.pools[0].domains_up == 2).await;
            served.write(0, 3).await?;
            served.expect(0..1, 3).await
        })
    });
}
