//! A machine of the cluster, and the node's process on it.

use super::process::Process;
use super::{Cluster, Shape};
use crate::{Dice, Ending, Machine, log};
use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_local;
use tokio::time::sleep;
use varve_cluster::{NodeId, Records};
use varve_io::{Result, error};
use varve_node::{DriveSpec, Membership, Node, Progress, Salvage, Setup};

const DISK_BYTES: u64 = 16 << 20;

pub struct Host {
    pub id: NodeId,
    pub machine: Machine,
    process: RefCell<Option<Rc<Process>>>,
    /// Set once the process has started to serve.
    node: RefCell<Option<Node>>,
    /// Until a start has ended, its drives may not all be in the map.
    new: Cell<bool>,
    moves: Cell<u32>,
    /// How the crash ends that an I/O sets off.
    doom: Cell<Ending>,
    /// Why the last process exited by itself.
    exit: RefCell<Option<Result<()>>>,
}

fn gone(id: NodeId) -> varve_io::Error {
    error!(Unavailable, "the process of {id} has ended")
}

impl Host {
    pub fn node(&self) -> Option<Node> {
        self.node.borrow().clone()
    }

    pub fn is_running(&self) -> bool {
        self.process.borrow().is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.process.borrow().as_ref().is_some_and(|process| process.is_paused())
    }

    pub fn is_serving(&self) -> bool {
        self.node.borrow().is_some() && !self.is_paused()
    }

    /// `Ok` if the node has left the map, or else why its start failed.
    pub fn exit(&self) -> Option<Result<()>> {
        self.exit.borrow().clone()
    }

    pub fn pause(&self, paused: bool) {
        self.process.borrow().iter().for_each(|process| process.pause(paused));
    }

    /// The process dies as it begins the last of this many I/Os.
    pub fn crash_after(&self, ios: u64, ending: Ending) {
        self.doom.set(ending);
        self.machine.crash_after(ios);
    }

    /// It has another address from its next start on.
    pub fn change_address(&self) {
        self.moves.set(self.moves.get() + 1);
    }

    pub fn plug_new_disk(&self, path: PathBuf, dice: &Dice) {
        self.machine.plug(&path, self.machine.new_disk(DISK_BYTES, dice.one_of(&[512, 4096])));
    }

    async fn run<T: 'static>(&self, task: impl Future<Output = Result<T>> + 'static) -> Result<T> {
        let task = self.process.borrow().as_ref().and_then(|process| process.spawn(task));
        task.ok_or_else(|| gone(self.id))?.await.map_err(|_| gone(self.id))?
    }

    /// Calls the node's API in its own process, as the admin server does.
    pub async fn call<T: 'static>(&self, call: impl AsyncFnOnce(Node) -> Result<T> + 'static) -> Result<T> {
        let node = self.node().ok_or_else(|| gone(self.id))?;
        self.run(async move { call(node).await }).await
    }
}

impl Cluster {
    pub(super) fn new_host(&self, id: NodeId) -> Rc<Host> {
        let dice = Dice::new(self.dice.throw(), 0);
        let host = Rc::new(Host {
            id,
            machine: Machine::with(dice, self.scribe.trace.clone(), Some(self.scribe.began)),
            process: RefCell::default(),
            node: RefCell::default(),
            new: Cell::new(true),
            moves: Cell::new(0),
            doom: Cell::new(Ending::Kill),
            exit: RefCell::default(),
        });
        (0..self.shape.drives)
            .for_each(|drive| host.plug_new_disk(format!("/dev/sim{drive}").into(), &self.dice));
        self.hosts.borrow_mut().push(host.clone());
        host
    }

    fn begin_process(self: &Rc<Self>, host: &Rc<Host>) -> Rc<Process> {
        let (process, crash) = (Rc::new(Process::new()), host.machine.begin_process());
        assert!(host.process.replace(Some(process.clone())).is_none(), "{} runs already", host.id);
        host.exit.take();
        let (cluster, host, driven) = (self.clone(), host.clone(), process.clone());
        spawn_local(async move {
            let (id, began) = (host.id, cluster.scribe.began);
            let drive = std::future::poll_fn(|context| log::speak_as(id, began, || driven.drive(context)));
            tokio::select! {
                biased;
                () = drive => {}
                () = crash.notified() => cluster.crash(&host, host.doom.get()),
            }
        });
        process
    }

