//! Moving a volume out of a store that it shares, while it is in use and whatever fails.

use crate::fleet::{Client, Fleet, seconds};
use crate::site::{BLOCK, Check, Served, Site, attach, guards, holds, text};
use futures_util::future::try_join_all;
use std::cell::{Cell, RefCell};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_io::sabotage::Fault;
use varve_node::{ErrorKind, Node, Progress};
use varve_sim::{Dice, ensure};
use varve_volume::Volume;

const BLOCKS: usize = 24;
const SECOND: Duration = Duration::from_secs(1);

/// For each block, the byte that was last acknowledged and the one that was last sent.
type Model = RefCell<Vec<[u8; 2]>>;

async fn image(volume: &Volume) -> Check<Vec<u8>> {
    let bytes = volume.read(0, (BLOCKS * BLOCK) as u32).await.map_err(text)?.concat();
    ensure!(bytes.chunks(BLOCK).all(|block| block == [block[0]; BLOCK]), "a block is mixed");
    Ok(bytes.into_iter().step_by(BLOCK).collect())
}

/// Gives `v` snapshots on both sides of a rollback, and a clone `w` in its store. Returns what each holds.
fn prepare(site: &Site) -> Check<Vec<(&'static str, Vec<u8>)>> {
    let mut images = Vec::new();
    site.serve(async |served| {
        let node = &served.node;
        served.fill(0..16, 1).await.map_err(text)?;
        node.create_snapshot("v", "a").await.map_err(text)?;
        served.fill(4..20, 2).await.map_err(text)?;
        node.create_snapshot("v", "b").await.map_err(text)?;
        node.clone_snapshot("v", "b", "w").await.map_err(text)?;
        node.rollback("v", "a", true).await.map_err(text)?;
        let volume = attach(node, "v").await?;
        volume.zero(2 * BLOCK as u64, 4 * BLOCK as u64).await.map_err(text)?;
        node.create_snapshot("v", "c").await.map_err(text)?;
        for name in ["v@a", "v@b", "v@c", "w"] {
            images.push((name, image(&attach(node, name).await?).await?));
        }
        Ok(())
    })?;
    Ok(images)
}

async fn move_v(node: &Node, pool: &str) -> Check {
    let moved = node.move_volume_to_pool("v", pool, Progress::default()).await.map_err(text)?;
    ensure!(moved.pool == pool && moved.online, "{moved:?}");
    Ok(())
}

/// Moves `v` while two writers change it, and checks that neither waits a second.
async fn move_in_use(served: &Served, model: &Model, seed: u64) -> Check {
    let (dice, moved) = (Dice::new(seed, 99), Cell::new(false));
    let write = async |half: usize| {
        // The last two writes are sent after the move.
        let mut left = 2;
        while left > 0 {
            left -= usize::from(moved.get());
            let (block, began) = (2 * dice.below(BLOCKS / 2) + half, Instant::now());
            let byte = if dice.percent(25) { 0 } else { dice.within(3..=255) as u8 };
            model.borrow_mut()[block][1] = byte;
            match byte {
                0 => served.volume.zero((block * BLOCK) as u64, BLOCK as u64).await.map_err(text)?,
                _ => served.write(block, byte).await?,
            }
            model.borrow_mut()[block][0] = byte;
            served.expect(block..block + 1, byte).await?;
            ensure!(began.elapsed() < SECOND, "a write takes {:?}", began.elapsed());
            sleep(dice.millis(0..=if moved.get() { 0 } else { 30 })).await;
        }
        Ok(())
    };
    let mover = async { move_v(&served.node, "default").await.map(|()| moved.set(true)) };
    tokio::try_join!(biased; mover, write(0), write(1)).map(drop)
}

async fn check_all(node: &Node, images: &[(&str, Vec<u8>)], model: &Model) -> Check {
    for (name, expected) in images {
        let found = image(&attach(node, name).await?).await?;
        ensure!(found == *expected, "{name} holds {found:?}, not {expected:?}");
    }
    let found = image(&attach(node, "v").await?).await?;
    let agrees = found.iter().zip(model.borrow().iter()).all(|(byte, bytes)| bytes.contains(byte));
    ensure!(agrees, "v holds {found:?}, not {model:?}");
    let volumes = node.volumes().await.map_err(text)?;
    let listed: Vec<_> = volumes.iter().map(|volume| (&volume.name[..], volume.snapshots.len())).collect();
    ensure!(listed == [("v", 3), ("w", 0)] && volumes[1].pool == "own", "{volumes:?}");
    Ok(())
}

