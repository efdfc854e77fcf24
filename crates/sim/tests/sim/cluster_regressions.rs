//! Faults that seeds have found in clusters, as scripts.

use crate::fleet::{Fleet, TAKEOVER, seconds};
use crate::site::holds;
use std::time::Duration;
use tokio::time::sleep;
use varve_cluster::NodeId;
use varve_node::ErrorKind;
use varve_sim::{Ending, ensure};

#[test]
fn a_controller_that_leaves_the_cluster_is_succeeded() {
    holds(|seed| {
        Fleet::run(seed, 4, 3, async |fleet| {
            fleet.until(2, |report| report.nodes[0].controller).await?;
            fleet.ask(2, async |node| node.drain_node("1").await).await?;
            while fleet.state.map().node(NodeId(1)).is_some() {
                sleep(Duration::from_millis(1)).await;
            }
            if seed % 2 == 0 {
                fleet.cut_power(1);
            }
            seconds(2).await;
            fleet.until(2, |report| report.nodes.iter().any(|node| node.controller)).await.map(drop)
        })
    });
}

#[test]
fn a_node_that_wakes_without_its_lease_takes_new_clients() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            fleet.node(2).pause(true);
            sleep(TAKEOVER).await;
            fleet.node(2).pause(false);
            fleet.client(2).await?.write(0, 1).await
        })
    });
}

#[test]
fn a_node_that_sleeps_through_its_own_takeover_reports_no_damage() {
    holds(|seed| {
        Fleet::run(seed, 4, 2, async |fleet| {
            let client = fleet.client(3).await?;
            client.fill(0..100, 1).await?;
            let oversleep = async {
                fleet.state.next_takeover().await;
                sleep(Duration::from_millis(2 * seed)).await;
                fleet.node(2).pause(true);
                // The next owner deletes all that this one is about to read.
                let written = client.fill(0..100, 2).await;
                seconds(40).await;
                fleet.node(2).pause(false);
                written
            };
            let host = fleet.node(2);
            let moving = host.call(async |node| node.move_volume_to_node("v", "2").await);
            let (written, moved) = tokio::join!(biased; oversleep, moving);
            written?;
            ensure!(!moved.is_err_and(|error| error.kind == ErrorKind::Damaged), "the move reports damage");
            client.expect(0..100, 2).await
        })
    });
}

#[test]
fn a_gateway_that_was_cut_off_cannot_write_late_at_a_new_owner() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let stranded = fleet.client(2).await?;
            stranded.write(0, 1).await?;
            // It still reaches the cluster state, and so could keep its lease.
            for other in [1, 3] {
                fleet.cut(2, other);
                fleet.cut(other, 2);
            }
            ensure!(!stranded.try_write(0, 2).await, "a node that is cut off answers");
            seconds(5).await;
            let moved = fleet.client(3).await?;
            moved.write(0, 3).await?;
            fleet.move_to(3).await?;
            fleet.mend();
            seconds(10).await;
            moved.expect(0..1, 3).await
        })
    });
}

#[test]
fn a_route_to_an_owner_that_has_died_is_not_followed() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let client = fleet.client(3).await?;
            client.write(0, 1).await?;
            fleet.cut_power(1);
            sleep(2 * TAKEOVER).await;
            let attached = tokio::time::timeout(Duration::from_secs(1), fleet.client(3)).await;
            attached.map_err(|_| "the attach waits for the dead node")??.expect(0..1, 1).await
        })
    });
}

#[test]
fn a_link_to_a_process_that_lost_power_is_not_used_after_the_restart() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let snapshot =
                async |name| fleet.ask(2, async move |node| node.create_snapshot("v", name).await).await;
            snapshot("before").await?;
            fleet.cut_power(1);
            sleep(Duration::from_secs(seed)).await;
            fleet.restart(1).await?;
            fleet.until_whole().await?;
            fleet.move_to(1).await?;
            snapshot("after").await.map(drop)
        })
    });
}

