//! Waiting for long work, with a progress bar.

use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::{self, Bar, POLL_INTERVAL};
use serde::de::DeserializeOwned;
use std::time::{Duration, Instant};
use varve_admin::wire;
use varve_admin::words::count;
use varve_node::{PoolReport, Report};

/// A wait ends when a drain has shed nothing for this long, and the node knows of a reason.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// Waits for `work`, while `watcher` asks `route` for the bytes that are done and the bytes in all.
pub async fn with_bar<T, A: DeserializeOwned>(
    label: &'static str,
    mut watcher: Client,
    route: &str,
    progress: impl Fn(A) -> Option<(u64, u64)>,
    work: impl Future<Output = T>,
) -> T {
    let bar = Bar::new(label);
    let watch = async {
        while let Ok(answer) = watcher.get(route).await {
            if let Some((done_bytes, total_bytes)) = progress(answer) {
                bar.set(done_bytes, total_bytes);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // Losing the bar is no reason to stop waiting for the work.
        std::future::pending().await
    };
    tokio::select! {
        result = work => result,
        never = watch => never,
    }
}

/// Starts a drain, and warns of each pool that gives up a copy for it.
pub async fn start_drain<T: DeserializeOwned>(client: &mut Client, route: &str) -> Result<T> {
    let before: wire::Pools = client.get("/pools").await?;
    let started = client.put(route, &()).await?;
    for pool in client.get::<wire::Pools>("/pools").await?.pools {
        if before.pools.iter().any(|old| old.name == pool.name && old.copies > pool.copies) {
            let (name, copies, domain) = (&pool.name, count(pool.copies, "copy"), pool.failure_domain);
            output::note(&format!("warning: pool {name} keeps only {copies} until a {domain} is added"));
        }
    }
    Ok(started)
}

/// Waits until `look` no longer finds `what`. Until then it gives the bytes that are left, and whether
/// the drain is still in force.
pub async fn drained(
    client: &mut Client,
    what: &str,
    mut total_bytes: u64,
    look: impl Fn(&Report) -> Option<(u64, bool)>,
) -> Result<()> {
    let bar = Bar::new("Draining");
    let (mut held_bytes, mut since) = (total_bytes, Instant::now());
    loop {
        total_bytes = total_bytes.max(held_bytes);
        bar.set(total_bytes - held_bytes, total_bytes);
        let report = client.get::<wire::Status>("/status").await?.report;
        let Some((now_bytes, draining)) = look(&report) else { return Ok(()) };
        if !draining {
            return Err(Error::new("conflict", format!("the drain of {what} was cancelled")));
        }
        if now_bytes != held_bytes {
            (held_bytes, since) = (now_bytes, Instant::now());
        }
        let blocked = report.state_trouble.is_some() || report.pools.iter().any(cannot_move_data);
        if since.elapsed() > STUCK_AFTER && blocked {
            return Err(Error::unavailable(format!(
                "the data on {what} cannot move now; `varve status` says why. The drain stays in force"
            )));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn cannot_move_data(pool: &PoolReport) -> bool {
    pool.full || pool.stuck_bytes > 0 || pool.unreachable_bytes > 0 || !pool.offline.is_empty()
}
