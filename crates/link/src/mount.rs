//! A mount's route to its shares: where each request goes, and what happens when it gets no answer.
//!
//! Invariant: every sending of a change bears the same key, and each but the first says how many
//! changes the share had had before the first. So it takes effect once, or is refused.

use crate::Token;
use crate::frame::MOST_BYTES;
use crate::hints::Hints;
use crate::lines::{Lines, Stuck, Target};
use crate::message::{Ask, Lane, Reply, Told, UNIT_BYTES, decode, encode};
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, SystemTime};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use varve_cluster::NodeId;
use varve_io::{LocalFuture, Result, entropy, error, fail};
use varve_share::{
    Answer, Call, Caller, Changed, Data, Fault, FileId, Files, Once, Outcome, Route, ShareId, ShareInfo,
};

/// How long a request waits for a cluster that cannot serve it.
const PATIENCE: Duration = Duration::from_secs(180);
/// The same for the first, if some node answers at all.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The owner serves up to this much from its own drives.
const SMALL_BYTES: usize = 64 << 10;
/// From this size a node appends a write to a grant.
const LARGE_WRITE_BYTES: usize = 256 << 10;

pub struct Connected {
    pub files: Files,
    pub share: ShareInfo,
    /// The key allows no changes.
    pub read_only: bool,
}

/// Needs a local runtime, on which the connections then run.
pub async fn connect(token: Token) -> Result<Connected> {
    let (name, key) = (token.share.clone(), token.key.clone());
    if token.addresses.is_empty() {
        fail!(Invalid, "the key names no node; make another with `varve share key create`");
    }
    let mount = Mount(Rc::new(Shared {
        lines: Lines::new(token),
        hints: RefCell::default(),
        nodes_sum: Cell::new(None),
        last_key: Cell::new(u128::from(entropy()) << 64),
        is_connected: Cell::new(false),
    }));
    let share = mount.share(&name).await.map_err(|fault| match fault {
        Fault::Storage(error) => error,
        _ => error!(
            Invalid,
            "the key {key} for the share {name} is refused: it is wrong or revoked, or there is no such share; \
             make one with `varve share key create`"
        ),
    })?;
    mount.0.survey(share.id).await;
    mount.0.is_connected.set(true);
    Ok(Connected { read_only: mount.0.lines.read_only.get(), files: Files(Rc::new(mount)), share })
}

struct Mount(Rc<Shared>);

struct Shared {
    lines: Rc<Lines>,
    hints: RefCell<Hints>,
    nodes_sum: Cell<Option<u32>>,
    last_key: Cell<u128>,
    is_connected: Cell<bool>,
}

fn misanswered() -> Fault {
    error!(Damaged, "a node's answer is not understood; run the same release on the mount and the nodes")
        .into()
}

impl Shared {
    /// The first of `nodes` that is well, or else the share's home.
    fn target(&self, lane: Lane, share: Option<ShareId>, nodes: &[NodeId]) -> Option<Target> {
        let home = self.hints.borrow().home(share?);
        let target = |node: NodeId| {
            let core = home.filter(|home| home.node == node).map_or(self.lines.seed, |home| home.core);
            let target = Target { lane, address: self.lines.address_of(node)?, core };
            self.lines.is_well(target).then_some(target)
        };
        nodes.iter().copied().chain(home.map(|home| home.node)).find_map(target)
    }

    /// One try. A change that may have been made already comes with the time of its first sending.
    async fn send(
        &self,
        lane: Lane,
        wanted: Option<Target>,
        ask: &Ask,
        data: &Bytes,
        first_sent: Option<SystemTime>,
    ) -> Outcome<(Told, Bytes)> {
        let body = encode(ask);
        if body.len().max(data.len()) > MOST_BYTES {
            return Err(Fault::TooLarge);
        }
        let line = self.lines.get(lane, wanted).await.map_err(|stuck| match stuck {
            Stuck::Refused => Fault::Refused,
            Stuck::Unreachable(error) if !self.is_connected.get() => error!(NotFound, "{error}").into(),
            Stuck::Unreachable(error) | Stuck::Busy(error) => error.into(),
        })?;
        // By the wall clock, which goes on while this machine sleeps and the share forgets.
        if first_sent.is_some_and(|at| at.elapsed().is_ok_and(|age| age > PATIENCE)) {
            return Err(error!(Conflict, "a change was never answered, and is too old to be repeated").into());
        }
        let lost = || error!(Unavailable, "the connection to a node has been lost; see `varve status`");
        let frame = line.call(&body, data, ask.reply_bytes()).await.ok_or_else(lost)?;
        let Reply { changes, outcome } = decode(&frame.body).ok_or_else(misanswered)?;
        if let (Some(share), 1..) = (ask.shares()[0], changes) {
            self.hints.borrow_mut().note_changes(share, changes);
        }
        outcome.map(|told| (told, frame.data))
    }

