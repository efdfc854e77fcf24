//! Each safety rule that needs a cluster to show: kept as it is, and then broken on purpose.

use crate::fleet::{Client, Fleet, TAKEOVER, seconds};
use crate::site::{Check, FOR_EVER, guards, text};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::{NodeId, StoreRecord};
use varve_io::sabotage::Fault;
use varve_sim::{Ailment, ensure};

const OWNER: NodeId = NodeId(1);

fn afflict(fleet: &Fleet, node: u32, ailment: Ailment) {
    let machine = &fleet.node(node).machine;
    machine.plugged().into_values().for_each(|disk| machine.afflict(disk, ailment, 100, FOR_EVER));
}

fn cure(fleet: &Fleet, node: u32) {
    let machine = &fleet.node(node).machine;
    machine.plugged().into_values().for_each(|disk| machine.cure(disk, false));
}

/// The owner sleeps through a takeover and cannot learn of it. Gives its client, and another node's.
/// Its callers have two nodes. With more, it would also give up its lease for being out of touch.
async fn sleeping_owner(fleet: &Fleet) -> Check<(Client, Client)> {
    let old = fleet.client(1).await?;
    old.fill(0..2, 1).await?;
    fleet.node(1).pause(true);
    fleet.state.cut(OWNER);
    sleep(TAKEOVER).await;
    Ok((old, fleet.client(2).await?))
}

#[test]
fn an_owner_that_wakes_after_a_takeover_cannot_write() {
    guards(Fault::IgnoreFence, |seed| {
        Fleet::run(seed, 2, 2, async |fleet| {
            let (old, new) = sleeping_owner(fleet).await?;
            fleet.node(1).pause(false);
            let acknowledged = old.try_write(0, 2).await;
            new.expect(0..1, if acknowledged { 2 } else { 1 }).await
        })
    });
}

#[test]
fn an_owner_that_wakes_after_a_takeover_answers_no_read() {
    guards(Fault::IgnoreLease, |seed| {
        Fleet::run(seed, 2, 2, async |fleet| {
            let (old, new) = sleeping_owner(fleet).await?;
            new.write(0, 2).await?;
            fleet.node(1).pause(false);
            ensure!(old.try_read(0).await != Some(1), "the old owner answers with the old block");
            Ok(())
        })
    });
}

#[test]
fn a_lease_is_taken_away_only_once_it_has_run_out() {
    guards(Fault::HastyEviction, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let (old, new) = (fleet.client(1).await?, fleet.client(2).await?);
            old.write(0, 1).await?;
            // It renews its lease until just before the others miss it.
            fleet.isolate(OWNER);
            sleep(Duration::from_millis(1500 + 100 * seed)).await;
            fleet.state.cut(OWNER);
            new.write(0, 2).await?;
            ensure!(old.try_read(0).await != Some(1), "the old owner answers with the old block");
            Ok(())
        })
    });
}

#[test]
fn a_store_is_taken_only_from_an_owner_that_has_let_go() {
    guards(Fault::IgnoreHolder, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let old = fleet.client(1).await?;
            old.write(0, 1).await?;
            // The owner lets go, but its word to node 2 is held up, and it takes the store back.
            let hold_up = async {
                while fleet.state.all::<StoreRecord>()[0].holder.is_some() {
                    sleep(Duration::from_millis(1)).await;
                }
                fleet.cut(1, 2);
            };
            drop(tokio::join!(biased; hold_up, timeout(Duration::from_secs(1), fleet.move_to(2))));
            seconds(10).await;
            old.write(0, 2).await?;
            fleet.mend();
            fleet.cut(1, 2);
            if let Ok(Ok(new)) = timeout(Duration::from_secs(3), fleet.client(2)).await
                && new.try_write(0, 3).await
            {
                ensure!(old.try_read(0).await != Some(2), "the old owner answers with the old block");
            }
            fleet.mend();
            fleet.client(2).await?.write(0, 4).await?;
            fleet.client(1).await?.expect(0..1, 4).await
        })
    });
}

#[test]
fn a_takeover_takes_the_longest_tail_of_the_nodes_that_are_left() {
    guards(Fault::FirstTail, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let (client, short) = (fleet.client(2).await?, 2 + seed as u32 % 2);
            client.write(0, 1).await?;
            afflict(fleet, short, Ailment::LostWrites);
            client.write(0, 2).await?;
            cure(fleet, short);
            fleet.cut_power(1);
            client.expect(0..1, 2).await
        })
    });
}

#[test]
fn a_tail_that_reached_one_node_is_protected_before_it_is_read() {
    guards(Fault::SkipReprotect, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let writer = fleet.client(1).await?;
            writer.write(0, 1).await?;
            fleet.cut(1, 3);
            afflict(fleet, 1, Ailment::Hangs);
            ensure!(!writer.try_write(0, 2).await, "a write to one copy is acknowledged");
            fleet.cut_power(1);
            cure(fleet, 1);
            let reader = fleet.client(3).await?;
            reader.expect(0..1, 2).await?;
            fleet.cut_power(2);
            fleet.mend();
            fleet.restart(1).await?;
            reader.expect(0..1, 2).await
        })
    });
}

#[test]
fn a_write_whose_reply_is_lost_takes_effect_once() {
    guards(Fault::ForgetRequests, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let (first, second) = (fleet.client(2).await?, fleet.client(3).await?);
            first.write(0, 1).await?;
            fleet.cut(1, 2);
            let overwrite = async {
                while second.read(0).await? != 2 {
                    sleep(Duration::from_millis(100)).await;
                }
                second.write(0, 3).await?;
                if seed % 2 == 0 {
                    fleet.move_to(3).await?;
                }
                seconds(1).await;
                fleet.mend();
                Ok(())
            };
            tokio::try_join!(biased; first.write(0, 2), overwrite)?;
            second.expect(0..1, 3).await
        })
    });
}

#[test]
fn a_gateway_that_wakes_cannot_write_after_its_client_has_moved_on() {
    guards(Fault::ResumeStalled, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let stalled = fleet.client(2).await?;
            stalled.write(0, 1).await?;
            fleet.node(2).pause(true);
            ensure!(!stalled.try_write(0, 2).await, "a paused node answers");
            // Before or after it has lost its lease.
            sleep(Duration::from_millis(4100 + 500 * seed)).await;
            let moved = fleet.client(3).await?;
            moved.write(0, 3).await?;
            fleet.node(2).pause(false);
            seconds(5).await;
            moved.expect(0..1, 3).await
        })
    });
}

#[test]
fn a_node_that_missed_a_recovery_is_not_served() {
    guards(Fault::TrustStrangers, |seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            fleet.client(1).await?.write(0, 1).await?;
            // It keeps the old cluster state, and its lease there.
            fleet.node(3).pause(true);
            [1, 2].into_iter().for_each(|node| fleet.cut_power(node));
            fleet.state.lose();
            fleet.begin_recovery(&fleet.node(1), true).await.map_err(text)?;
            tokio::try_join!(biased; fleet.restart(1), fleet.restart(2))?;
            fleet.move_to(1).await?;
            fleet.node(3).pause(false);
            seconds(1).await;
            if let Ok(stranger) = fleet.client(3).await {
                ensure!(!stranger.try_write(0, 2).await, "a node of an old generation writes");
            }
            fleet.client(2).await?.expect(0..1, 1).await
        })
    });
}