#[test]
fn no_core_holds_its_old_links_against_a_node_that_has_restarted() {
    holds(|seed| {
        Fleet::with_cores(seed, 3, 2, 3, async |fleet| {
            // Each client lands on any core.
            let visit = async |byte| {
                for _ in 0..8 {
                    fleet.client(2).await?.write(0, byte).await?;
                    ensure!(fleet.answers(2, 1), "node 2 counts node 1 as down");
                }
                Ok(())
            };
            visit(1).await?;
            seconds(3).await;
            fleet.cut_power(1);
            sleep(TAKEOVER).await;
            fleet.restart(1).await?;
            fleet.until_whole().await?;
            fleet.move_to(1).await?;
            visit(2).await
        })
    });
}

#[test]
fn no_write_waits_for_a_node_that_has_stopped_and_then_gone_dark() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let client = fleet.client(1).await?;
            client.write(0, 1).await?;
            sleep(Duration::from_millis(40 * seed)).await;
            fleet.stop(&fleet.node(3)).await;
            sleep(Duration::from_millis(10)).await;
            // From now on a connection is not even refused.
            fleet.cut_power(3);
            ensure!(client.try_write(0, 2).await, "the write waits for the node that has stopped");
            Ok(())
        })
    });
}

#[test]
fn a_node_that_is_back_at_another_address_is_called_there_at_once() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            fleet.stop(&fleet.node(3)).await;
            fleet.cut_power(3);
            // Probes of the old address are under way.
            sleep(Duration::from_millis(600 + 50 * seed)).await;
            fleet.node(3).change_address();
            let restart = tokio::time::timeout(Duration::from_secs(1), fleet.restart(3)).await;
            restart.map_err(|_| "the start waits for calls to the old address")??;
            ensure!(fleet.answers(1, 3) && fleet.answers(2, 3), "node 3 still counts as down");
            Ok(())
        })
    });
}

#[test]
fn a_scrub_does_not_count_data_on_absent_nodes_as_lost() {
    holds(|seed| {
        Fleet::run(seed, 5, 2, async |fleet| {
            let client = fleet.client(1).await?;
            for start in (0..400).step_by(20) {
                client.fill(start..start + 20, 1).await?;
            }
            // The next owner has none of the address table in its cache.
            fleet.move_to(2).await?;
            let absent = [[1, 3], [1, 4], [1, 5], [3, 4], [3, 5], [4, 5]][seed as usize % 6];
            absent.iter().for_each(|node| fleet.crash(&fleet.node(*node), Ending::Kill));
            sleep(TAKEOVER).await;
            fleet.ask(2, async |node| Ok(node.start_scrub().await)).await?;
            // If its checkpoint needs the absent drives, it waits for them.
            seconds(20).await;
            let scrub = fleet.report(2).await?.scrub;
            ensure!(scrub.lost_blocks == 0, "the scrub finds blocks lost: {scrub:?}");
            for node in absent {
                fleet.start(&fleet.node(node));
            }
            fleet.until_whole().await?;
            fleet.client(2).await?.expect(0..400, 1).await
        })
    });
}

#[test]
fn a_store_stays_with_its_owner_if_the_next_dies_during_the_hand_over() {
    holds(|seed| {
        Fleet::run(seed, 3, 2, async |fleet| {
            let client = fleet.client(2).await?;
            client.fill(0..8, 1).await?;
            let record = || fleet.state.all::<varve_cluster::StoreRecord>().remove(0);
            let strike = async {
                while record().holder.is_some() {
                    sleep(Duration::from_millis(1)).await;
                }
                fleet.crash(&fleet.node(3), Ending::Kill);
                sleep(Duration::from_millis(100)).await;
                record()
            };
            let hand_over = fleet.ask(1, async |node| node.move_volume_to_node("v", "3").await);
            let (after, _) = tokio::join!(biased; strike, hand_over);
            ensure!(after.holder.is_some(), "the store has no owner");
            client.expect(0..8, 1).await
        })
    });
}
