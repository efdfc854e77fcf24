//! Random changes to buckets, their snapshots and clones, with moves and power cuts, against a model.

use crate::buckets::{body, gateway, put, read, upload, why};
use crate::site::{Check, Site, holds, text};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;
use varve_bucket::{Bucket, Buckets, Condition, Entry, Fault, Query, Scope, Versioning};
use varve_node::{Kind, Node};
use varve_sim::{Dice, ensure};

/// Whether it is the null version, and its token and size unless it is a marker.
type Version = (bool, Option<(u32, usize)>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Model {
    versioning: i32,
    /// The newest first.
    names: BTreeMap<String, Vec<Version>>,
}

/// By `BUCKET` and `BUCKET@SNAPSHOT`.
type World = BTreeMap<String, Model>;

impl Model {
    fn push(&mut self, name: &str, data: Option<(u32, usize)>) {
        let (versions, is_null) =
            (self.names.entry(name.to_owned()).or_default(), self.versioning != Versioning::Enabled as i32);
        versions.retain(|version| !(is_null && version.0));
        if data.is_some() || self.versioning != Versioning::Off as i32 {
            versions.insert(0, (is_null, data));
        }
        self.names.retain(|_, versions| !versions.is_empty());
    }

    fn current(&self) -> impl Iterator<Item = (&String, usize)> {
        self.names.iter().filter_map(|(name, versions)| Some((name, versions[0].1?.1)))
    }

    fn listing(&self, query: &Query) -> Vec<String> {
        let shown = |name: &String| {
            let rest = name.strip_prefix(&query.prefix)?;
            let end = rest.find(&query.delimiter).filter(|_| !query.delimiter.is_empty());
            Some(
                name[..end.map_or(name.len(), |at| query.prefix.len() + at + query.delimiter.len())]
                    .to_owned(),
            )
        };
        let mut listing: Vec<_> =
            self.current().filter_map(|(name, _)| shown(name)).filter(|name| *name > query.after).collect();
        listing.dedup();
        listing
    }
}

fn some_name(dice: &Dice) -> String {
    (0..dice.within(1..=3)).map(|_| dice.one_of(&["a", "b", "/", "é", "\u{1}"])).collect()
}

async fn versions(bucket: &Bucket, prefix: &str) -> Check<Vec<(String, varve_bucket::Object)>> {
    let (mut all, mut query) =
        (Vec::new(), Query { prefix: prefix.to_owned(), limit: 7, ..Query::default() });
    query.scope = Scope::Versions { after: None };
    loop {
        let page = bucket.list(query.clone()).await.map_err(why)?;
        for entry in page.entries {
            let Entry::Object { name, object, is_latest } = entry else {
                return Err("a prefix without a delimiter".into());
            };
            ensure!(is_latest == (query.after != name), "{name:?} is wrong about being the latest");
            (query.after, query.scope) = (name.clone(), Scope::Versions { after: Some(object.version()) });
            all.push((name, *object));
        }
        if !page.is_truncated {
            return Ok(all);
        }
    }
}

/// Reads everything, and checks the data and the counts.
async fn observe(node: &Node, buckets: &Buckets) -> Check<World> {
    let mut world = World::new();
    for dataset in node.datasets(Some(Kind::Bucket), None).await.map_err(text)? {
        let snapshots =
            dataset.snapshots.iter().map(|snapshot| format!("{}@{}", dataset.name, snapshot.name));
        for shown in snapshots.chain([dataset.name.clone()]) {
            let (bucket, mut model) = (buckets.get(&shown).await.map_err(why)?, Model::default());
            model.versioning = if shown.contains('@') { 0 } else { bucket.settings().versioning };
            for (name, object) in versions(&bucket, "").await? {
                let data =
                    object.description.etag.parse().ok().map(|token| (token, object.size_bytes as usize));
                ensure!(data.is_none() == object.is_marker, "{shown} has a {name:?} that nobody put");
                if let Some((token, size)) = data {
                    let opened = bucket.get(&name, Some(object.version())).await.map_err(why)?;
                    let range = size / 3..size - size / 5;
                    ensure!(
                        read(&opened, range.clone()).await? == body(token, size)[range],
                        "{name:?} in {shown} is wrong"
                    );
                }
                model
                    .names
                    .entry(name)
                    .or_default()
                    .push((object.version() == varve_bucket::VersionId::Null, data));
            }
            let usage = model.current().fold((0, 0), |sum, (_, size)| (sum.0 + 1, sum.1 + size as u64));
            ensure!(bucket.usage() == usage, "{shown} counts {:?}, not {usage:?}", bucket.usage());
            world.insert(shown, model);
        }
    }
    Ok(world)
}

struct Script {
    dice: Dice,
    /// Before and after the change that is under way.
    worlds: RefCell<[World; 2]>,
}

impl Script {
    fn intend(&self, change: impl FnOnce(&mut World)) {
        change(&mut self.worlds.borrow_mut()[1]);
    }

    async fn change_objects(&self, bucket: &Bucket, model: &Model) -> Check {
        let (dice, name) = (&self.dice, some_name(&self.dice));
        let edit =
            |change: &dyn Fn(&mut Model)| self.intend(|world| change(world.get_mut(bucket.name()).unwrap()));
        let (token, most_bytes) = (dice.throw() as u32, if dice.percent(4) { 90_000 } else { 5000 });
        let size = dice.below(most_bytes);
        match dice.below(20) {
            0..=8 => {
                edit(&|model| model.push(&name, Some((token, size))));
                put(bucket, &name, token, size, Condition::default()).await.map_err(why)?;
            }
            9 => {
                edit(&|model| model.push(&name, Some((token, 4 * size))));
                upload(bucket, &name, token, 4 * size).await.map_err(why)?;
            }
            10..=12 => {
                edit(&|model| model.push(&name, None));
                bucket.delete(&name, None, "", Condition::default()).await.map_err(why)?;
            }
            13..=16 if model.names.contains_key(&name) => {
                let at = dice.below(model.names[&name].len());
                let version = versions(bucket, &name).await?[at].1.version();
                edit(&|model| {
                    model.names.get_mut(&name).unwrap().remove(at);
                    model.names.retain(|_, versions| !versions.is_empty());
                });
                bucket.delete(&name, Some(version), "", Condition::default()).await.map_err(why)?;
            }
            _ => {
                let [prefix, delimiter, after] =
                    [0; 3].map(|_| dice.one_of(&["", "", "a", "/", "b/", "a/é"]).to_owned());
                let query = Query { prefix, delimiter, after, limit: dice.below(12), ..Query::default() };
                let (page, expected) =
                    (bucket.list(query.clone()).await.map_err(why)?, model.listing(&query));
                let found: Vec<_> = page.entries.iter().map(Entry::name).collect();
                ensure!(
                    found == expected[..expected.len().min(query.limit)],
                    "{query:?} gives {found:?} of {expected:?}"
                );
                ensure!(
                    page.is_truncated == (expected.len() > query.limit),
                    "{query:?} is wrong about its end"
                );
            }
        }
        Ok(())
    }

    async fn step(&self, node: &Node, buckets: &Buckets) -> Check {
        let (dice, world) = (&self.dice, self.worlds.borrow()[0].clone());
        let name = dice.pick(world.keys().filter(|name| !name.contains('@'))).unwrap();
        let (bucket, model) = (buckets.get(name).await.map_err(why)?, &world[name]);
        let snapshot = dice.pick(world.keys().filter_map(|shown| shown.strip_prefix(&format!("{name}@"))));
        let (frozen, fresh) =
            (format!("{name}@{}", snapshot.unwrap_or_default()), format!("new{}", dice.throw()));
        let set = |name: &str, names: &Model, versioning| {
            self.intend(|world| {
                drop(world.insert(name.to_owned(), Model { versioning, names: names.names.clone() }))
            })
        };
        let done = match (dice.below(100), snapshot) {
            (0 | 1, _) if world.len() < 6 => {
                set(&format!("{name}@{fresh}"), model, 0);
                node.create_snapshot(name, &fresh).await
            }
            (2, Some(snapshot)) if world.len() < 6 => {
                set(&fresh, &world[&frozen], model.versioning);
                node.clone_snapshot(name, snapshot, &fresh).await
            }
            (3, Some(snapshot)) => {
                set(name, &world[&frozen], model.versioning);
                node.rollback(name, snapshot, false).await
            }
            (4, Some(snapshot)) => {
                self.intend(|world| drop(world.remove(&frozen)));
                node.delete_snapshot(name, snapshot).await
            }
            (5, _) => {
                let versioning = dice.one_of(&[Versioning::Enabled, Versioning::Suspended]);
                set(name, model, versioning as i32);
                let edit = |settings: &mut varve_bucket::Settings| {
                    settings.set_versioning(versioning);
                    Ok::<_, Fault>(())
                };
                return bucket.configure(edit).await.map_err(why);
            }
            (6, _) => {
                node.move_to_pool(Kind::Bucket, name, dice.one_of(&["default", "own"]), Default::default())
                    .await
            }
            _ => return self.change_objects(&bucket, model).await,
        };
        done.map(drop).map_err(text)
    }

    async fn settle(&self, node: &Node, buckets: &Buckets) -> Check {
        // A move that was cut short takes its last steps first.
        tokio::time::sleep(Duration::from_secs(3)).await;
        let found = observe(node, buckets).await?;
        ensure!(self.worlds.borrow().contains(&found), "found {found:?}, not {:?}", self.worlds.borrow());
        self.worlds.replace([found.clone(), found]);
        Ok(())
    }
}

#[test]
fn buckets_agree_with_a_model_through_power_cuts_and_leak_nothing() {
    holds(|seed| {
        let (site, world) = (Site::varied(seed), World::from([("first".to_owned(), Model::default())]));
        let script = Script { dice: Dice::new(seed, 77), worlds: [world.clone(), world].into() };
        site.serve(async |served| {
            served.node.create_bucket("first", Some("own"), None).await.map(drop).map_err(text)
        })?;
        for _ in 0..6 {
            site.serve(async |served| {
                let buckets = gateway(&served.node).await;
                script.settle(&served.node, &buckets).await?;
                site.machine.crash_after(script.dice.within(20..=900) as u64);
                for _ in 0..150 {
                    script.step(&served.node, &buckets).await?;
                    let [before, after] = &mut *script.worlds.borrow_mut();
                    before.clone_from(after);
                }
                Ok(())
            })?;
        }
        site.serve(async |served| {
            let (node, buckets) = (&served.node, gateway(&served.node).await);
            script.settle(node, &buckets).await?;
            for dataset in node.datasets(Some(Kind::Bucket), None).await.map_err(text)? {
                match dataset.name.as_str() {
                    "first" => {
                        for snapshot in &dataset.snapshots {
                            node.delete_snapshot("first", &snapshot.name).await.map_err(text)?;
                        }
                    }
                    clone => node.delete_bucket(clone, true, true).await.map_err(text)?,
                }
            }
            let bucket = buckets.get("first").await.map_err(why)?;
            for (name, object) in versions(&bucket, "").await? {
                bucket.delete(&name, Some(object.version()), "", Condition::default()).await.map_err(why)?;
            }
            let uploads = Query { scope: Scope::Uploads { after: None }, limit: 100, ..Query::default() };
            for entry in bucket.list(uploads).await.map_err(why)?.entries {
                if let Entry::Object { name, object, .. } = entry {
                    bucket.abort(&name, object.upload()).await.map_err(why)?;
                }
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
            let left_bytes = node.dataset(None, "first").await.map_err(text)?.stored_bytes;
            ensure!(left_bytes == 0, "an empty bucket holds {left_bytes} bytes");
            bucket.remove().await.map_err(why)
        })
    });
}
