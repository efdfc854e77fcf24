//! Streams of a dataset whose blocks and rows are changed straight in its store, with a deep index.

use crate::references::locate;
use crate::site::{BLOCK, Check, Served, Site, soaks, text};
use bytes::Bytes;
use std::cell::Cell;
use std::time::Duration;
use varve_node::{CopyStep, Landing, Node, Span};
use varve_sim::{Dice, ensure};
use varve_store::{Key, Stretch, Transaction};
use varve_stream::Position;

const OBJECTS: [u64; 3] = [0, 1, 1 << 40];
const BLOCKS: usize = 48;
const ROWS: usize = 1500;

#[derive(PartialEq)]
struct Contents(Vec<(Vec<u8>, Vec<Stretch>)>, Vec<(Bytes, Bytes)>);

async fn contents(served: &Served, shown: &str) -> Check<Contents> {
    let ((store, first, moment), mut found) = (locate(served, shown).await?, Contents(vec![], vec![]));
    for key in OBJECTS.map(|object| Key::new(first.dataset(), object, 0)) {
        let data = store.read(key, BLOCKS as u64, moment).await.map_err(text)?.concat();
        found.0.push((data, store.map(key, BLOCKS as u64, moment).await.map_err(text)?));
    }
    let mut next = Some(vec![]);
    while let Some(from) = next {
        let scanned = store.scan(first.dataset(), &from[..]..&[u8::MAX], moment, 500).await.map_err(text)?;
        found.1.extend(scanned.rows);
        next = scanned.next;
    }
    Ok(found)
}

async fn change(served: &Served, dice: &Dice, name: &str) -> Check {
    let (store, first, _) = locate(served, name).await?;
    for _ in 0..dice.scaled(30) {
        let (blocks, id, nothing) = (dice.scaled(6), first.dataset(), Transaction::default());
        let key = Key::new(id, dice.one_of(&OBJECTS), dice.below(BLOCKS - blocks + 1) as u64);
        let row = |all: Transaction, _| {
            let value = dice.percent(75).then(|| dice.throw().to_le_bytes().to_vec().into());
            all.row(id, &(dice.below(ROWS) as u16).to_be_bytes(), value)
        };
        let transaction = match dice.below(10) {
            0..2 => nothing.zero(key, blocks as u64),
            2..6 => nothing.write(key, dice.throw().to_le_bytes().repeat(blocks * BLOCK / 8).into()),
            _ => (0..dice.scaled(400)).fold(nothing, row),
        };
        store.commit(transaction, None).await.map_err(text)?;
    }
    Ok(())
}

/// Goes on from where the copy has come to.
async fn send(node: &Node, span: Span, to: &str) -> Result<(), varve_node::Error> {
    let header = node.stream_header(&span).await?;
    let begun = node.begin_stream(to, header.clone(), Landing::default()).await?;
    let mut position = begun.partial().expect("it has begun").position.parse()?;
    while position != Position::End {
        let pack;
        (pack, position) = node.stream_pack(&span, position).await?;
        node.load_pack(to, None, pack).await?;
    }
    node.alter(to, CopyStep::Finish { header: header.into(), link: None, hold: false }).await.map(drop)
}

/// Brings `copy` to the newest snapshot of `name`, and checks it.
async fn renew(served: &Served, dice: &Dice, name: &str, copied: &Cell<usize>) -> Check {
    let (node, original) = (&served.node, served.node.alter(name, CopyStep::Look).await.map_err(text)?);
    let Some(newest) = original.snapshots.last() else { return Ok(()) };
    let mut copy = node.alter("copy", CopyStep::Look).await.ok();
    if copy.as_ref().is_some_and(|copy| copy.held.is_some()) && dice.percent(40) {
        node.alter("copy", CopyStep::Abort { attempt: None }).await.map_err(text)?;
        copy = node.alter("copy", CopyStep::Look).await.ok();
    }
    let base = copy.as_ref().and_then(|copy| copy.snapshots.last());
    if let Some(base) = base.filter(|_| copy.as_ref().is_some_and(|copy| copy.held.is_none())) {
        ensure!(
            contents(served, "copy").await? == contents(served, &format!("{name}@{}", base.name)).await?,
            "the copy is not {}",
            base.name
        );
    }
    if base.is_none_or(|base| base.stamp != newest.stamp) {
        send(
            node,
            Span { dataset: name.to_owned(), base: base.map(|base| base.stamp), stamp: newest.stamp },
            "copy",
        )
        .await
        .map_err(text)?;
        let [ours, theirs] = [name, "copy"].map(|dataset| format!("{dataset}@{}", newest.name));
        ensure!(contents(served, &ours).await? == contents(served, &theirs).await?, "{theirs} is not {ours}");
        copied.update(|count| count + 1);
    }
    Ok(())
}

