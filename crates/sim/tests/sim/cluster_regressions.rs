//! Faults that seeds have found in clusters, as scripts.

use crate::fleet::{Fleet, TAKEOVER, seconds};
use crate::site::holds;
use std::time::Duration;
use tokio::time::sleep;
use varve_cluster::NodeId;
use varve_node::ErrorKind;
use varve_sim::ensure;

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
