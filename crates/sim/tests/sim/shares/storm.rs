//! Clients of one share on all nodes of a cluster, while nodes die and the share moves.
//!
//! Each client has a tree of its own, which it compares with a model. In a common tree they race.

use super::draw::Draw;
use super::posix::Posix;
use super::route::{Insisting, Roaming};
use super::{Deed, User, check_totals, create_share, walk, why};
use crate::fleet::{Fleet, seconds};
use crate::site::{Check, soaks};
use futures_util::future::{try_join, try_join_all};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{NameRecord, StoreRecord};
use varve_io::sabotage;
use varve_node::{Kind, Node, Progress};
use varve_share::{
    Call, Caller, Edit, Fault, FileId, FileKind, Files, HolderId, Lock, LockMode, Rename, Renewal, SNAPSHOTS,
};
use varve_sim::{Dice, Ending, Noise, ensure};

const CLIENTS: u64 = 3;
const RACED_DIRECTORIES: usize = 5;

/// What the clients have in common.
struct Commons {
    files: Files,
    top: FileId,
    /// Each is named by its inode. The first stays where it is.
    directories: Vec<FileId>,
    /// Its first eight bytes count under a lock. In the same block, each client has eight of its own.
    ledger: FileId,
    began: Instant,
    is_locked: Cell<bool>,
    increments: Cell<u64>,
    closing: Cell<bool>,
}

struct Client<'a> {
    commons: &'a Commons,
    dice: Dice,
    user: User,
    model: RefCell<Posix>,
    /// What it last wrote in its part of the ledger.
    own_count: Cell<u64>,
    has_link: Cell<bool>,
}

impl Commons {
    async fn number_at(&self, offset: u64) -> Check<u64> {
        let data = self.files.read(&Caller::administrator(), self.ledger, offset, 8).await.map_err(why)?;
        Ok(data.bytes.concat().try_into().map_or(0, u64::from_le_bytes))
    }
}