/// Returns whether the move got to its end before the crash, and the pool that `v` is in afterwards.
fn crash_a_move(seed: u64, ios: u64, recover: bool) -> Check<(bool, String)> {
    let site = Site::new(seed, 3, 2);
    let (images, mut ended, mut pool) = (prepare(&site)?, false, String::new());
    let model = RefCell::new(images[2].1.iter().map(|byte| [*byte; 2]).collect());
    site.serve(async |served| {
        site.machine.crash_after(ios);
        move_in_use(served, &model, seed).await.map(|()| ended = true)
    })?;
    if recover {
        site.recover(&[0, 1, 2], false)?;
    }
    site.serve(async |served| {
        sleep(SECOND).await;
        check_all(&served.node, &images, &model).await?;
        pool = served.node.volume("v").await.map_err(text)?.pool;
        // Only the 20 blocks that the clone reads stay behind, and nothing stays of a copy that failed.
        let (other, blocks) = if pool == "own" { ("default", 0) } else { ("own", 20) };
        sleep(10 * SECOND).await;
        let stored = served
            .node
            .report()
            .await
            .pools
            .into_iter()
            .find(|pool| pool.name == other)
            .map(|pool| pool.stored_bytes);
        ensure!(stored == Some(blocks * BLOCK as u64), "the pool {other} keeps {stored:?} bytes");
        move_v(&served.node, "default").await?;
        check_all(&served.node, &images, &model).await
    })?;
    Ok((ended, pool))
}

#[test]
fn a_crash_at_any_io_leaves_the_volume_whole_in_one_pool() {
    let mut outcomes = Vec::new();
    for ios in 1.. {
        let outcome =
            crash_a_move(ios % 3, ios, ios % 2 == 0).unwrap_or_else(|why| panic!("I/O {ios}: {why}"));
        if outcome.0 {
            assert_eq!(outcome.1, "default");
            break;
        }
        outcomes.push(outcome.1);
    }
    assert!(["own", "default"].iter().all(|pool| outcomes.iter().any(|found| found == pool)));
}

#[test]
fn idle_clients_follow_through_a_rename_and_two_moves() {
    holds(|seed| {
        let site = Site::new(seed, 3, 2);
        let images = prepare(&site)?;
        site.serve(async |served| {
            let (node, reader) = (&served.node, attach(&served.node, "v@b").await?);
            let own = varve_node::PoolSpec::new("third", varve_node::Protection::copies(1), None);
            node.create_pool(own).await.map_err(text)?;
            move_v(node, "default").await?;
            node.clone_snapshot("v", "a", "x").await.map_err(text)?;
            move_v(node, "third").await?;
            node.rename_volume("v", "u").await.map_err(text)?;
            node.delete_volume("w", false, false).await.map_err(text)?;
            node.delete_pool("own").await.map_err(text)?;
            ensure!(image(&reader).await? == images[1].1, "the snapshot has changed");
            ensure!(image(&served.volume).await? == images[2].1, "the volume has changed");
            served.write(0, 9).await?;
            ensure!(image(&attach(node, "u").await?).await?[0] == 9, "the write went astray");
            Ok(())
        })
    });
}

#[test]
fn a_moving_volume_takes_no_snapshot_but_may_be_deleted() {
    holds(|seed| {
        let site = Site::new(seed, 3, 2);
        prepare(&site)?;
        site.serve(async |served| {
            served.fill(0..600, 3).await.map_err(text)?;
            sleep(5 * SECOND).await;
            let (node, progress) = (&served.node, Progress::default());
            let meddle = async {
                while progress.get().1 == 0 {
                    sleep(SECOND / 1000).await;
                }
                let refusal = node.create_snapshot("v", "d").await.map(drop).map_err(|error| error.kind);
                (refusal, node.delete_volume("v", true, true).await)
            };
            let (moved, meddled) =
                tokio::join!(biased; node.move_volume_to_pool("v", "default", progress.clone()), meddle);
            ensure!(meddled == (Err(ErrorKind::Conflict), Ok(())), "{meddled:?}");
            ensure!(moved.as_ref().is_err_and(|error| error.kind == ErrorKind::NotFound), "{moved:?}");
            served
                .wait_for(|report| {
                    report.pools.iter().map(|pool| pool.stored_bytes).sum::<u64>() == 20 * BLOCK as u64
                })
                .await;
            Ok(())
        })
    });
}

