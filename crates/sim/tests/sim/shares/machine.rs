//! Random changes to shares, their snapshots and clones, with moves and power cuts.
//!
//! A step that a crash cuts short is taken again after the restart, with the same key. So the model
//! is never in doubt, and a change that takes effect twice, or in part, shows.

use super::content::BLOCK;
use super::draw::Draw;
use super::posix::Posix;
use super::route::Insisting;
use super::{Deed, Request, User, check_totals, create_share, gateway, walk, why};
use crate::fleet::seconds;
use crate::site::{Check, Served, Site, soaks, text};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use varve_node::{Kind, Node, Progress};

use varve_share::{Call, Caller, Fault, FileId, Files, HolderId, Renewal, SNAPSHOTS};
use varve_sim::{Dice, Machine, ensure};

const HOLDERS: [u64; 3] = [1, 2, 3];
const RENEW_EVERY: Duration = Duration::from_secs(60);

struct Share {
    name: String,
    model: RefCell<Posix>,
    snapshots: RefCell<BTreeMap<String, Posix>>,
    limit_bytes: Cell<Option<u64>>,
}

impl Share {
    fn new(name: &str, model: Posix) -> Rc<Self> {
        let (snapshots, limit_bytes) = Default::default();
        Rc::new(Self { name: name.to_owned(), model: model.into(), snapshots, limit_bytes })
    }
}

#[derive(Clone)]
enum Step {
    Request(Box<Request>),
    Snapshot(String),
    DropSnapshot(String),
    Clone { snapshot: String, name: String },
    RollBack(String),
    Limit(Option<u64>),
}

/// What outlasts the node's process.
struct Script {
    dice: Dice,
    user: User,
    machine: Machine,
    shares: RefCell<Vec<Rc<Share>>>,
    unanswered: RefCell<Option<(Rc<Share>, Step)>>,
    renewed: Cell<Duration>,
}

struct Life<'a> {
    script: &'a Script,
    node: &'a Node,
    files: Files,
}

impl<'a> Life<'a> {
    async fn begin(script: &'a Script, served: &'a Served) -> Check<Self> {
        let shares = gateway(&served.node, script.machine.clone()).await.map_err(text)?;
        let files = Files(Rc::new(Insisting::Local(shares.upgrade().ok_or("no gateway")?)));
        let life = Self { script, node: &served.node, files };
        // A move that was cut short takes its last steps, and open files must outlast the wait.
        seconds(script.dice.one_of(&[3, 3, 25])).await;
        let unanswered = script.unanswered.borrow().clone();
        if let Some((share, step)) = unanswered {
            life.take(&share, step).await.map_err(|wrong| format!("after a restart, {wrong}"))?;
        }
        life.compare().await.map(|()| life)
    }

    fn shares(&self) -> Vec<Rc<Share>> {
        self.script.shares.borrow().clone()
    }

    async fn top(&self, share: &Share) -> Check<FileId> {
        Ok(FileId::root(self.files.share(&share.name).await.map_err(why)?.id))
    }

    async fn find(&self, directory: FileId, name: &[u8]) -> Check<FileId> {
        let found = self.files.look_up(&Caller::administrator(), directory, name).await.map_err(why)?;
        Ok(found.file.ok_or_else(|| format!("{directory:?} has no {}", name.escape_ascii()))?.id)
    }

    /// A directory as a snapshot has it.
    async fn past(&self, directory: FileId, snapshot: &str) -> Check<FileId> {
        self.find(self.find(directory, SNAPSHOTS).await?, snapshot.as_bytes()).await
    }

    async fn compare(&self) -> Check {
        let (files, user) = (&self.files, &self.script.user);
        for share in self.shares() {
            let (top, snapshots) = (self.top(&share).await?, share.snapshots.borrow().clone());
            user.compare(files, &share.model, top).await?;
            let listed = files.list(&user.caller(), self.find(top, SNAPSHOTS).await?, 0, 100, false).await;
            let mut names: Vec<_> =
                listed.map_err(why)?.entries.into_iter().map(|entry| entry.name).collect();
            names.sort();
            ensure!(names.iter().eq(snapshots.keys().map(String::as_bytes)), "the snapshots are {names:?}");
            for (name, model) in snapshots {
                let present = share.model.borrow().inodes.clone();
                // After a rollback, a later snapshot may have another file under the same number.
                let lasting = model.inodes.iter().filter(|(at, old)| {
                    old.is_directory() && present.get(at).is_some_and(|now| now.born == old.born)
                });
                let number = *self.script.dice.pick(lasting).ok_or("the top is gone")?.0;
                let past = self.past(top.with_inode(number), &name).await?;
                ensure!(past.inode == number, "{past:?} is shown for {number}");
                let refusal =
                    files.set_xattr(&user.caller(), past, b"user.a", Some(vec![]), Default::default()).await;
                ensure!(refusal == Err(Fault::ReadOnly), "a change to a snapshot gives {refusal:?}");
                user.compare(files, &model.into(), past).await?;
            }
        }
        Ok(())
    }