impl Client<'_> {
    async fn put_number(&self, offset: u64, number: u64) -> Check {
        let (Commons { files, ledger, .. }, data) = (self.commons, number.to_le_bytes().to_vec());
        files.write(&self.user.caller(), *ledger, offset, data.into()).await.map(drop).map_err(why)
    }

    async fn renew(&self) -> Check {
        let (Commons { files, top, .. }, holder) = (self.commons, self.user.number);
        let inodes = self.model.borrow().inodes.clone().into_iter();
        let open = inodes.filter(|(_, inode)| !inode.open.is_empty()).map(|(number, _)| number).collect();
        let renewal = Renewal { holder: HolderId(holder), life: 0, lease_seconds: 300, open: Some(open) };
        self.user.call(files, &self.model, *top, Call::Renew(renewal)).await
    }

    async fn move_a_directory(&self) -> Check {
        let (Commons { files, directories, .. }, root) = (self.commons, Caller::administrator());
        let (moved, to) = (self.dice.one_of(&directories[1..]), self.dice.one_of(directories));
        let (from, name) =
            (files.list(&root, moved, 0, 1, false).await.map_err(why)?.parent, moved.inode.to_string());
        match files
            .rename(&self.user.caller(), (from, name.as_bytes()), (to, name.as_bytes()), Rename::Replace)
            .await
        {
            Ok(_) | Err(Fault::NoEntry | Fault::Invalid) => Ok(()),
            Err(fault) => Err(format!("a racing rename gives {fault:?}")),
        }
    }

    async fn count_under_a_lock(&self) -> Check {
        let (commons @ Commons { files, ledger, .. }, user) = (self.commons, &self.user);
        let lock =
            |mode: LockMode| Lock { holder: user.number, mode: mode.into(), last: 7, ..Lock::default() };
        if files.lock(&user.caller(), *ledger, lock(LockMode::Write), true).await.map_err(why)?.is_some() {
            return Ok(());
        }
        ensure!(!commons.is_locked.replace(true), "two clients hold one lock");
        let count = commons.number_at(0).await?;
        ensure!(count == commons.increments.get(), "the count is {count}, not {:?}", commons.increments);
        self.put_number(0, count + 1).await?;
        commons.increments.set(count + 1);
        commons.is_locked.set(false);
        files.lock(&user.caller(), *ledger, lock(LockMode::Unlock), false).await.map(drop).map_err(why)
    }

    async fn count_alone(&self) -> Check {
        let (offset, count) = (8 * self.user.number, self.own_count.get());
        ensure!(self.commons.number_at(offset).await? == count, "a neighbour's write has undone {count}");
        self.own_count.set(count + 1);
        self.put_number(offset, count + 1).await
    }

    async fn toggle_a_link(&self) -> Check {
        let (Commons { files, directories, ledger, .. }, caller) = (self.commons, self.user.caller());
        let (directory, name) =
            (directories[self.user.number as usize % 2], format!("link{}", self.user.number));
        let outcome = match self.has_link.replace(!self.has_link.get()) {
            true => files.remove(&caller, directory, name.as_bytes(), None).await.map(drop),
            false => files.link(&caller, *ledger, directory, name.as_bytes()).await.map(drop),
        };
        outcome.map_err(|fault| format!("{name}: {fault:?}"))
    }

    async fn work(&self) -> Check {
        let (Self { commons, dice, user, model, .. }, mut renewed) = (self, Instant::now());
        self.renew().await?;
        while !commons.closing.get() {
            if renewed.elapsed() > Duration::from_secs(20) {
                renewed = Instant::now();
                self.renew().await?;
            }
            // All clients wake at the same instants, so that their requests meet.
            let since_ms = commons.began.elapsed().as_millis() as u64 % 250;
            sleep(Duration::from_millis(250 - since_ms)).await;
            for _ in 0..3 {
                match dice.below(10) {
                    0..3 => self.move_a_directory().await?,
                    3 => self.count_under_a_lock().await?,
                    4 => self.count_alone().await?,
                    5 => self.toggle_a_link().await?,
                    _ => {
                        let request =
                            Draw { dice, user, model: &model.borrow(), share: commons.top }.request();
                        // It has no key, so one that came late would undo a later open.
                        if !matches!(request.deed, Deed::Call(Call::Close(_))) {
                            request.send(&commons.files, model, false).await?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

async fn inflict(fleet: &Fleet, dice: &Dice) -> Check {
    let store = fleet.state.peek::<NameRecord>("tree").map(|name| name.store.to_string());
    let owner =
        store.and_then(|store| fleet.state.peek::<StoreRecord>(&store)?.holder).map(|holder| holder.node);
    let any = || dice.within(1..=3) as u32;
    let victim = owner.filter(|_| dice.percent(70)).unwrap_or_else(any);
    let (host, lasting) = (fleet.node(victim), dice.millis(dice.one_of(&[200..=2400, 4800..=9000])));
    let command = async {
        let (asked, to, choice) = (any(), any().to_string(), dice.below(6));
        let (pool, name) = (dice.one_of(&["default", "own"]), format!("s{}", dice.throw()));
        let command = async move |node: Node| match choice {
            0 => node.move_to_node(Kind::Share, "tree", &to).await,
            1 | 2 => node.move_to_pool(Kind::Share, "tree", pool, Progress::default()).await,
            3 => node.create_snapshot("tree", &name).await,
            _ => node.dataset(None, "tree").await,
        };
        // The fault may cut it short.
        let _ = fleet.ask(asked, command).await;
    };
    let fault = async {
        sleep(dice.millis(0..=dice.one_of(&[40, 600]))).await;
        match dice.below(8) {
            0..3 => host.crash_after(dice.scaled(12) as u64, dice.one_of(&[Ending::Kill, Ending::PowerCut])),
            3 => (1..=3).for_each(|node| fleet.cut_power(node)),
            4 => host.pause(true),
            5 => fleet.isolate(host.id),
            6 => fleet.cut(victim, victim % 3 + 1),
            _ => fleet.network.set_noise(Noise {
                delayed: 30,
                longest_delay_ms: 3000,
                lost: 10,
                reset: 10,
                duplicated: 10,
                flipped: 5,
            }),
        }
        sleep(lasting).await;
        host.pause(false);
        host.machine.call_off_crash();
        fleet.network.set_noise(Noise::default());
        fleet.network.mend(Duration::from_millis(dice.one_of(&[0, 0, 3000])));
        sleep(Duration::from_millis(1)).await;
        fleet.hosts().iter().for_each(|host| fleet.start(host));
    };
    tokio::join!(biased; command, fault);
    fleet.until_whole().await
}

async fn finale(fleet: &Fleet, commons: &Commons, clients: &[Client<'_>]) -> Check {
    let (Commons { files, top, .. }, root) = (commons, Caller::administrator());
    // What the clients have given up on arrives.
    seconds(30).await;
    for client @ Client { user, model, .. } in clients {
        user.compare(files, model, *top).await?;
        client.count_alone().await?;
        user.call(files, model, *top, Call::Leave(HolderId(user.number))).await?;
    }
    seconds(60).await;
    ensure!(commons.number_at(0).await? == commons.increments.get(), "the count under the lock is wrong");
    let found = walk(files, *top).await?;
    let mut expected: Vec<_> =
        [*top, commons.ledger].iter().chain(&commons.directories).map(|file| file.inode).collect();
    clients.iter().for_each(|client| expected.extend(client.model.borrow().inodes.keys()));
    expected.sort_unstable();
    ensure!(found.keys().eq(&expected), "the walk finds {:?}, not {expected:?}", found.keys());
    let links = 1 + clients.iter().filter(|client| client.has_link.get()).count() as u32;
    ensure!(found[&commons.ledger.inode].links == links, "the ledger has not {links} links");
    check_totals(files, *top, &found).await?;

    let snapshots = files.look_up(&root, *top, SNAPSHOTS).await.map_err(why)?.file.ok_or("no snapshots")?;
    for snapshot in files.list(&root, snapshots.id, 0, 100, false).await.map_err(why)?.entries {
        let past = walk(files, snapshot.id).await?;
        ensure!(
            commons.directories.iter().all(|file| past.contains_key(&file.inode)),
            "a snapshot lacks directories"
        );
        let name = String::from_utf8(snapshot.name).map_err(|cause| cause.to_string())?;
        fleet.ask(1, async move |node| node.delete_snapshot("tree", &name).await).await?;
    }
    for file in found.values().filter(|attr| attr.kind == FileKind::File) {
        let empty = Edit { size_bytes: Some(0), ..Edit::default() };
        files.edit(&clients[0].user.caller(), file.id, empty).await.map_err(why)?;
    }
    fleet.until(1, |report| report.pools.iter().all(|pool| pool.stored_bytes == 0)).await.map(drop)
}

fn storm(seed: u64) -> Check {
    Fleet::with_cores(seed, 3, 1 + seed as usize % 2, 2 + seed as u32 / 2 % 2, async |fleet| {
        if seed % 3 == 2 {
            let change = varve_sim::every_feature(&Dice::new(seed, 90));
            fleet.ask(1, async |node| node.set_tenant(varve_node::DEFAULT_TENANT, change).await).await?;
        }
        fleet.ask(1, async |node| create_share(&node, "tree").await).await?;
        let (dice, founder) = (Dice::new(seed, 81), User::new(0));
        let roaming =
            Roaming { cluster: Rc::clone(fleet), dice: Dice::new(seed, 82), gateways: Rc::default() };
        let files = Files(Rc::new(Insisting::Roaming(roaming)));
        let top = FileId::root(files.share("tree").await.map_err(why)?.id);
        let mut directories = vec![];
        for _ in 0..RACED_DIRECTORIES {
            let (parent, caller) = (directories.last().copied().unwrap_or(top), founder.caller());
            let made = founder.make(&files, parent, "new", FileKind::Directory).await?.id;
            let name = made.inode.to_string();
            files
                .rename(&caller, (parent, b"new"), (parent, name.as_bytes()), Rename::NoReplace)
                .await
                .map_err(why)?;
            directories.push(made);
        }
        let ledger = founder.make(&files, top, "ledger", FileKind::File).await?.id;
        let (is_locked, increments, closing) = Default::default();
        let commons = Commons {
            files,
            top,
            directories,
            ledger,
            began: Instant::now(),
            is_locked,
            increments,
            closing,
        };
        let mut clients = vec![];
        for number in 1..=CLIENTS {
            let (user, dice) = (User::new(number), Dice::new(seed, 90 + number));
            let home = user.make(&commons.files, top, &format!("home{number}"), FileKind::Directory).await?;
            let (model, (own_count, has_link)) = (Posix::new(&home).into(), Default::default());
            clients.push(Client { commons: &commons, dice, user, model, own_count, has_link });
        }
        let storm = async {
            for _ in 0..3 {
                sleep(dice.millis(500..=2500)).await;
                inflict(fleet, &dice).await?;
            }
            seconds(1).await;
            commons.closing.set(true);
            Ok(())
        };
        try_join(try_join_all(clients.iter().map(Client::work)), storm).await?;
        finale(fleet, &commons, &clients).await
    })
}

#[test]
fn clients_of_all_nodes_lose_nothing_and_change_things_once_while_nodes_fail() {
    soaks(6, storm);
}

#[test]
fn without_receipts_a_repeated_change_shows() {
    sabotage::set(Some(sabotage::Fault::ForgetRequests));
    let outcome = storm(0);
    sabotage::set(None);
    assert!(outcome.is_err());
}
