//! A run's hold on the nodes' load generators, and its steps.

use super::stop::Stop;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::Bar;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use varve_admin::wire::{Bench, BenchNode, BenchStep, Deleted, NewBench};
use varve_bench::nodes::{LAPSE, Standing};
use varve_bench::{Job, Length, Outcome, Run};

const POLL: Duration = Duration::from_millis(50);
/// While a step is measured. Each question costs the nodes some CPU.
const QUIET_POLL: Duration = Duration::from_secs(5);

pub struct Session {
    pub client: Client,
    pub run: Run,
    pub nodes: Vec<BenchNode>,
    pub stop: Stop,
    steps: u32,
    _renewing: JoinSet<()>,
}

impl Session {
    /// Once this has succeeded, no other benchmark is running.
    pub async fn open(mut client: Client, new: NewBench, stop: Stop) -> Result<Self> {
        let (mut other, mut renewing, run) = (client.another().await?, JoinSet::new(), new.run);
        let nodes = client.post::<Bench>("/bench", &new).await?.nodes;
        renewing.spawn(async move {
            loop {
                sleep(LAPSE / 4).await;
                // The work itself meets whatever is wrong.
                let _ = other.get::<Bench>(&format!("/bench/{run}")).await;
            }
        });
        Ok(Self { client, run, nodes, stop, steps: 0, _renewing: renewing })
    }

    /// Stops the load.
    pub async fn close(&mut self) {
        // A generator that this misses ends by itself.
        let _ = self.client.delete::<Deleted>(&format!("/bench/{}", self.run)).await;
    }

    pub async fn wait_ready(&mut self) -> Result<()> {
        while !self.look(|standing| standing.site.is_some()).await? {
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Whether all nodes have come so far.
    async fn look(&mut self, is_there: impl Fn(&Standing) -> bool) -> Result<bool> {
        self.stop.check()?;
        let now = self.client.get::<Bench>(&format!("/bench/{}", self.run)).await?.nodes;
        if let Some(lost) = self.nodes.iter().find(|node| now.iter().all(|other| other.id != node.id)) {
            return Err(Error::unavailable(format!("{} has gone down", lost.name)));
        }
        self.nodes = now;
        match self.nodes.iter().find_map(|node| Some((&node.name, node.standing.trouble.as_ref()?))) {
            Some((name, trouble)) => Err(Error::unavailable(format!("{name}: {trouble}"))),
            None => Ok(self.nodes.iter().all(|node| is_there(&node.standing))),
        }
    }

    /// Gives each node's outcome, by its name. A job that is not timed shows its progress under `label`.
    pub async fn step(
        &mut self,
        label: &'static str,
        job: &Job,
        drivers: &[u32],
    ) -> Result<Vec<(String, Outcome)>> {
        self.stop.check()?;
        self.steps += 1;
        let (step, bar) = (self.steps, Bar::new(label));
        let order = BenchStep { step, job: job.clone(), nodes: drivers.to_vec() };
        self.client.post::<Bench>(&format!("/bench/{}/steps", self.run), &order).await?;
        let (seconds, operations) = match job.length {
            Length::Seconds(seconds) => (seconds + job.warm_up_seconds(), 0),
            Length::Operations(each) => (0.0, each * u64::from(job.clients) * drivers.len() as u64),
        };
        let (began, mut looked) = (Instant::now(), Instant::now());
        loop {
            sleep(POLL).await;
            self.stop.check()?;
            let pause = match began.elapsed() {
                passed if passed.as_secs_f64() < seconds => QUIET_POLL,
                passed if seconds == 0.0 => (passed / 10).min(QUIET_POLL / 10),
                _ => Duration::ZERO,
            };
            if looked.elapsed() < pause {
                continue;
            }
            if self.look(|standing| standing.step == step && standing.outcome.is_some()).await? {
                break;
            }
            looked = Instant::now();
            let current =
                self.nodes.iter().map(|node| &node.standing).filter(|standing| standing.step == step);
            let bytes = |operations: u64| operations.saturating_mul(job.item_bytes.into());
            bar.set(bytes(current.map(|standing| standing.operations).sum()), bytes(operations));
        }
        Ok(self
            .nodes
            .iter_mut()
            .filter_map(|node| Some((node.name.clone(), node.standing.outcome.take()?)))
            .collect())
    }
}

/// For a job that prepares the data.
pub fn check_whole(label: &str, outcome: &Outcome) -> Result<()> {
    let failure = outcome.tally.first_failure.as_ref();
    failure.map_or(Ok(()), |why| {
        Err(Error::unavailable(format!("{} the scratch data has failed: {why}", label.to_lowercase())))
    })
}