async fn round(served: &Served, dice: &Dice, name: &str) -> Check {
    let (node, snapshots) = (&served.node, served.node.volume(name).await.map_err(text)?.snapshots);
    if let Some(old) = dice.pick(&snapshots).filter(|_| dice.percent(25)) {
        node.rollback(name, &old.name, true).await.map_err(text)?;
    }
    change(served, dice, name).await?;
    if dice.percent(30) {
        tokio::time::sleep(Duration::from_secs(40)).await;
    }
    for dataset in [name, "copy"].into_iter().filter(|_| snapshots.len() > 2) {
        let _ = node.delete_snapshot(dataset, &snapshots[dice.below(snapshots.len() - 1)].name).await;
    }
    node.create_snapshot(name, &format!("s{}", dice.throw())).await.map(drop).map_err(text)
}

#[test]
fn a_copy_equals_each_snapshot_through_rollbacks_merges_and_power_cuts() {
    soaks(4, |seed| {
        let (site, dice, copied) = (Site::varied(seed), Dice::new(seed, 1), Cell::new(0));
        let name = if seed % 4 < 2 { "v" } else { "clone" };
        site.serve(async |served| {
            change(served, &dice, "v").await?;
            served.node.create_snapshot("v", "first").await.map_err(text)?;
            served.node.clone_snapshot("v", "first", "clone").await.map(drop).map_err(text)
        })?;
        for turn in 0..6 {
            site.serve(async |served| {
                if turn < 5 {
                    site.machine.crash_after(dice.within(10..=900) as u64);
                }
                for _ in 0..3 {
                    renew(served, &dice, name, &copied).await?;
                    round(served, &dice, name).await?;
                }
                Ok(())
            })?;
        }
        ensure!(copied.get() > 0, "nothing has been copied");
        Ok(())
    });
}

#[test]
fn an_increment_reads_little_of_a_large_index() {
    // Its steps are then as long as a real node's. Each step makes a frame.
    let site = Site { layer_entries: 4096, ..Site::new(0, 1, 1) };
    let checked = site.serve(async |served| {
        let (node, (store, key, _)) = (&served.node, locate(served, "v").await?);
        let row =
            |all: Transaction, number: u16| all.row(key.dataset(), &number.to_be_bytes(), Some("x".into()));
        for block in 0..600 {
            let change = Transaction::default().write(key.plus(2 * block), vec![1; BLOCK].into());
            store.commit(row(change, block as u16), None).await.map_err(text)?;
        }
        node.create_snapshot("v", "one").await.map_err(text)?;
        store.commit(row(Transaction::default().zero(key.plus(600), 1), 300), None).await.map_err(text)?;
        node.create_snapshot("v", "two").await.map_err(text)?;
        tokio::time::sleep(Duration::from_secs(60)).await;
        let stamps = node.alter("v", CopyStep::Look).await.map_err(text)?.snapshots;
        let pages = async || {
            let counters = node.report().await.counters;
            counters.index_cache_hits + counters.index_cache_misses
        };
        let (span, before) = (
            Span { dataset: "v".into(), base: Some(stamps[0].stamp), stamp: stamps[1].stamp },
            pages().await,
        );
        let (pack, end) = node.stream_pack(&span, Position::START).await.map_err(text)?;
        // The two trees have 38 leaves each, and a directory for every four.
        let read = pages().await - before;
        ensure!(
            end == Position::End && pack.len() < 200 && (20..45).contains(&read),
            "it has read {read} pages, for {} bytes",
            pack.len()
        );
        Ok(())
    });
    assert_eq!(checked, Ok(()));
}
