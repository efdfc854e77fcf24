//! Runs one machine's part of a job: a thread for each client, all started together.

pub mod bucket;
mod client;
pub mod disk;
pub mod nbd;
pub mod share;
pub mod sink;
mod target;

pub use target::{Perform, Target};

use crate::job::{Job, Length, Outcome};
use crate::machine::cpu_time;
use crate::pace::Schedule;
use client::{Client, Shared, Timing};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;
use varve_io::{LocalFuture, Result, error};

const TICK: Duration = Duration::from_millis(100);

/// Connects the client with this number, on that client's thread.
pub type Connect = Arc<dyn Fn(u32) -> LocalFuture<'static, Result<Box<dyn Target>>> + Send + Sync>;

/// One of the machines that drive load.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Seat {
    pub number: u32,
    pub of: u32,
}

pub struct Load<'a> {
    pub job: &'a Job,
    /// Without one, this machine only measures its server's CPU.
    pub seat: Option<Seat>,
    pub connect: Connect,
    pub server_process: Option<u32>,
}

impl Load<'_> {
    /// Blocks. `goes_on` is told now and then how many operations have ended, and may stop the job.
    pub fn run(self, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<Outcome> {
        self.job.check()?;
        let (asked, shared) = (Instant::now(), Arc::new(Shared::default()));
        let (report, tallies) = mpsc::channel();
        let connecting: Vec<_> = (0..self.seat.map_or(0, |_| self.job.clients))
            .map(|number| self.start_client(number, &shared, report.clone()))
            .collect::<Result<_>>()?;
        drop(report);
        let ended = |_| error!(Unavailable, "a client has ended while it was connecting");
        let starters: Vec<_> =
            connecting.into_iter().map(|ready| ready.recv().map_err(ended)?).collect::<Result<_>>()?;

        // Connecting comes out of the warm-up, so that the nodes' windows open together.
        let origin = Instant::now();
        let opens = origin.max(asked + Duration::from_secs_f64(self.job.warm_up_seconds()));
        let closes = match self.job.length {
            Length::Seconds(seconds) => Some(opens + Duration::from_secs_f64(seconds)),
            Length::Operations(_) => None,
        };
        for starter in starters {
            let _ = starter.send(Timing { origin, opens, closes });
        }

        let mut tick = || {
            shared.stops.fetch_or(!goes_on(shared.ended.load(Relaxed)), Relaxed);
            !shared.stops.load(Relaxed)
        };
        let mut cpu_at = |time: Instant| {
            while Instant::now() < time && tick() {
                std::thread::sleep(TICK.min(time.saturating_duration_since(Instant::now())));
            }
            [self.server_process.map_or(Duration::ZERO, cpu_time), cpu_time(std::process::id())]
        };
        let (before, after) = (cpu_at(opens), cpu_at(closes.unwrap_or(opens)));
        let [server_cpu_seconds, generator_cpu_seconds] =
            [0, 1].map(|whose| after[whose].saturating_sub(before[whose]).as_secs_f64());

        let mut outcome = Outcome { server_cpu_seconds, generator_cpu_seconds, ..Outcome::default() };
        loop {
            match tallies.recv_timeout(TICK) {
                Ok(tally) => outcome.tally.add(&tally),
                Err(mpsc::RecvTimeoutError::Timeout) => drop(tick()),
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(outcome),
            }
        }
    }

    /// Once the client is connected, it sends the means to start it. Dropping that ends it.
    fn start_client(
        &self,
        number: u32,
        shared: &Arc<Shared>,
        report: mpsc::Sender<crate::job::Tally>,
    ) -> Result<mpsc::Receiver<Result<oneshot::Sender<Timing>>>> {
        let schedule = self.job.per_second.zip(self.seat).map(|(per_second, seat)| {
            Schedule::new(per_second, number * seat.of + seat.number, self.job.clients * seat.of)
        });
        let (job, connect, shared) = (self.job.clone(), self.connect.clone(), shared.clone());
        let (ready, is_ready) = mpsc::channel();
        let main = async move || {
            let (starter, start) = oneshot::channel();
            match connect(number).await.and_then(|target| Client::new(&job, target, schedule, shared)) {
                Ok(client) => {
                    let _ = ready.send(Ok(starter));
                    if let Ok(timing) = start.await {
                        let _ = report.send(client.run(timing).await);
                    }
                }
                Err(error) => drop(ready.send(Err(error))),
            }
        };
        varve_io::start_core(format!("bench{number}"), Box::new(move || Box::pin(main())))
            .map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
        Ok(is_ready)
    }
}
