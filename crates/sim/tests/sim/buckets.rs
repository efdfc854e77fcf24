//! Buckets under scripted faults.

use crate::fleet::{Fleet, seconds};
use crate::site::{Check, Site, holds, text};
use futures_util::future::join_all;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use varve_bucket::{
    Bucket, Buckets, Condition, Content, Description, Entry, Fault, Opened, Outcome, Part, Query, Rule,
    Scope, Settings, Stored, UploadId, Versioning,
};
use varve_node::Node;
use varve_sim::{Dice, Violation, clients, ensure};

pub fn why(fault: Fault) -> Violation {
    fault.to_string()
}

pub async fn gateway(node: &Node) -> Buckets {
    Buckets::new(clients(node).await.unwrap().remove(0), Arc::new(node.clone()), 0)
}

pub fn body(token: u32, size: usize) -> Vec<u8> {
    (0..size.div_ceil(4) as u32).flat_map(|at| token.wrapping_add(at).to_le_bytes()).take(size).collect()
}

fn described(token: u32) -> Description {
    Description { etag: token.to_string(), ..Description::default() }
}

async fn content(bucket: &Bucket, upload: Option<(&str, UploadId)>, data: &[u8]) -> Outcome<Content> {
    let mut writer = bucket.writer(upload, data.len() as u64)?;
    for some in data.chunks(7000) {
        writer.write(some).await?;
    }
    writer.finish().await
}

pub async fn put(
    bucket: &Bucket,
    name: &str,
    token: u32,
    size: usize,
    condition: Condition,
) -> Outcome<Stored> {
    bucket.put(name, content(bucket, None, &body(token, size)).await?, described(token), condition).await
}

/// In three parts, of which one is uploaded twice, beside one that is left out.
pub async fn upload(bucket: &Bucket, name: &str, token: u32, size: usize) -> Outcome<Stored> {
    let (id, data) = (bucket.begin_upload(name, Description::default()).await?, body(token, size));
    let (first, last) = (size / 7, size - size / 3);
    for (number, range) in [(5, 0..first), (9, last..size), (7, 0..first), (2, 0..first), (5, first..last)] {
        let mut part = Part::default();
        part.number = number;
        bucket.put_part(content(bucket, Some((name, id)), &data[range]).await?, part).await?;
    }
    let (_, mut parts) = bucket.upload(name, id, 0, 10).await?;
    parts.retain(|part| part.number != 7);
    bucket.complete((name, id), &parts, described(token), Condition::default()).await
}

pub async fn read(opened: &Opened, range: Range<usize>) -> Check<Vec<u8>> {
    let (mut reader, mut data) = (opened.read(range.start as u64..range.end as u64), Vec::new());
    while let Some(payload) = reader.next().await.map_err(why)? {
        data.extend(payload.concat());
    }
    Ok(data)
}

async fn configure(bucket: &Bucket, edit: impl Fn(&mut Settings)) -> Check {
    let edit = |settings: &mut Settings| {
        edit(settings);
        Ok::<_, Fault>(())
    };
    bucket.configure(edit).await.map_err(why)
}

async fn list(bucket: &Bucket, scope: Scope) -> Check<Vec<Entry>> {
    Ok(bucket.list(Query { scope, limit: 10_000, ..Query::default() }).await.map_err(why)?.entries)
}

async fn stored_bytes(node: &Node) -> Check<u64> {
    Ok(node.dataset(None, "bkt").await.map_err(text)?.stored_bytes)
}

fn with_bucket(script: impl AsyncFn(&Site, &Node, &Bucket) -> Check) -> Check {
    let site = Site::new(1, 4, 2);
    site.serve(async |served| {
        served.node.create_bucket("bkt", Some("own"), None).await.map_err(text)?;
        script(&site, &served.node, &gateway(&served.node).await.get("bkt").await.map_err(why)?).await
    })
}

#[test]
fn a_reader_outlasts_an_overwrite_and_the_space_is_freed_after_it() -> Check {
    with_bucket(async |_, node, bucket| {
        put(bucket, "a", 1, 409_600, Condition::default()).await.map_err(why)?;
        let opened = bucket.get("a", None).await.map_err(why)?;
        put(bucket, "a", 2, 4096, Condition::default()).await.map_err(why)?;
        seconds(60).await;
        ensure!(read(&opened, 0..409_600).await? == body(1, 409_600), "the old version has changed");
        drop(opened);
        seconds(10).await;
        ensure!(stored_bytes(node).await? == 4096, "the old version still takes space");
        Ok(())
    })
}