    fn setup(&self, host: &Host, member: bool) -> Setup {
        let Shape { cores, tuning, .. } = self.shape;
        let (address, view) = (format!("10.{}.0.{}", host.moves.get(), host.id.0), self.state.view(host.id));
        let membership = Membership {
            id: host.id,
            network: Arc::new(self.network.plug(host.id, &address)),
            quorum: view.clone(),
            client_address: address.clone(),
            address,
            name: None,
            rack: None,
            common_key: [7; 32],
        };
        // A crash may have torn a new drive's label.
        let given = host.machine.plugged().into_keys().filter(|_| host.new.get());
        Setup {
            platform: Arc::new(host.machine.clone()),
            state: view,
            drives: given.map(|path| DriveSpec { path, wipe: true, ..DriveSpec::default() }).collect(),
            fallback_drive: "/fallback".into(),
            secret: host.machine.secret_file(),
            audit: Default::default(),
            cores,
            cache_bytes: 256 << 10,
            layer_bytes: 1 << 20,
            gateway_bytes: 0,
            tuning,
            membership: member.then_some(membership),
        }
    }

    /// Starts the node, unless it runs. One that is no `member` is a single machine.
    pub fn start_as(self: &Rc<Self>, host: &Rc<Host>, member: bool) {
        if host.is_running() {
            return;
        }
        self.scribe.event(&format!("{} starts", host.id));
        let (setup, scribe, serving) = (self.setup(host, member), self.scribe.clone(), host.clone());
        let main = self.begin_process(host).spawn(async move {
            let node = Node::start_with(setup, Progress::default()).await?;
            scribe.event(&format!("{} is ready", serving.id));
            serving.new.set(false);
            serving.node.replace(Some(node.clone()));
            node.removed().await;
            Ok(())
        });
        let (cluster, host) = (self.clone(), host.clone());
        spawn_local(async move {
            if let Ok(exit) = main.expect("the process is new").await {
                cluster.scribe.event(&format!("{} exits: {exit:?}", host.id));
                cluster.crash(&host, Ending::Kill);
                host.exit.replace(Some(exit));
            }
        });
    }

    pub fn start(self: &Rc<Self>, host: &Rc<Host>) {
        self.start_as(host, true);
    }

    pub async fn await_ready(&self, host: &Host) -> Result<()> {
        while host.node().is_none() {
            if !host.is_running() {
                return Err(host.exit().and_then(Result::err).unwrap_or_else(|| gone(host.id)));
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// A power cut also strikes a machine whose process has ended.
    pub fn crash(&self, host: &Host, ending: Ending) {
        self.scribe.event(&format!("{} goes down: {ending:?}", host.id));
        self.network.unplug(host.id, ending);
        host.node.take();
        host.process.take().into_iter().for_each(|process| process.end());
        host.machine.end_process(ending);
    }

    /// As on SIGTERM.
    pub async fn stop(&self, host: &Host) {
        self.scribe.event(&format!("{} is told to stop", host.id));
        let stop = async |node: Node| {
            node.stop().await;
            Ok(())
        };
        // It fails only if the process has ended already.
        let _ = host.call(stop).await;
        self.crash(host, Ending::Kill);
    }

    /// As `varve recover` on a machine whose node is down.
    pub async fn begin_recovery(self: &Rc<Self>, host: &Rc<Host>, force: bool) -> Result<()> {
        let (machine, records) = (host.machine.clone(), Records(self.state.view(host.id)));
        self.begin_process(host);
        let recover = async move {
            let paths: Vec<_> = machine.plugged().into_keys().collect();
            Salvage::read_share(&machine, &paths).await?.begin(&records, force).await.map(drop)
        };
        let outcome = host.run(recover).await;
        self.crash(host, Ending::Kill);
        outcome
    }
}
