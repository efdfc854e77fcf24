//! Copies by reference, made straight in the store of the volume `v`.

use crate::site::{BLOCK, Check, Served, Site, holds, soaks, text};
use crate::tiers::with_cold_tier;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::sleep;
use varve_node::{ErrorKind, FailureDomain, PoolSpec, Protection};
use varve_sim::{Dice, clients, ensure};
use varve_store::{Key, Moment, Store, Transaction};

const BLOCKS: usize = 96;
const MINUTE: Duration = Duration::from_secs(60);

/// Each block's token. Zero is a hole.
type Image = Vec<u32>;
/// By `VOLUME` and `VOLUME@SNAPSHOT`.
type World = BTreeMap<String, Image>;

/// The store that has a volume or a snapshot, its first key, and its moment.
pub async fn locate(served: &Served, shown: &str) -> Check<(Store, Key, Moment)> {
    let client = clients(&served.node).await.map_err(text)?.remove(0);
    let (name, snapshot) = shown.split_once('@').unwrap_or((shown, ""));
    let store =
        client.owned(client.look_up(name).await.map_err(text)?.ok_or("no such name")?).map_err(text)?;
    let dataset = store.catalog().named(name).ok_or("no such dataset")?.clone();
    let moment = dataset.snapshot(snapshot).map_or(Moment::NOW, |snapshot| Moment(snapshot.generation));
    Ok((store, Key::new(dataset.id(), 0, 0), moment))
}

fn blocks_of(tokens: &[u32]) -> Vec<u8> {
    tokens.iter().map(|token| token.to_le_bytes().repeat(BLOCK / 4)).collect::<Vec<_>>().concat()
}

async fn commit(store: &Store, transaction: Transaction) -> Check {
    store.commit(transaction, None).await.map_err(text)
}

async fn image(served: &Served, shown: &str) -> Check<Image> {
    let (store, key, moment) = locate(served, shown).await?;
    let bytes = store.read(key, BLOCKS as u64, moment).await.map_err(text)?.concat();
    let token = |block: &[u8]| u32::from_le_bytes(block[..4].try_into().unwrap());
    let image: Vec<_> = bytes.chunks(BLOCK).map(token).collect();
    ensure!(bytes == blocks_of(&image), "{shown} has a block that nobody wrote");
    Ok(image)
}

async fn observe(served: &Served) -> Check<World> {
    let mut world = World::new();
    for dataset in served.node.datasets(None, None).await.map_err(text)? {
        let snapshots =
            dataset.snapshots.iter().map(|snapshot| format!("{}@{}", dataset.name, snapshot.name));
        for shown in snapshots.chain([dataset.name.clone()]) {
            world.insert(shown.clone(), image(served, &shown).await?);
        }
    }
    Ok(world)
}

/// What all pools hold once everything has been merged.
pub async fn merged_blocks(served: &Served) -> Check<usize> {
    let (store, key, _) = locate(served, "v").await?;
    commit(&store, Transaction::default().zero(key.plus(1 << 30), 1 << 30)).await?;
    sleep(MINUTE).await;
    Ok(served.node.report().await.pools.iter().map(|pool| pool.stored_bytes as usize / BLOCK).sum())
}

struct Script {
    dice: Dice,
    last_token: Cell<u32>,
    /// Its tenant has every feature, and half of its writes bring tokens that have been written before.
    repeats: bool,
    /// Before and after the change that is under way.
    worlds: RefCell<[World; 2]>,
}

impl Script {
    fn intend(&self, name: &str, at: usize, tokens: &[u32]) {
        let world = &mut self.worlds.borrow_mut()[1];
        world.entry(name.to_owned()).or_insert(vec![0; BLOCKS])[at..][..tokens.len()].copy_from_slice(tokens);
    }