#[test]
fn a_reader_whose_pin_has_lapsed_gets_an_error_and_no_other_bytes() -> Check {
    with_bucket(async |_, _, bucket| {
        put(bucket, "a", 1, 409_600, Condition::default()).await.map_err(why)?;
        let opened = bucket.get("a", None).await.map_err(why)?;
        put(bucket, "a", 2, 409_600, Condition::default()).await.map_err(why)?;
        seconds(400).await;
        ensure!(read(&opened, 0..409_600).await.is_err(), "freed data can be read");
        Ok(())
    })
}

#[test]
fn an_upload_that_is_dropped_or_refused_leaves_nothing() -> Check {
    with_bucket(async |_, node, bucket| {
        drop(content(bucket, None, &body(1, 300_000)).await.map_err(why)?);
        let absent = Condition { if_match: Some("*".into()), ..Condition::default() };
        ensure!(
            put(bucket, "a", 2, 300_000, absent).await.err() == Some(Fault::NoObject),
            "the condition is ignored"
        );
        seconds(10).await;
        ensure!(
            stored_bytes(node).await? == 0 && list(bucket, Scope::Objects).await?.is_empty(),
            "something is left"
        );
        Ok(())
    })
}

#[test]
fn versions_keep_their_order_when_the_clock_goes_back() -> Check {
    with_bucket(async |site, _, bucket| {
        configure(bucket, |settings| settings.set_versioning(Versioning::Enabled)).await?;
        site.machine.skew_wall_clock(3600);
        put(bucket, "a", 1, 10, Condition::default()).await.map_err(why)?;
        site.machine.skew_wall_clock(0);
        let second = put(bucket, "a", 2, 10, Condition::default()).await.map_err(why)?;
        let listed = list(bucket, Scope::Versions { after: None }).await?;
        ensure!(
            matches!(&listed[..], [Entry::Object { object, .. }, _] if object.version() == second.version),
            "{listed:?}"
        );
        ensure!(
            read(&bucket.get("a", None).await.map_err(why)?, 0..10).await? == body(2, 10),
            "the first body is back"
        );
        Ok(())
    })
}

#[test]
fn lifecycle_rules_free_what_is_due_but_no_version_under_a_hold() -> Check {
    with_bucket(async |site, node, bucket| {
        let days = Some(2);
        let rule = Rule {
            enabled: true,
            prefix: "old".into(),
            expire_days: days,
            noncurrent_days: days,
            abort_upload_days: days,
            ..Rule::default()
        };
        configure(bucket, |settings| {
            settings.set_versioning(Versioning::Enabled);
            (settings.object_lock, settings.lifecycle) = (true, vec![rule.clone()]);
        })
        .await?;
        for name in ["kept", "old", "old", "old-held", "old-last"] {
            put(bucket, name, 1, 4096, Condition::default()).await.map_err(why)?;
        }
        let hold = |description: &mut Description| {
            description.legal_hold = Some(true);
            Ok::<_, Fault>(())
        };
        bucket.update(("old-held", None), false, hold).await.map_err(why)?;
        bucket.begin_upload("old", Description::default()).await.map_err(why)?;
        // The owner looks at once when its bucket has been rolled back, and otherwise only after hours.
        for (day, versions, uploads) in [(1, 5, 1), (4, 7, 0), (8, 5, 0), (12, 3, 0)] {
            site.machine.skew_wall_clock(day * 86_400);
            node.create_snapshot("bkt", "s").await.map_err(text)?;
            node.rollback("bkt", "s", false)
                .await
                .and(node.delete_snapshot("bkt", "s").await)
                .map_err(text)?;
            seconds(70).await;
            let bucket = gateway(node).await.get("bkt").await.map_err(why)?;
            let found = (
                list(&bucket, Scope::Versions { after: None }).await?,
                list(&bucket, Scope::Uploads { after: None }).await?,
            );
            ensure!((found.0.len(), found.1.len()) == (versions, uploads), "on day {day}: {found:?}");
        }
        ensure!(stored_bytes(node).await? == 2 * 4096, "expired versions still take space");
        Ok(())
    })
}

#[test]
fn a_full_pool_refuses_puts_takes_deletes_and_recovers() -> Check {
    with_bucket(async |_, _, bucket| {
        let mut count = 0;
        let refusal = loop {
            match put(bucket, &count.to_string(), count, 200_000, Condition::default()).await {
                Ok(_) => count += 1,
                Err(fault) => break fault,
            }
        };
        ensure!(
            matches!(&refusal, Fault::Storage(error) if error.kind == varve_node::ErrorKind::NoSpace),
            "{refusal}"
        );
        for token in 0..count {
            let opened = bucket.get(&token.to_string(), None).await.map_err(why)?;
            ensure!(read(&opened, 0..200_000).await? == body(token, 200_000), "{token} is wrong");
            if token % 2 == 0 {
                bucket.delete(&token.to_string(), None, "", Condition::default()).await.map_err(why)?;
            }
        }
        put(bucket, "again", 1, 200_000, Condition::default()).await.map(drop).map_err(why)
    })
}

