//! Exports in memory on two cores, and a gateway that serves them.
//!
//! `disk` is writable, `disk@then` is a read-only view of it, `private` admits nobody, and `broken`
//! cannot be attached. All belong to core 1, so that every connection has to move.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tempfile::TempDir;
use tokio::sync::{mpsc, watch};
use tokio::task::{LocalSet, spawn_local};
use varve_nbd::{Backend, Config, Device, Export, Exports, Extent, Failure, FailureKind};
use varve_nbd::{Limits, Listeners, Payload, Server, Tls};

pub const SIZE: u64 = 1 << 40;
/// Writes here fail for want of space, and reads with an I/O error.
pub const BAD_OFFSET: u64 = 1 << 39;
const BLOCK: u64 = 4096;
static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];

#[derive(Default)]
pub struct Disk {
    blocks: Mutex<HashMap<u64, Bytes>>,
    /// While true, reads and writes wait.
    pub held: watch::Sender<bool>,
    /// While true, a session whose request fails says that it has ended.
    pub ended: AtomicBool,
    pub started: AtomicUsize,
    pub finished: AtomicUsize,
    pub fences: AtomicUsize,
    pub sessions: AtomicUsize,
    /// For each write, how many had started by the time that its task first yielded.
    pub batches: Mutex<Vec<usize>>,
}

/// The block, and the range within it, of each piece of a byte range.
fn pieces(offset: u64, length: u64) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    let end = offset + length;
    (offset / BLOCK..end.div_ceil(BLOCK)).map(move |block| {
        let base = block * BLOCK;
        (block, (offset.max(base) - base) as usize..(end.min(base + BLOCK) - base) as usize)
    })
}

impl Disk {
    fn put(&self, offset: u64, length: u64, mut data: Option<&[u8]>) {
        let mut blocks = self.blocks.lock().unwrap();
        for (block, range) in pieces(offset, length) {
            let old = blocks.remove(&block);
            if data.is_some() || range.len() < ZEROS.len() {
                let mut bytes = old.map_or(ZEROS.to_vec(), Vec::from);
                let new = data
                    .as_mut()
                    .map_or(&ZEROS[range.clone()], |data| data.split_off(..range.len()).unwrap());
                bytes[range].copy_from_slice(new);
                blocks.insert(block, bytes.into());
            }
        }
    }

    async fn wait_turn(&self) {
        self.started.fetch_add(1, SeqCst);
        tokio::task::yield_now().await;
        self.batches.lock().unwrap().push(self.started.load(SeqCst));
        self.held.subscribe().wait_for(|held| !held).await.unwrap();
        self.finished.fetch_add(1, SeqCst);
    }
}

pub struct Session {
    disk: Arc<Disk>,
    fenced: Cell<bool>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.disk.sessions.fetch_sub(1, SeqCst);
    }
}

impl Device for Session {
    async fn read(&self, offset: u64, length: u32) -> Result<Payload, Failure> {
        self.disk.wait_turn().await;
        if offset == BAD_OFFSET {
            return Err(Failure::new(FailureKind::Unavailable, "é".repeat(3000)));
        }
        let blocks = self.disk.blocks.lock().unwrap();
        let zeros = Bytes::from_static(&ZEROS);
        Ok(pieces(offset, length.into())
            .map(|(at, range)| blocks.get(&at).unwrap_or(&zeros).slice(range))
            .collect())
    }

    async fn write(&self, offset: u64, data: Bytes) -> Result<(), Failure> {
        self.disk.wait_turn().await;
        if offset == BAD_OFFSET || self.fenced.get() {
            return Err(Failure::new(FailureKind::NoSpace, "the pool is full"));
        }
        self.disk.put(offset, data.len() as u64, Some(&data));
        Ok(())
    }

    async fn zero(&self, offset: u64, length: u64) -> Result<(), Failure> {
        self.disk.put(offset, length, None);
        Ok(())
    }