    async fn step(&self, served: &Served) -> Check {
        let (dice, world, node) = (&self.dice, self.worlds.borrow()[0].clone(), &served.node);
        let name = dice.pick(world.keys().filter(|name| !name.contains('@'))).unwrap();
        let (store, key, _) = locate(served, name).await?;
        let snapshot = dice.pick(world.keys().filter_map(|shown| shown.strip_prefix(&format!("{name}@"))));
        let (frozen, fresh) =
            (format!("{name}@{}", snapshot.unwrap_or_default()), format!("new{}", dice.throw()));
        let blocks = dice.scaled(BLOCKS / 2);
        let [from, at] = [0; 2].map(|_| dice.below(BLOCKS - blocks + 1));
        let (to, nothing) = (key.plus(at as u64), Transaction::default());
        let done = match (dice.below(100), snapshot) {
            (0..3, _) if world.len() < 5 => {
                self.intend(&format!("{name}@{fresh}"), 0, &world[name]);
                node.create_snapshot(name, &fresh).await
            }
            (3, Some(snapshot)) if world.len() < 4 => {
                self.intend(&fresh, 0, &world[&frozen]);
                node.clone_snapshot(name, snapshot, &fresh).await
            }
            (4, Some(snapshot)) => {
                self.intend(name, 0, &world[&frozen]);
                node.rollback(name, snapshot, true).await
            }
            (5..9, Some(snapshot)) => {
                self.worlds.borrow_mut()[1].remove(&frozen);
                node.delete_snapshot(name, snapshot).await
            }
            (9..12, _) => {
                sleep(Duration::from_secs(dice.one_of(&[3, 3, 3, 35, 110]))).await;
                return Ok(());
            }
            (12..22, _) => {
                self.intend(name, at, &vec![0; blocks]);
                return commit(&store, nothing.zero(to, blocks as u64)).await;
            }
            (22..60, _) => {
                let last = self.last_token.replace(self.last_token.get() + blocks as u32);
                let last = if self.repeats && dice.percent(50) {
                    last.saturating_sub(dice.scaled(200) as u32)
                } else {
                    last
                };
                let tokens: Vec<_> = (last + 1..).take(blocks.min(24)).collect();
                self.intend(name, at, &tokens);
                return commit(&store, nothing.write(to, blocks_of(&tokens).into())).await;
            }
            _ => {
                let source = dice.pick(world.keys()).unwrap();
                let ((_, first, moment), tokens) =
                    (locate(served, source).await?, &world[source][from..][..blocks]);
                let first = first.plus(from as u64);
                let references = store.references(first, blocks as u64, moment).await.map_err(text)?;
                let data_blocks = tokens.iter().filter(|token| **token != 0).count();
                let counted = (references.blocks() as usize, references.data_blocks() as usize);
                ensure!(counted == (blocks, data_blocks), "{counted:?} are counted in {tokens:?}");
                // Flushes, merges and cleaning may come between.
                sleep(Duration::from_secs(dice.weighted(&[(40, 0), (3, 3), (1, 35)]))).await;
                let mut copy = nothing;
                if moment == Moment::NOW && dice.percent(30) {
                    self.intend(source, from, &vec![0; blocks]);
                    copy = copy.zero(first, blocks as u64);
                }
                self.intend(name, at, tokens);
                return commit(&store, copy.refer(to, &references)).await;
            }
        };
        done.map(drop).map_err(text)
    }

    async fn settle(&self, served: &Served) -> Check<World> {
        let found = observe(served).await?;
        ensure!(self.worlds.borrow().contains(&found), "found {found:?}, not {:?}", self.worlds.borrow());
        self.worlds.replace([found.clone(), found.clone()]);
        Ok(found)
    }
}

#[test]
fn copies_agree_with_a_model_through_power_cuts_and_take_space_once() {
    soaks(6, |seed| agrees_with_a_model(seed, false));
}

#[test]
fn deduplicated_blocks_agree_with_a_model_through_power_cuts_and_leak_nothing() {
    soaks(6, |seed| agrees_with_a_model(seed, true));
}

fn agrees_with_a_model(seed: u64, repeats: bool) -> Check {
    let coded = PoolSpec::new("own", Protection::code(2, 1), Some(FailureDomain::Drive));
    let site = match seed % 3 {
        0 => Site::new(seed, 1, 1),
        1 => Site::with(seed, 3, 0, Some(coded)),
        _ => with_cold_tier(seed),
    };
    let site = if repeats { site.with_every_feature(seed) } else { site };
    let world = World::from([("v".to_owned(), vec![0; BLOCKS])]);
    let script = Script {
        dice: Dice::new(seed, 79),
        last_token: 0.into(),
        repeats,
        worlds: [world.clone(), world].into(),
    };
    for _ in 0..6 {
        site.serve(async |served| {
            script.settle(served).await?;
            site.machine.crash_after(script.dice.within(10..=700) as u64);
            for _ in 0..100 {
                script.step(served).await?;
                let [before, after] = &mut *script.worlds.borrow_mut();
                before.clone_from(after);
            }
            Ok(())
        })?;
    }
    site.serve(async |served| {
        let (node, stored) = (&served.node, merged_blocks(served).await?);
        let world = script.settle(served).await?;
        let seen: BTreeSet<_> = world.values().flatten().filter(|token| **token != 0).collect();
        // A clone keeps all of its origin, also what it has overwritten.
        let has_clones = world.keys().any(|name| name.starts_with("new"));
        ensure!(
            repeats || stored == seen.len() || (has_clones && stored > seen.len()),
            "{stored} blocks are stored for {}",
            seen.len()
        );
        let scrubbed = locate(served, "v").await?.0.scrub(|_| {}).await.map_err(text)?;
        ensure!((scrubbed.damaged, scrubbed.lost_blocks) == (0, 0), "{scrubbed:?}");
        for name in world.keys().filter(|name| !name.contains('@')) {
            node.delete_volume(name, true, true).await.map_err(text)?;
        }
        node.create_volume("v", 1 << 30, None, None).await.map_err(text)?;
        sleep(2 * MINUTE).await;
        let report = node.report().await;
        let holds_data = |pool: &varve_node::PoolReport| pool.stored_bytes > 0;
        let left_bytes = report.raw_used_bytes + site.machine.object_bytes() as u64;
        ensure!(!report.pools.iter().any(holds_data) && left_bytes < 1 << 20, "space has leaked: {report:?}");
        Ok(())
    })
}