    async fn renew(&self) -> Check {
        let (files, user, began) = (&self.files, &self.script.user, self.script.machine.now());
        for share in self.shares() {
            let top = self.top(&share).await?;
            for holder in HOLDERS {
                let life = share.model.borrow().holders.get(&holder).copied().unwrap_or(0);
                let mut renewal = Renewal { holder: HolderId(holder), life, lease_seconds: 300, open: None };
                user.call(files, &share.model, top, Call::Renew(renewal.clone())).await?;
                if files.renew(&user.caller(), top.share, renewal.clone()).await.map_err(why)?.wants_open {
                    let inodes = share.model.borrow().inodes.clone().into_iter();
                    renewal.open = Some(
                        inodes.filter(|(_, inode)| inode.open.contains(&holder)).map(|(at, _)| at).collect(),
                    );
                    user.call(files, &share.model, top, Call::Renew(renewal)).await?;
                }
            }
        }
        self.script.renewed.set(began);
        Ok(())
    }

    async fn send(&self, share: &Share, request: &Request) -> Check {
        let (Some(limit_bytes), root) = (share.limit_bytes.get(), Caller::administrator()) else {
            return request.send(&self.files, &share.model, false).await;
        };
        let most_bytes = match request.deed {
            Deed::Write { length, .. } => u64::from(length) + 2 * BLOCK,
            Deed::Call(Call::Copy { length, .. }) => length + 2 * BLOCK,
            _ => 0,
        };
        let top = FileId::root(request.file.share);
        let before = self.files.space(&root, top).await.map_err(why)?.used_bytes;
        request.send(&self.files, &share.model, most_bytes > 0 && before + most_bytes > limit_bytes).await?;
        // The model has it now, so it must not be repeated.
        self.script.unanswered.take();
        let after = self.files.space(&root, top).await.map_err(why)?;
        ensure!(
            after.used_bytes + after.free_bytes <= limit_bytes.max(before),
            "{:?} takes {before} bytes to {after:?}, with a limit of {limit_bytes}",
            request.deed
        );
        Ok(())
    }

    /// It may have taken effect already.
    async fn take(&self, share: &Rc<Share>, step: Step) -> Check {
        let (node, name) = (self.node, &share.name);
        self.script.unanswered.replace(Some((share.clone(), step.clone())));
        let has = async |snapshot: &str| {
            let info = node.dataset(None, name).await.map_err(text)?;
            Check::Ok(info.snapshots.iter().any(|known| known.name == snapshot))
        };
        match step {
            Step::Request(request) => self.send(share, &request).await?,
            Step::Snapshot(snapshot) => {
                if !has(&snapshot).await? {
                    node.create_snapshot(name, &snapshot).await.map_err(text)?;
                }
                share.snapshots.borrow_mut().insert(snapshot, share.model.borrow().frozen());
            }
            Step::DropSnapshot(snapshot) => {
                if has(&snapshot).await? {
                    let past = self.past(self.top(share).await?, &snapshot).await?;
                    node.delete_snapshot(name, &snapshot).await.map_err(text)?;
                    self.is_stale(past).await?;
                }
                share.snapshots.borrow_mut().remove(&snapshot);
            }
            Step::Clone { snapshot, name: clone } => {
                if node.dataset(None, &clone).await.is_err() {
                    node.clone_snapshot(name, &snapshot, &clone).await.map_err(text)?;
                }
                self.script
                    .shares
                    .borrow_mut()
                    .push(Share::new(&clone, share.snapshots.borrow()[&snapshot].clone()));
            }
            Step::RollBack(snapshot) => {
                let old = self.top(share).await?;
                node.rollback(name, &snapshot, true).await.map_err(text)?;
                self.is_stale(old).await?;
                share.model.replace(share.snapshots.borrow()[&snapshot].clone());
            }
            Step::Limit(limit_bytes) => {
                node.set_share_limit(name, limit_bytes).await.map_err(text)?;
                share.limit_bytes.set(limit_bytes);
            }
        }
        self.script.unanswered.take();
        Ok(())
    }

    async fn is_stale(&self, file: FileId) -> Check {
        let found = self.files.stat(&Caller::administrator(), file).await;
        ensure!(found == Err(Fault::Stale), "{file:?} should be stale, and is {found:?}");
        Ok(())
    }

    async fn request(&self, share: &Rc<Share>) -> Check {
        let (Script { dice, user, .. }, top) = (self.script, self.top(share).await?);
        let snapshot = dice
            .pick(share.snapshots.borrow().iter().filter(|_| dice.percent(3)))
            .map(|(name, model)| (name.clone(), model.clone()));
        let origin = match &snapshot {
            Some((name, model)) => Some((self.past(top, name).await?, model)),
            None => None,
        };
        let request = {
            let draw = Draw { dice, user, model: &share.model.borrow(), share: top };
            origin.and_then(|origin| draw.copy(origin)).unwrap_or_else(|| draw.request())
        };
        self.take(share, Step::Request(request.into())).await
    }

