//! `varve mount`: a share as a FUSE file system, on one thread. It stores nothing.
//!
//! It speaks the kernel's protocol itself. The crate `fuser` refuses interrupts, which a waiting lock
//! needs; does not tell `flock` from byte-range locks; and lends each request from a thread of its own,
//! which would cost a copy and a change of threads.

mod attrs;
mod buffer;
mod device;
mod holder;
mod listing;
mod locks;
mod names;
mod nodes;
mod opens;
mod reads;
mod reply;
mod request;
mod serve;
mod writes;

use device::{Device, MountPoint};
use holder::Holding;
use listing::Page;
use nodes::{Node, Nodes, Use};
use opens::Handle;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use varve_io::{Result, entropy, error, fail};
use varve_share::{Caller, Credentials, FileId, Files, HolderId, ShareId, ShareInfo, Via};

/// How long names and attributes are believed.
const CACHE_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Options {
    pub read_only: bool,
    /// Root's mounts always do.
    pub allow_other: bool,
    pub suid: bool,
    pub devices: bool,
    /// Without, each request goes to the owner, and each write is durable when it returns.
    pub caches: bool,
    pub lease_seconds: u32,
}

type Used = (Rc<Node>, Rc<Use>);

struct Mount {
    files: Files,
    device: Device,
    options: Options,
    /// For all that does not depend on the user.
    caller: Caller,
    nodes: RefCell<Nodes>,
    open: RefCell<FxHashMap<u64, Used>>,
    handles: RefCell<FxHashMap<u64, Rc<Handle>>>,
    listings: RefCell<FxHashMap<u64, Page>>,
    last_handle: Cell<u64>,
    /// When this mount last took a name from a file, and from a directory. It does not know which
    /// one's attributes that has changed.
    unlinked: Cell<[Instant; 2]>,
    /// The threads whose open has been told `ESTALE`, and when each was last heard from.
    retrying: RefCell<FxHashMap<u32, Instant>>,
    holder: HolderId,
    holdings: RefCell<FxHashMap<ShareId, Rc<Holding>>>,
    /// The requests that wait for a lock, and whether each has been interrupted.
    waiting: RefCell<FxHashMap<u64, bool>>,
    buffered_bytes: Cell<u64>,
    read_ahead_bytes: Arc<Semaphore>,
    tasks: Cell<usize>,
    is_stopping: Cell<bool>,
}

impl Mount {
    fn node(&self, number: u64) -> reply::Answer<Rc<Node>> {
        self.nodes.borrow().get(number)
    }

    fn caller_as(&self, uid: u32, gid: u32) -> Caller {
        Caller { credentials: Credentials { uid, gid, groups: Vec::new() }, ..self.caller.clone() }
    }

    /// How much longer an answer may be believed.
    fn life(&self, asked: Instant) -> Duration {
        if self.options.caches { CACHE_LIFE.saturating_sub(asked.elapsed()) } else { Duration::ZERO }
    }

    fn new_handle(&self) -> u64 {
        self.last_handle.update(|last| last + 1);
        self.last_handle.get()
    }

    fn spawn(self: &Rc<Self>, task: varve_io::LocalFuture<'static, ()>) {
        let mount = self.clone();
        self.tasks.update(|count| count + 1);
        tokio::task::spawn_local(async move {
            task.await;
            mount.tasks.update(|count| count - 1);
        });
    }
}

/// A mounted share. Its users wait until it is served.
pub struct Mounted {
    point: MountPoint,
    mount: Rc<Mount>,
}

/// It needs a tokio `LocalRuntime`.
pub async fn mount(files: Files, share: &ShareInfo, path: &Path, options: Options) -> Result<Mounted> {
    let caller = Caller { via: Via::Mount { read_only: options.read_only }, ..Caller::administrator() };
    let root = files.stat(&caller, FileId::root(share.id)).await;
    let root = root.map_err(|fault| error!(Unavailable, "cannot reach share {}: {fault}", share.name))?;
    let (device, point) = device::mount(&share.name, path, &options).map_err(|error| {
        let is_dead = error.raw_os_error() == Some(libc::ENOTCONN);
        let advice =
            if is_dead { "; an earlier mount has died there, so run `umount` on it first" } else { "" };
        error!(Invalid, "cannot mount on {}: {error}{advice}", path.display())
    })?;
    let mount = Rc::new(Mount {
        files,
        device,
        options,
        caller,
        nodes: Nodes::new(root).into(),
        open: Default::default(),
        handles: Default::default(),
        listings: Default::default(),
        last_handle: 0.into(),
        unlinked: [Instant::now(); 2].into(),
        retrying: Default::default(),
        holder: HolderId(entropy()),
        holdings: Default::default(),
        waiting: Default::default(),
        buffered_bytes: 0.into(),
        read_ahead_bytes: Semaphore::new(reads::BUDGET_BYTES).into(),
        tasks: 0.into(),
        is_stopping: false.into(),
    });
    mount.greet().await?;
    mount.announce(share.id).await;
    Ok(Mounted { point, mount })
}

impl Mounted {
    /// Serves until `stop`, or until someone unmounts it. Then it makes all writes durable, and gives
    /// up its locks.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { mut point, mount } = self;
        let mut serving = tokio::task::spawn_local(mount.clone().serve());
        let tending = tokio::task::spawn_local(mount.clone().tend());
        let ended = tokio::select! {
            served = &mut serving => served.inspect(|served| if served.is_ok() { point.disown() }),
            () = stop => tokio::task::spawn_blocking(move || point.unmount()).await,
        };
        tending.abort();
        mount.is_stopping.set(true);
        let failed_files = mount.settle_all().await;
        mount.leave().await;
        serving.abort();
        if failed_files > 0 {
            fail!(Unavailable, "the last writes to {failed_files} open files are lost; the log says why");
        }
        ended
            .expect("neither task panics")
            .map_err(|error| error!(Unavailable, "the mount has failed: {error}"))
    }
}