    async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Failure> {
        let blocks = self.disk.blocks.lock().unwrap();
        let extent = |(at, range): (u64, std::ops::Range<usize>)| Extent {
            length_bytes: range.len() as u64,
            hole: !blocks.contains_key(&at),
        };
        Ok(pieces(offset, length).map(extent).collect())
    }

    fn fence(&self) {
        self.fenced.set(true);
        self.disk.fences.fetch_add(1, SeqCst);
    }

    fn has_ended(&self) -> bool {
        self.disk.ended.load(SeqCst)
    }
}

pub struct Shelf {
    disk: Arc<Disk>,
    core: usize,
}

impl Exports for Shelf {
    type Key = String;
    type Device = Session;

    async fn list(&self, _peer: IpAddr) -> Result<Vec<String>, Failure> {
        Ok(vec!["disk".into(), "disk@then".into()])
    }

    async fn find(&self, name: &str, peer: IpAddr) -> Result<Export<String>, Failure> {
        match name {
            "disk" | "disk@then" | "broken" => {
                Ok(Export { size_bytes: SIZE, read_only: name.contains('@'), core: 1, key: name.into() })
            }
            "private" => Err(Failure::new(FailureKind::Denied, format!("not for {peer}"))),
            _ => Err(Failure::new(FailureKind::Unavailable, "no such volume")),
        }
    }

    async fn attach(&self, name: &String) -> Result<Session, Failure> {
        assert_eq!(self.core, 1, "attached away from the export's core");
        if name == "broken" {
            return Err(Failure::new(FailureKind::Unavailable, "its store is offline"));
        }
        self.disk.sessions.fetch_add(1, SeqCst);
        Ok(Session { disk: self.disk.clone(), fenced: Cell::new(false) })
    }
}

type Job = Box<dyn FnOnce(Shelf) + Send>;

/// The threads end when this is dropped.
struct Threads(Vec<mpsc::UnboundedSender<Job>>);

impl Threads {
    fn start(disk: &Arc<Disk>) -> Self {
        let start = |core| {
            let (sender, mut jobs) = mpsc::unbounded_channel::<Job>();
            let disk = disk.clone();
            thread::spawn(move || {
                LocalSet::new().block_on(&runtime(), async {
                    while let Some(job) = jobs.recv().await {
                        job(Shelf { disk: disk.clone(), core });
                    }
                })
            });
            sender
        };
        Self((0..2).map(start).collect())
    }
}

impl Backend for &Threads {
    type Exports = Shelf;

    fn core_count(&self) -> usize {
        self.0.len()
    }

    fn run_on<F: Future<Output = ()> + 'static>(
        &self,
        core: usize,
        job: impl FnOnce(Shelf) -> F + Send + 'static,
    ) {
        self.0[core].send(Box::new(|shelf| drop(spawn_local(job(shelf))))).unwrap();
    }
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub struct Gateway {
    pub disk: Arc<Disk>,
    pub address: SocketAddr,
    pub socket: PathBuf,
    pub server: Option<Server>,
    _threads: Threads,
    _directory: TempDir,
}

impl Gateway {
    pub fn start() -> Self {
        Self::with(Limits::default(), None)
    }

    pub fn with(limits: Limits, tls: Option<Tls>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("nbd.sock");
        let listeners = Listeners::bind(Config { unix: Some(socket.clone()), tls, ..config() }).unwrap();
        let address = listeners.tcp_address().unwrap();
        let disk = Arc::default();
        let threads = Threads::start(&disk);
        let server = Some(listeners.with_limits(limits).serve(&threads));
        Self { disk, address, socket, server, _threads: threads, _directory: directory }
    }
}

pub fn config() -> Config {
    Config { tcp: Some(([127, 0, 0, 1], 0).into()), unix: None, tls: None, memory_bytes: 48 << 20 }
}

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn await_count(counter: &AtomicUsize, count: usize) {
    let deadline = Instant::now() + PATIENCE;
    while counter.load(SeqCst) != count {
        assert!(Instant::now() < deadline, "the count is {}, not {count}", counter.load(SeqCst));
        thread::sleep(Duration::from_millis(1));
    }
}