/// Gives `v` a clone in its store, and the pool `default` an empty store on node 2.
async fn share_store(fleet: &Fleet) -> Check {
    let prepare = async |node: Node| {
        node.create_snapshot("v", "a").await?;
        node.clone_snapshot("v", "a", "w").await?;
        node.create_volume("t", 1 << 20, None, None).await?;
        node.move_volume_to_node("t", "2").await?;
        node.delete_volume("t", false, false).await
    };
    fleet.ask(1, prepare).await
}

async fn move_by(fleet: &Fleet, node: u32) -> Check {
    fleet.ask(node, async |node| Ok(move_v(&node, "default").await)).await?
}

/// Writes its own blocks over and over, until after `done`. Returns the longest wait.
async fn hammer(client: &Client, first: usize, blocks: usize, done: &Cell<bool>) -> Check<Duration> {
    let mut longest = Duration::ZERO;
    for round in 0.. {
        let (last, began, start) = (done.get(), Instant::now(), first + round % 4 * blocks);
        client.fill(start..start + blocks, round as u8).await?;
        longest = longest.max(began.elapsed());
        if last && round >= 3 {
            for round in round - 3..=round {
                let start = first + round % 4 * blocks;
                client.expect(start..start + blocks, round as u8).await?;
            }
            break;
        }
        // What was written three rounds ago is about to be overwritten, and must have been kept till now.
        if let Some(old) = round.checked_sub(3) {
            let block = first + old % 4 * blocks;
            client.expect(block..block + 1, old as u8).await?;
        }
    }
    Ok(longest)
}

#[test]
fn clients_of_every_node_pause_under_a_second() {
    holds(|seed| {
        Fleet::run(seed, 3, 2, async |fleet| {
            share_store(fleet).await?;
            let (clients, done) =
                (try_join_all([1, 2, 3].map(|node| fleet.client(node))).await?, Cell::new(false));
            clients[0].fill(300..500, 7).await?;
            // Twelve blocks at once go by the bulk path.
            let writers =
                clients.iter().zip(0..).map(|(client, at)| hammer(client, 50 * at, [1, 12, 12][at], &done));
            let mover = async { move_by(fleet, 1 + seed as u32 % 3).await.map(|()| done.set(true)) };
            let (waits, ()) = tokio::try_join!(biased; try_join_all(writers), mover)?;
            ensure!(waits.iter().all(|wait| *wait < SECOND), "the longest waits are {waits:?}");
            clients[2].expect(300..500, 7).await
        })
    });
}

#[test]
fn the_death_of_either_owner_loses_nothing() {
    for seed in 0..32 {
        let outcome = Fleet::run(seed, 3, 2, async |fleet| {
            share_store(fleet).await?;
            let (client, done, victim) = (fleet.client(3).await?, Cell::new(false), 1 + seed as u32 % 2);
            client.fill(300..340, 7).await?;
            let fault = async {
                sleep(Duration::from_millis(seed * 20)).await;
                fleet.cut_power(victim);
                seconds(12).await;
                fleet.restart(victim).await
            };
            let mover = async {
                let (_, restarted) = tokio::join!(biased; move_by(fleet, 3), fault);
                restarted?;
                fleet.until_whole().await?;
                move_by(fleet, 3).await
            };
            let writer = async {
                let mut written = 0;
                while !done.get() && written < 255 {
                    written += 1;
                    client.write(written.into(), written).await?;
                    sleep(Duration::from_millis(u64::from(written / 8).pow(2))).await;
                }
                Ok(written)
            };
            let (written, ()) =
                tokio::try_join!(biased; writer, async { mover.await.map(|()| done.set(true)) })?;
            let other = fleet.client(victim).await?;
            for byte in 1..=written {
                other.expect(byte.into()..usize::from(byte) + 1, byte).await?;
            }
            other.expect(300..340, 7).await
        });
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
}

#[test]
fn a_request_that_is_repeated_after_the_move_takes_effect_once() {
    guards(Fault::ForgetRequests, |seed| {
        // The fourth node keeps the third in touch, and so its client connected.
        Fleet::run(seed, 4, 2, async |fleet| {
            share_store(fleet).await?;
            let (near, far) = (fleet.client(1).await?, fleet.client(3).await?);
            far.write(1, 1).await?;
            // The write reaches the owner, and its reply is lost.
            fleet.cut(1, 3);
            fleet.cut(2, 3);
            let others = async {
                while near.read(0).await? != 1 {
                    sleep(SECOND / 100).await;
                }
                near.write(0, 2).await?;
                move_by(fleet, 1).await?;
                fleet.mend();
                Ok(())
            };
            tokio::try_join!(biased; far.write(0, 1), others)?;
            far.expect(0..1, 2).await
        })
    });
}