    /// Repeats the request until it is answered. `nodes` are those to prefer to the share's home.
    async fn ask(
        self: &Rc<Self>,
        lane: Lane,
        nodes: &[NodeId],
        mut ask: Ask,
        data: Bytes,
    ) -> Outcome<(Told, Bytes)> {
        let (share, began) = (ask.shares()[0], Instant::now());
        let since = share.map(|share| self.hints.borrow().changes(share));
        if let Some(caller) = ask.changer() {
            self.last_key.update(|key| key + 1);
            caller.once.get_or_insert(Once::new(self.last_key.get()));
        }
        let (first_sent, mut tries) = (ask.changer().map(|_| SystemTime::now()), 0usize);
        loop {
            if let Some(share) =
                share.filter(|share| self.hints.borrow_mut().is_survey_due(*share, Instant::now()))
            {
                let shared = self.clone();
                spawn_local(async move { shared.survey(share).await });
            }
            // The node that is best may answer, and yet be the only one that cannot serve.
            let wanted = match tries {
                2.. if tries % 2 == 0 => Some(self.other(lane, tries / 2)),
                _ => self.target(lane, share, nodes),
            };
            let patience = if self.is_connected.get() { PATIENCE } else { FIRST_PATIENCE };
            match self.send(lane, wanted, &ask, &data, first_sent.filter(|_| tries > 0)).await {
                Err(fault) if fault.may_pass() && began.elapsed() < patience => {}
                outcome => return outcome,
            }
            if let Some(once) = ask.changer().and_then(|caller| caller.once.as_mut()) {
                (once.since, once.attempt) = (once.since.or(since), once.attempt.saturating_add(1));
            }
            if tries > 0 {
                sleep((began.elapsed() / 8).clamp(Duration::from_millis(5), LONGEST_PAUSE)).await;
            }
            tries += 1;
        }
    }

    /// One of a few nodes, so that an outage does not make each mount connect to them all.
    fn other(&self, lane: Lane, turn: usize) -> Target {
        let (addresses, core) = (self.lines.addresses(), self.lines.seed);
        Target { lane, address: addresses[(core as usize + turn % 3) % addresses.len()], core }
    }

    /// One try, as for all hints.
    async fn inquire(&self, share: ShareId, ask: Ask) -> Option<Told> {
        let wanted = self.target(Lane::Control, Some(share), &[]);
        self.send(Lane::Control, wanted, &ask, &Bytes::new(), None).await.ok().map(|(told, _)| told)
    }

    async fn survey(&self, share: ShareId) {
        let mut home = None;
        if let Some(Told::Survey(survey)) =
            self.inquire(share, Ask::Survey { share, nodes_sum: self.nodes_sum.get() }).await
        {
            if let Some(nodes) = survey.nodes {
                self.nodes_sum.set(Some(survey.nodes_sum));
                self.lines.learn(nodes);
            }
            home = survey.home;
        }
        self.hints.borrow_mut().end_survey(share, home, Instant::now());
    }

    fn readers(self: &Rc<Self>, file: FileId, offset: u64) -> Vec<NodeId> {
        // Most files end within their first unit.
        if offset >= UNIT_BYTES
            && self.lines.is_cluster()
            && let Some(window) = self.hints.borrow_mut().window_due(file, offset, Instant::now())
        {
            let shared = self.clone();
            spawn_local(async move {
                if let Some(Told::Holders(units)) =
                    shared.inquire(file.share, Ask::Holders { file, window }).await
                {
                    shared.hints.borrow_mut().note_holders(file, window, units);
                }
            });
        }
        self.hints.borrow().readers(file, offset)
    }
}

impl Route for Mount {
    fn share<'a>(&'a self, name: &'a str) -> LocalFuture<'a, Outcome<ShareInfo>> {
        Box::pin(async move {
            match self.0.ask(Lane::Control, &[], Ask::Share(name.into()), Bytes::new()).await? {
                (Told::Share(share), _) => Ok(share),
                _ => Err(misanswered()),
            }
        })
    }

    fn shares(&self) -> LocalFuture<'_, Outcome<Vec<ShareInfo>>> {
        Box::pin(async move {
            match self.0.ask(Lane::Control, &[], Ask::Shares, Bytes::new()).await? {
                (Told::Shares(shares), _) => Ok(shares),
                _ => Err(misanswered()),
            }
        })
    }

    fn call<'a>(&'a self, caller: &'a Caller, file: FileId, call: Call) -> LocalFuture<'a, Outcome<Answer>> {
        Box::pin(async move {
            let lane = if matches!(call, Call::Renew(_)) { Lane::Control } else { Lane::Quick };
            match self
                .0
                .ask(lane, &[], Ask::Call { caller: caller.clone(), file, call }, Bytes::new())
                .await?
            {
                (Told::Answer(answer), _) => Ok(answer),
                _ => Err(misanswered()),
            }
        })
    }

    fn read<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        length: u32,
    ) -> LocalFuture<'a, Outcome<Data>> {
        Box::pin(async move {
            let (lane, nodes) = match length as usize {
                ..=SMALL_BYTES => (Lane::Quick, Vec::new()),
                _ => (Lane::Bulk, self.0.readers(file, offset)),
            };
            let ask = Ask::Read { caller: caller.clone(), file, offset, length };
            match self.0.ask(lane, &nodes, ask, Bytes::new()).await? {
                (Told::Read(file), data) if data.len() <= length as usize => {
                    Ok(Data { file: *file, bytes: [data].into() })
                }
                _ => Err(misanswered()),
            }
        })
    }

    fn write<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        data: Bytes,
    ) -> LocalFuture<'a, Outcome<Changed>> {
        Box::pin(async move {
            let Shared { lines, hints, .. } = &*self.0;
            let (lane, nodes) = match data.len() {
                ..=SMALL_BYTES => (Lane::Quick, Vec::new()),
                LARGE_WRITE_BYTES.. => {
                    (Lane::Bulk, hints.borrow().writers(lines.nodes(), lines.seed, file, offset))
                }
                _ => (Lane::Bulk, Vec::new()),
            };
            match self.0.ask(lane, &nodes, Ask::Write { caller: caller.clone(), file, offset }, data).await? {
                (Told::Written(changed), _) => Ok(*changed),
                _ => Err(misanswered()),
            }
        })
    }
}
