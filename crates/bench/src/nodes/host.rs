//! A node's side: it starts the agent, hands it orders, and remembers what it said last.
//!
//! Invariants:
//! - A node has at most one agent, which is killed once nobody has asked after its run for [`LAPSE`].
//! - Every request is answered at once, and may be repeated.

use super::{Opening, Order, Standing};
use crate::Run;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use varve_io::{Result, error, fail};

pub const LAPSE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// With `force`, it ends any other run.
    Open {
        opening: Opening,
        force: bool,
    },
    Order(Run, Order),
    Look(Run),
    Close(Run),
}

pub struct Host {
    dir: PathBuf,
    agent: Arc<Mutex<Option<Agent>>>,
}

struct Agent {
    run: Run,
    process: Child,
    ordered: u32,
    asked_after: Instant,
    standing: Arc<Mutex<Standing>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Host {
    /// `dir` is the node's.
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, agent: Arc::default() }
    }

    /// Takes a [`Request`], and gives a `Result` of [`Standing`], both as JSON.
    pub fn answer(&self, request: &str) -> Option<String> {
        serde_json::to_string(&self.handle(serde_json::from_str(request).ok()?)).ok()
    }

    fn handle(&self, request: Request) -> Result<Standing> {
        let mut held = lock(&self.agent);
        let run = match request {
            Request::Open { opening: Opening { run, .. }, .. }
            | Request::Order(run, _)
            | Request::Look(run)
            | Request::Close(run) => run,
        };
        if let Request::Open { opening, force } = request {
            match &*held {
                Some(agent) if agent.run == run => {}
                Some(_) if !force => fail!(
                    Conflict,
                    "another benchmark is running, or was killed under {} s ago; `varve bench clean` ends it",
                    LAPSE.as_secs()
                ),
                _ => {
                    *held = None;
                    let started = self.start(opening);
                    *held = Some(
                        started.map_err(|cause| error!(Unavailable, "cannot start a generator: {cause}"))?,
                    );
                }
            }
        }
        let Some(agent) = held.as_mut().filter(|agent| agent.run == run) else {
            fail!(NotFound, "the benchmark has been ended there, or the node has restarted");
        };
        agent.asked_after = Instant::now();
        let standing = lock(&agent.standing).clone();
        match request {
            Request::Order(_, order) if order.step > agent.ordered => {
                // Its input could fill up, and hold this thread.
                if standing.step < agent.ordered || (standing.step > 0 && standing.outcome.is_none()) {
                    fail!(Conflict, "the step before has not ended well yet");
                }
                agent.ordered = order.step;
                agent
                    .send(&order)
                    .map_err(|cause| error!(Unavailable, "its generator has ended: {cause}"))?;
            }
            Request::Close(_) => *held = None,
            _ => {}
        }
        Ok(standing)
    }

    fn start(&self, opening: Opening) -> io::Result<Agent> {
        // The link is this very release, even after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("varve").arg("--dir").arg(&self.dir).args(["bench", "agent"]);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (run, standing) = (opening.run, Arc::<Mutex<Standing>>::default());
        let mut agent =
            Agent { run, process, ordered: 0, asked_after: Instant::now(), standing: standing.clone() };
        let lines = BufReader::new(agent.process.stdout.take().expect("it is piped")).lines();
        std::thread::Builder::new().name("bench-hear".to_owned()).spawn(move || {
            for said in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                *lock(&standing) = said;
            }
            lock(&standing).trouble = Some("its generator has ended; read the node's log".to_owned());
        })?;
        let held = Arc::downgrade(&self.agent);
        std::thread::Builder::new()
            .name("bench-lapse".to_owned())
            .spawn(move || end_once_lapsed(&held, run))?;
        agent.send(&opening)?;
        Ok(agent)
    }
}

fn end_once_lapsed(held: &Weak<Mutex<Option<Agent>>>, run: Run) {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let Some(held) = held.upgrade() else { return };
        let mut held = lock(&held);
        held.take_if(|agent| agent.asked_after.elapsed() > LAPSE);
        if held.as_ref().is_none_or(|agent| agent.run != run) {
            return;
        }
    }
}

impl Agent {
    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.process.stdin.as_mut().expect("it is piped").write_all(line.as_bytes())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