    async fn step(&self) -> Check {
        let (Script { dice, user, machine, renewed, .. }, shares) = (self.script, self.shares());
        if machine.now() - renewed.get() > RENEW_EVERY || dice.percent(2) {
            self.renew().await?;
        }
        let (share, fresh) = (dice.one_of(&shares), format!("new{}", dice.throw()));
        let snapshot = dice.pick(share.snapshots.borrow().keys().cloned());
        let (top, holder) = (self.top(&share).await?, HolderId(dice.one_of(&HOLDERS)));
        let on_top = |call| Step::Request(user.request(top, Deed::Call(call)).into());
        let step = match (dice.below(400), snapshot) {
            (0..6, _) if share.snapshots.borrow().len() < 2 => Step::Snapshot(fresh),
            (6, Some(snapshot)) if shares.len() < 3 => Step::Clone { snapshot, name: fresh },
            (7, Some(snapshot)) => Step::RollBack(snapshot),
            (8..11, Some(snapshot)) => Step::DropSnapshot(snapshot),
            (11..14, _) => {
                Step::Limit(Some(dice.within(256..=400) as u64 * BLOCK).filter(|_| dice.percent(60)))
            }
            (14, _) => on_top(Call::Leave(holder)),
            (15, _) => {
                on_top(Call::Renew(Renewal { holder, life: dice.throw(), lease_seconds: 300, open: None }))
            }
            (16..20, _) => {
                seconds(dice.one_of(&[3, 3, 35])).await;
                return Ok(());
            }
            (20..22, _) => {
                let pool = dice.one_of(&["default", "own"]);
                let moving = self.node.move_to_pool(Kind::Share, &share.name, pool, Progress::default());
                let working = async {
                    for _ in 0..40 {
                        self.request(&share).await?;
                    }
                    Ok(())
                };
                let (moved, worked) = tokio::join!(biased; moving, working);
                return moved.map_err(text).and(worked);
            }
            _ => return self.request(&share).await,
        };
        self.take(&share, step).await
    }

    /// Checks the totals, and then that all space comes back.
    async fn finale(&self) -> Check {
        let (files, user, node) = (&self.files, &self.script.user, self.node);
        self.renew().await?;
        for share in self.shares() {
            for holder in HOLDERS {
                user.call(files, &share.model, self.top(&share).await?, Call::Leave(HolderId(holder)))
                    .await?;
            }
        }
        seconds(60).await;
        for share in self.shares() {
            let (top, freed) = (self.top(&share).await?, share.model.borrow().freed.clone());
            let found = walk(files, top).await?;
            ensure!(found.keys().eq(share.model.borrow().inodes.keys()), "the walk finds {:?}", found.keys());
            check_totals(files, top, &found).await?;
            for number in freed {
                self.is_stale(top.with_inode(number)).await?;
            }
        }
        let (first, top) = (&self.shares()[0], self.top(&self.shares()[0]).await?);
        for clone in &self.shares()[1..] {
            node.delete_share(&clone.name, true, true).await.map_err(text)?;
        }
        for snapshot in first.snapshots.take().keys() {
            node.delete_snapshot(&first.name, snapshot).await.map_err(text)?;
        }
        while first.model.borrow().inodes.len() > 1 {
            let inodes = first.model.borrow().inodes.clone();
            let mut entries =
                inodes.iter().flat_map(|(at, inode)| inode.entries.iter().map(move |entry| (at, entry)));
            let (at, (name, _)) =
                entries.find(|(_, (_, at))| inodes[at].entries.is_empty()).ok_or("no leaf")?;
            user.call(
                files,
                &first.model,
                top.with_inode(*at),
                Call::Remove { name: name.clone(), directory: None },
            )
            .await?;
        }
        seconds(60).await;
        check_totals(files, top, &walk(files, top).await?).await?;
        let left_bytes: u64 = node.report().await.pools.iter().map(|pool| pool.stored_bytes).sum();
        ensure!(left_bytes == 0, "an empty share holds {left_bytes} bytes");
        Ok(())
    }
}

#[test]
fn shares_agree_with_a_model_through_power_cuts_and_leak_nothing() {
    soaks(6, |seed| {
        let site = Site::varied(seed);
        let (shares, unanswered, renewed) = Default::default();
        let (dice, user, machine) = (Dice::new(seed, 80), User::new(1), site.machine.clone());
        let script = Script { dice, user, machine, shares, unanswered, renewed };
        site.serve(async |served| {
            create_share(&served.node, "first").await.map_err(text)?;
            let life = Life::begin(&script, served).await?;
            let top = FileId::root(life.files.share("first").await.map_err(why)?.id);
            let top = life.files.stat(&Caller::administrator(), top).await.map_err(why)?;
            script.shares.borrow_mut().push(Share::new("first", Posix::new(&top)));
            life.renew().await
        })?;
        for _ in 0..8 {
            site.serve(async |served| {
                let life = Life::begin(&script, served).await?;
                site.machine.crash_after(script.dice.within(10..=1000) as u64);
                for _ in 0..250 {
                    life.step().await?;
                }
                if script.dice.percent(50) {
                    served.node.stop().await;
                }
                Ok(())
            })?;
        }
        site.serve(async |served| Life::begin(&script, served).await?.finale().await)
    });
}
