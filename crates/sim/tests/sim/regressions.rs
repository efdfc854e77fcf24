//! Faults that seeds have found, as scripts: a seed takes another course whenever the code changes.

use crate::site::{BLOCK, FOR_EVER, Served, Site, holds, path, spec, text};
use std::time::Duration;
use tokio::time::sleep;
use varve_node::{DriveState, ErrorKind, FailureDomain, PoolSpec, Progress, Protection};
use varve_sim::{Ailment, Check, Ending, ensure};

#[test]
fn a_failing_drive_that_has_swapped_paths_does_not_stop_the_start() {
    holds(|seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| served.write(0, 1).await)?;
        site.machine.plug(&path(0), site.disks[1]);
        site.machine.plug(&path(1), site.disks[0]);
        site.afflict(0, Ailment::ReadErrors, FOR_EVER);
        for _ in 0..seed % 3 {
            let start = site.machine.run(Ending::Kill, site.start(vec![spec(0), spec(1)]));
            start.expect("no crash is planned").map_err(text)?;
        }
        site.serve(async |served| {
            served.expect(0..1, 1).await?;
            site.cure();
            served.wait_for(|report| report.protected).await;
            Ok(())
        })
    });
}

#[test]
fn a_tail_whose_only_copy_fails_in_the_takeover_destroys_no_block() {
    holds(|seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| {
            served.write(0, 1).await?;
            site.afflict(1, Ailment::LostWrites, FOR_EVER);
            served.write(0, 2).await
        })?;
        site.cure();
        site.afflict(0, Ailment::FlippedReads, FOR_EVER);
        site.serve(async |served| served.expect(0..1, 1).await.or(served.expect(0..1, 2).await))
    });
}

/// Writes from `start` on until the pool refuses, and returns the end.
async fn fill_up(served: &Served, start: usize) -> Check<usize> {
    let mut end = start;
    loop {
        match served.fill(end..end + 8, 1).await {
            Ok(()) => end += 8,
            Err(refusal) if refusal.kind == ErrorKind::NoSpace => return Ok(end),
            Err(refusal) => return Err(text(refusal)),
        }
    }
}

#[test]
fn cleaning_a_draining_drive_does_not_use_up_the_room_for_trims() {
    holds(|seed| {
        let own = PoolSpec::new("own", Protection::copies(1), Some(FailureDomain::Drive));
        let site = Site::with(seed, 1, 0, Some(own));
        site.serve(async |served| {
            let end = fill_up(served, 0).await?;
            // Each segment now has enough dead in it to be cleaned in a full pool.
            for block in (0..end).step_by(8) {
                served.volume.zero((block * BLOCK) as u64, BLOCK as u64).await.map_err(text)?;
            }
            site.machine.plug(&path(1), site.machine.new_disk(8 << 20, 512));
            served.node.replace_drive(1, spec(1), Progress::default()).await.map_err(text)?;
            let end = fill_up(served, end).await?;
            sleep(Duration::from_secs(5)).await;
            served.volume.zero(0, (end * BLOCK) as u64).await.map_err(text)?;
            served.fill(0..100, 2).await.map_err(text)
        })
    });
}

#[test]
fn draining_drives_that_stand_in_for_a_failed_one_spare_the_reserve_of_the_rest() {
    holds(|seed| {
        let site = Site::new(seed, 4, 2);
        site.serve(async |served| {
            let end = 1000;
            for start in (0..end).step_by(20) {
                served.fill(start..start + 20, 1).await.map_err(text)?;
            }
            for drive in [3, 4] {
                served.node.drain_drive(drive).await.map_err(text)?;
            }
            site.afflict(1, Ailment::WriteErrors, FOR_EVER);
            let end = fill_up(served, end).await?;
            served.volume.zero(0, (end * BLOCK) as u64).await.map_err(text)?;
            served.fill(0..100, 2).await.map_err(text)
        })
    });
}

#[test]
fn a_drive_that_keeps_failing_is_taken_back_less_and_less_often() {
    holds(|seed| {
        let site = Site::new(seed, 3, 3);
        site.serve(async |served| {
            site.machine.afflict(site.disks[2], Ailment::WriteErrors, 10, FOR_EVER);
            let (mut returns, mut was_up) = (0, true);
            for block in 0..600 {
                served.write(block % 50, 1).await?;
                let is_up = served.node.report().await.drives[2].state == DriveState::Up;
                returns += u32::from(is_up && !was_up);
                was_up = is_up;
                sleep(Duration::from_millis(100)).await;
            }
            ensure!(returns <= 7, "it is taken back {returns} times in a minute");
            Ok(())
        })
    });
}

#[test]
fn blocks_that_a_scrub_could_not_read_stop_counting_as_lost_once_they_are_repaired() {
    holds(|seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| {
            for start in (0..200).step_by(20) {
                served.fill(start..start + 20, 1).await.map_err(text)?;
            }
            sleep(Duration::from_secs(3)).await;
            site.disks.iter().for_each(|disk| site.machine.afflict(*disk, Ailment::ReadErrors, 60, FOR_EVER));
            served.node.start_scrub().await;
            served.wait_for(|report| report.scrub.lost_blocks > 0 && !report.scrub.running).await;
            site.cure();
            // Upkeep leaves a segment that it could not read alone for this long.
            sleep(Duration::from_secs(600)).await;
            served.wait_for(|report| report.protected).await;
            served.expect(0..200, 1).await
        })
    });
}
