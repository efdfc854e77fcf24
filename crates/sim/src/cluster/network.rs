//! The network between the nodes: who can reach whom, and what becomes of each write.
//!
//! Invariant: a pipe delivers its chunks in order. With no [`Noise`] and no cut, it delivers each of
//! them once, unchanged, within a few milliseconds.

use super::Scribe;
use super::stream::{Chunk, End, Pipe, Shared};
use crate::{Dice, Ending, lock};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::NodeId;
use varve_io::LocalFuture;
use varve_rpc::{Accept, Stream};

/// How soon a connection is tried again when nothing answers.
const RETRANSMIT: Duration = Duration::from_secs(1);

/// The chances in a thousand of what befalls a write, or a call to the cluster state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Noise {
    pub delayed: usize,
    pub longest_delay_ms: usize,
    pub lost: usize,
    pub reset: usize,
    pub duplicated: usize,
    pub flipped: usize,
}

#[derive(Default)]
struct Port {
    address: String,
    accept: Option<Accept>,
    /// Counts its processes, so that one which has ended can do nothing more.
    life: u64,
    unpowered: bool,
}

pub(super) struct Fabric {
    dice: Dice,
    scribe: Scribe,
    latency_ms: usize,
    noise: Noise,
    ports: BTreeMap<NodeId, Port>,
    /// From one node to another.
    cuts: BTreeSet<(NodeId, NodeId)>,
    pipes: Vec<Shared>,
    /// When the last chunk that was held up arrives.
    clear_at: Instant,
    /// When each process last sent a chunk, or had one read.
    heard: BTreeMap<(NodeId, u64), Instant>,
}

impl Fabric {
    fn strikes(&self, per_mille: usize, path: &'static str) -> bool {
        let strikes = per_mille > 0 && self.dice.below(1000) < per_mille;
        if strikes {
            self.scribe.count(path);
        }
        strikes
    }

    fn latency(&self) -> Duration {
        self.dice.millis(0..=self.latency_ms)
    }

    fn lives(&self, (node, life): (NodeId, u64)) -> bool {
        self.ports[&node].life == life
    }

    pub(super) fn hear(&mut self, sender: (NodeId, u64)) {
        self.heard.insert(sender, Instant::now());
    }

    fn carry(&mut self, pipe: &mut Pipe, chunk: Chunk) {
        let mut due = Instant::now() + self.latency();
        if self.strikes(self.noise.delayed, "network: writes delayed") {
            due += Duration::from_millis(self.dice.scaled(self.noise.longest_delay_ms) as u64);
            self.clear_at = self.clear_at.max(due);
        }
        pipe.push(chunk, (!self.cuts.contains(&(pipe.from.0, pipe.to.0))).then_some(due));
    }

    /// One write into `pipe`. Its answers come by `back`.
    pub(super) fn send(&mut self, pipe: &mut Pipe, back: &mut Pipe, mut bytes: Vec<u8>) {
        let (noise, reaches) = (self.noise, !self.cuts.contains(&(pipe.from.0, pipe.to.0)));
        if !self.lives(pipe.from) {
            return;
        }
        self.scribe.sent(pipe.from.0, pipe.to.0, bytes.len());
        if pipe.abandoned {
            if reaches && !self.ports[&pipe.to.0].unpowered {
                self.carry(back, Chunk::Reset);
            }
            return;
        }
        if reaches {
            self.hear(pipe.from);
        }
        if self.strikes(noise.lost, "network: writes lost") {
            return;
        }
        if self.strikes(noise.reset, "network: resets") {
            self.carry(pipe, Chunk::Reset);
            return self.carry(back, Chunk::Reset);
        }
        if self.strikes(noise.flipped, "network: bits flipped") {
            // Headers are a small target, and lie at the start.
            let at = self.dice.below(if self.dice.percent(40) { bytes.len().min(32) } else { bytes.len() });
            bytes[at] ^= 1 << self.dice.below(8);
        }
        if self.strikes(noise.duplicated, "network: writes duplicated") {
            self.carry(pipe, Chunk::Data(bytes.clone().into()));
        }
        self.carry(pipe, Chunk::Data(bytes.into()));
    }

    /// The kernel does this for a process that was killed, but not without power.
    pub(super) fn close(&mut self, pipe: &mut Pipe) {
        if !pipe.abandoned && !self.ports[&pipe.from.0].unpowered {
            self.carry(pipe, Chunk::Close);
        }
    }
}

#[derive(Clone)]
pub struct Network(pub(super) Arc<Mutex<Fabric>>);

impl Network {
    pub(super) fn new(dice: Dice, scribe: Scribe) -> Self {
        Self(Arc::new(Mutex::new(Fabric {
            latency_ms: dice.one_of(&[0, 1, 1, 3]),
            dice,
            scribe,
            noise: Noise::default(),
            ports: BTreeMap::new(),
            cuts: BTreeSet::new(),
            pipes: Vec::new(),
            clear_at: Instant::now(),
            heard: BTreeMap::new(),
        })))
    }

