//! Faults in a cluster whose outcome is promised more exactly than the seeds check.

use crate::fleet::{Fleet, TAKEOVER, seconds};
use crate::site::holds;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::NodeId;
use varve_sim::{Ailment, ensure};

#[test]
fn old_segments_are_rebuilt_only_after_the_grace_time() {
    holds(|seed| {
        Fleet::run(seed, 3, 2, async |fleet| {
            let (gone, stays) = (1 + seed as u32 % 3, 1 + (seed as u32 + 1) % 3);
            let client = fleet.client(stays).await?;
            client.fill(0..400, 1).await?;
            // An idle store seals its journal, so a takeover has no tail to copy.
            seconds(40).await;
            let elsewhere =
                || (1..=3).filter(|node| *node != gone).map(|node| fleet.sectors_of(node, 1)).sum();
            let (before, held): (usize, _) = (elsewhere(), fleet.sectors_of(gone, 1));
            ensure!(held > 100, "node {gone} holds only {held} sectors");

            fleet.cut_power(gone);
            seconds(50).await;
            fleet.restart(gone).await?;
            fleet.until_whole().await?;
            ensure!(elsewhere() <= before, "{} sectors have been copied", elsewhere() - before);

            fleet.cut_power(gone);
            sleep(TAKEOVER).await;
            seconds(60).await;
            fleet.until(stays, |report| report.pools.iter().all(|pool| pool.degraded_bytes == 0)).await?;
            ensure!(elsewhere() >= 2 * 400, "only {} sectors are on the nodes that are left", elsewhere());
            client.expect(0..400, 1).await
        })
    });
}

#[test]
fn three_nodes_with_three_copies_go_on_writing_and_widen_what_they_wrote() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let [gone, second, third] = [0, 1, 2].map(|step| 1 + (seed as u32 + step) % 3);
            let client = fleet.client(second).await?;
            fleet.cut_power(gone);
            client.fill(0..100, 1).await?;
            ensure!(!fleet.report(third).await?.protected, "two copies pass for three");
            fleet.restart(gone).await?;
            fleet.until_whole().await?;
            ensure!(fleet.sectors_of(gone, 1) >= 100, "node {gone} lacks what was written without it");
            fleet.client(gone).await?.expect(0..100, 1).await
        })
    });
}

#[test]
fn a_bulk_write_survives_a_hand_over_while_its_commit_is_on_only_some_copies() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let client = fleet.client(2).await?;
            client.fill(0..4, 1).await?;
            let hand_over = async {
                while fleet.sectors_of(3, 2) == 0 {
                    sleep(Duration::from_millis(1)).await;
                }
                let machine = &fleet.node(3).machine;
                for disk in machine.plugged().into_values() {
                    machine.afflict(disk, Ailment::Hangs, 100, Duration::from_secs(4));
                }
                fleet.move_to(2 + seed as u32 % 2).await
            };
            tokio::try_join!(biased; client.fill(4..12, 2), hand_over)?;
            client.expect(0..4, 1).await?;
            client.expect(4..12, 2).await
        })
    });
}

#[test]
fn an_owner_that_reaches_its_peers_but_not_the_state_loses_its_stores() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            // Node 1 is also the controller.
            let owner = 1 + seed as u32 % 2;
            fleet.move_to(owner).await?;
            let client = fleet.client(3).await?;
            client.write(0, 1).await?;
            fleet.state.cut(NodeId(owner));
            seconds(3).await;
            let read = timeout(Duration::from_secs(10), client.expect(0..1, 1)).await;
            read.map_err(|_| "a read waits for over 10 s")?
        })
    });
}