/// What became of each put, by its token: the token that it replaced, and whether it was acknowledged.
type Claims = Rc<RefCell<Vec<(String, Option<bool>)>>>;

/// Replaces `k` again and again, each time on condition that nobody else has.
async fn race(node: Node, claims: Claims, stop: Rc<Cell<bool>>) -> Check {
    let buckets = gateway(&node).await;
    while !stop.get() {
        let Ok(bucket) = buckets.get("bkt").await else { return Ok(()) };
        let Ok(old) = bucket.head("k", None).await else { continue };
        let token = claims.borrow().len();
        claims.borrow_mut().push((old.description.etag.clone(), None));
        let condition = Condition { if_match: Some(old.description.etag), ..Condition::default() };
        claims.borrow_mut()[token].1 =
            match put(&bucket, "k", token as u32, size_of_put(token), condition).await {
                Ok(_) => Some(true),
                Err(Fault::Precondition) => Some(false),
                Err(_) => None,
            };
        tokio::time::sleep(std::time::Duration::from_millis(150)).await;
    }
    Ok(())
}

fn size_of_put(token: usize) -> usize {
    if token % 8 == 1 { 70_000 } else { 100 }
}

#[test]
fn racing_puts_through_dying_nodes_take_effect_once_and_whole() {
    holds(|seed| {
        Fleet::run(seed, 3, 3, async |fleet| {
            let (dice, claims, stop) = (
                Dice::new(seed, 78),
                Claims::new(vec![(String::new(), Some(true))].into()),
                Rc::<Cell<bool>>::default(),
            );
            let make = async |node: Node| {
                node.create_bucket("bkt", Some("own"), None).await?;
                let bucket = gateway(&node).await.get("bkt").await.unwrap();
                configure(&bucket, |settings| settings.set_versioning(Versioning::Enabled)).await.unwrap();
                Ok(put(&bucket, "k", 0, size_of_put(0), Condition::default()).await.map(drop).map_err(why))
            };
            fleet.ask(1, make).await??;
            let racer = async |node| {
                while !stop.get() {
                    let (claims, stop) = (claims.clone(), stop.clone());
                    // It ends with its node's process.
                    let _ = fleet.ask(node, async move |node| Ok(race(node, claims, stop).await)).await;
                    seconds(1).await;
                }
            };
            let storm = async {
                for victim in 1..=3 {
                    tokio::time::sleep(dice.millis(500..=1500)).await;
                    fleet.node(victim).crash_after(dice.within(1..=12) as u64, varve_sim::Ending::PowerCut);
                    seconds(dice.one_of(&[2, 9])).await;
                    fleet.node(victim).machine.call_off_crash();
                    fleet.restart(victim).await?;
                    fleet.until_whole().await?;
                }
                stop.set(true);
                Ok::<_, Violation>(())
            };
            tokio::join!(biased; storm, join_all([1, 2, 3].map(racer))).0?;
            seconds(60).await;
            let claims = claims.take();
            fleet.ask(2, async move |node| Ok(check_chain(&node, &claims).await)).await?
        })
    });
}

async fn check_chain(node: &Node, claims: &[(String, Option<bool>)]) -> Check {
    let bucket = gateway(node).await.get("bkt").await.map_err(why)?;
    let (mut chain, mut bytes) = (Vec::<usize>::new(), 0);
    for entry in list(&bucket, Scope::Versions { after: None }).await?.into_iter().rev() {
        let Entry::Object { object, .. } = entry else { continue };
        let token: usize = object.description.etag.parse().unwrap();
        let (size, (replaced, outcome)) = (size_of_put(token), &claims[token]);
        ensure!(
            *replaced == chain.last().map_or(String::new(), usize::to_string),
            "{token} follows {:?}",
            chain.last()
        );
        ensure!(*outcome != Some(false), "{token} was refused, and is there");
        let opened = bucket.get("k", Some(object.version())).await.map_err(why)?;
        ensure!(read(&opened, 0..size).await? == body(token as u32, size), "{token} is not whole");
        bytes += size.next_multiple_of(4096) as u64;
        chain.push(token);
    }
    let lost = (0..claims.len()).find(|token| claims[*token].1 == Some(true) && !chain.contains(token));
    ensure!(lost.is_none() && chain.len() > 10, "{lost:?} is lost from {chain:?}");
    ensure!(stored_bytes(node).await? == bytes, "{} bytes are stored for {bytes}", stored_bytes(node).await?);
    Ok(())
}