#[test]
fn a_block_lives_until_its_last_copy_goes() {
    holds(|seed| {
        Site::new(seed, 1, 1).serve(async |served| {
            let (store, key, now) = locate(served, "v").await?;
            served.fill(0..8, 1).await.map_err(text)?;
            let references = store.references(key, 8, now).await.map_err(text)?;
            let copy = |copies: Transaction, n: u64| copies.refer(key.plus(8 * n), &references);
            commit(&store, (1..12).fold(Transaction::default(), copy)).await?;
            let mut left: Vec<_> = (0..12).collect();
            left.rotate_left(seed as usize);
            while let Some(gone) = left.pop() {
                let (stored, named) = (merged_blocks(served).await?, store.stored_bytes(key.dataset()));
                ensure!(stored == 8, "{stored} blocks are stored for 8");
                ensure!(named as usize == (left.len() + 1) * 8 * BLOCK, "the volume counts {named} bytes");
                served.expect(8 * gone..8 * gone + 8, 1).await?;
                commit(&store, Transaction::default().zero(key.plus(8 * gone as u64), 8)).await?;
            }
            ensure!(merged_blocks(served).await? == 0, "blocks outlive their last copy");
            Ok(())
        })
    });
}

#[test]
fn a_copy_whose_source_has_changed_is_refused() {
    let outcome = Site::new(0, 1, 1).serve(async |served| {
        let node = &served.node;
        for case in 0..4 {
            let (store, key, now) = locate(served, "v").await?;
            node.create_snapshot("v", "before").await.map_err(text)?;
            commit(&store, Transaction::default().write(key, blocks_of(&[7]).into())).await?;
            node.create_snapshot("v", "after").await.map_err(text)?;
            let moment = if case == 0 { locate(served, "v@after").await?.2 } else { now };
            let references = store.references(key, 1, moment).await.map_err(text)?;
            node.delete_snapshot("v", "after").await.map_err(text)?;
            match case {
                0 | 1 => commit(&store, Transaction::default().zero(key, 1)).await?,
                2 => drop(node.rollback("v", "before", true).await.map_err(text)?),
                _ => {
                    node.delete_volume("v", true, true).await.map_err(text)?;
                    node.create_volume("v", 1 << 30, None, None).await.map_err(text)?;
                }
            }
            ensure!(merged_blocks(served).await? == 0, "case {case} has left the block alive");
            let to = locate(served, "v").await?.1.plus(1);
            let copied = store.commit(Transaction::default().refer(to, &references), None).await;
            ensure!(
                copied.is_err_and(|error| error.kind == ErrorKind::Conflict),
                "case {case} is not refused"
            );
            let is_gone = store.references(key, 1, moment).await.is_err();
            ensure!(is_gone == matches!(case, 0 | 3), "case {case} is wrong about its source");
            let _ = node.delete_snapshot("v", "before").await;
        }
        Ok(())
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn a_source_in_many_pieces_is_copied_part_by_part() {
    let outcome = Site::new(0, 1, 1).serve(async |served| {
        let (store, key, now) = locate(served, "v").await?;
        served.write(0, 1).await?;
        let one = store.references(key, 1, now).await.map_err(text)?;
        commit(&store, (1..2000).fold(Transaction::default(), |all, n| all.refer(key.plus(2 * n), &one)))
            .await?;
        let (mut done, mut parts) = (0, 0);
        while done < 100_000 {
            let part = store.references(key.plus(done), 100_000 - done, now).await.map_err(text)?;
            commit(&store, Transaction::default().refer(key.plus(100_000 + done), &part)).await?;
            (done, parts) = (done + part.blocks(), parts + 1);
        }
        ensure!((4..20).contains(&parts), "it takes {parts} parts");
        let maps = [store.map(key, 100_000, now).await, store.map(key.plus(100_000), 100_000, now).await];
        ensure!(maps[0] == maps[1] && merged_blocks(served).await? == 1, "the copy differs, or takes space");
        served.expect(103_998..103_999, 1).await
    });
    assert_eq!(outcome, Ok(()));
}