    /// What a new process of the node sees of the network.
    pub(super) fn plug(&self, node: NodeId, address: &str) -> Interface {
        let fabric = &mut *lock(&self.0);
        let port = fabric.ports.entry(node).or_default();
        (port.address, port.unpowered) = (address.to_owned(), false);
        Interface { network: self.clone(), process: (node, port.life) }
    }

    pub(super) fn unplug(&self, node: NodeId, ending: Ending) {
        let mut fabric = lock(&self.0);
        let port = fabric.ports.entry(node).or_default();
        (port.life, port.unpowered) = (port.life + 1, ending == Ending::PowerCut);
        let accept = port.accept.take();
        // It may own streams, which take the lock as they close.
        drop(fabric);
        drop(accept);
    }

    pub(super) fn process(&self, node: NodeId) -> (NodeId, u64) {
        (node, lock(&self.0).ports[&node].life)
    }

    /// For how long no other node has had a byte from this process.
    pub(super) fn silence(&self, process: (NodeId, u64)) -> Duration {
        lock(&self.0).heard.get(&process).map_or(Duration::ZERO, Instant::elapsed)
    }

    pub fn set_noise(&self, noise: Noise) {
        lock(&self.0).noise = noise;
    }

    /// What is written one way from now on is held up.
    pub fn cut(&self, from: NodeId, to: NodeId) {
        lock(&self.0).cuts.insert((from, to));
    }

    /// Ends a cut. Each pipe that it held up flows again within `lag`, as TCP's retries do.
    pub fn join(&self, from: NodeId, to: NodeId, lag: Duration) {
        let fabric = &mut *lock(&self.0);
        fabric.cuts.remove(&(from, to));
        for pipe in &fabric.pipes {
            let mut pipe = lock(pipe);
            if (pipe.from.0, pipe.to.0) == (from, to) && pipe.is_held() {
                let due = Instant::now() + fabric.dice.millis(0..=lag.as_millis() as usize);
                fabric.clear_at = fabric.clear_at.max(due);
                fabric.scribe.count(match fabric.lives(pipe.from) {
                    true => "network: pipes held up",
                    false => "network: pipes that outlived their sender",
                });
                pipe.release(due);
            }
        }
    }

    /// Ends all cuts and noise.
    pub fn mend(&self, lag: Duration) {
        self.set_noise(Noise::default());
        let cuts = lock(&self.0).cuts.clone();
        cuts.into_iter().for_each(|(from, to)| self.join(from, to, lag));
    }

    /// When all that has been held up will have arrived.
    pub fn clear_at(&self) -> Instant {
        lock(&self.0).clear_at
    }
}

#[derive(Clone)]
pub(super) struct Interface {
    network: Network,
    process: (NodeId, u64),
}

impl Interface {
    /// `None` if nothing answers.
    fn dial(&self, node: NodeId, address: &str) -> Option<io::Result<(Accept, End, End)>> {
        let (fabric, this) = (&mut *lock(&self.network.0), self.process.0);
        let port = fabric.ports.get(&node).filter(|port| port.address == address && !port.unpowered)?;
        if fabric.cuts.contains(&(this, node)) || fabric.cuts.contains(&(node, this)) {
            return None;
        }
        let Some(accept) = port.accept.clone() else {
            fabric.scribe.count("network: connections refused");
            return Some(Err(ErrorKind::ConnectionRefused.into()));
        };
        let other = (node, port.life);
        let (out, back) = (Pipe::shared(self.process, other), Pipe::shared(other, self.process));
        fabric.pipes.retain(|pipe| !lock(pipe).abandoned);
        fabric.pipes.extend([out.clone(), back.clone()]);
        fabric.scribe.count("network: connections");
        let end = |sends, receives| End::new(self.network.clone(), sends, receives);
        Some(Ok((accept, end(out.clone(), back.clone()), end(back, out))))
    }
}

impl varve_rpc::Network for Interface {
    fn connect(&self, node: NodeId, address: &str, core: u32) -> LocalFuture<'static, io::Result<Stream>> {
        let (this, address) = (self.clone(), address.to_owned());
        Box::pin(async move {
            let round_trip = Duration::from_millis(1) + 2 * lock(&this.network.0).latency();
            sleep(round_trip).await;
            let (accept, near, far) = loop {
                match this.dial(node, &address) {
                    Some(answer) => break answer?,
                    None => sleep(RETRANSMIT).await,
                }
            };
            let from = this.process.0;
            accept(core, Box::new(move || Box::pin(async move { Ok((from, Box::new(far) as Stream)) })));
            Ok(Box::new(near) as Stream)
        })
    }

    fn listen(&self, mut accept: Option<Accept>) {
        let mut fabric = lock(&self.network.0);
        if let Some(port) = fabric.ports.get_mut(&self.process.0).filter(|port| port.life == self.process.1) {
            std::mem::swap(&mut port.accept, &mut accept);
        }
    }
}
