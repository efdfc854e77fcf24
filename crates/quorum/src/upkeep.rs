//! Keeps etcd's files small. The node whose member leads does this, and not the controller: a full
//! etcd cannot elect a controller.

use crate::shared::Shared;
use crate::survey::Survey;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use varve_etcd::Server;
use varve_io::{Result, fail};

const TICK: Duration = Duration::from_secs(1);
/// History is kept for between one and two of these. Only a list that is under way needs any.
const COMPACT_EVERY: Duration = Duration::from_secs(30);
/// Between attempts to make room in a full etcd.
const RESCUE_EVERY: Duration = Duration::from_secs(10);
/// A file is rewritten when more than half of it is free, and at least this much.
const LEAST_GAIN_BYTES: u64 = 64 << 20;

pub async fn keep_small(shared: Arc<Shared>) {
    let (mut marked, mut compacted) = (0, 0);
    let (mut next_compaction, mut next_rescue) = (Instant::now(), Instant::now());
    loop {
        tokio::time::sleep(TICK).await;
        let survey = shared.survey.borrow().clone();
        let own = survey.statuses.get(&shared.node.0).filter(|status| status.leads());
        let (Some(status), Some(server)) = (own, shared.server(shared.node.0)) else { continue };
        if status.alarms().any(|alarm| alarm == "NOSPACE") {
            if Instant::now() >= next_rescue {
                match make_room(&shared, &server).await {
                    Ok(()) => tracing::info!("etcd was full, and takes writes again"),
                    Err(error) => tracing::warn!("etcd is full: {error}"),
                }
                next_rescue = Instant::now() + RESCUE_EVERY;
            }
        } else if Instant::now() >= next_compaction {
            if marked > compacted {
                compact(&server, marked).await;
            }
            (compacted, marked) = (marked, status.revision());
            if let Err(error) = defragment_one(&shared, &survey).await {
                tracing::warn!("cannot defragment: {error}");
            }
            next_compaction = Instant::now() + COMPACT_EVERY;
        }
    }
}

/// It fails if an earlier leader got that far already, and the next one makes up for any failure.
async fn compact(server: &Server, revision: u64) {
    if let Err(error) = server.compact(revision).await {
        tracing::debug!("not compacted: {error}");
    }
}

/// A member answers nothing meanwhile, so this waits until all the others are up.
async fn defragment_one(shared: &Shared, survey: &Survey) -> Result<()> {
    let all_up = survey.complete && shared.charter().view.voters().all(|node| survey.follows(node));
    let least_gain_bytes = LEAST_GAIN_BYTES.min(shared.site.quota_bytes / 4);
    let wasteful = survey.statuses.iter().filter(|(_, status)| {
        !status.learner && status.size_bytes > status.used_bytes + status.used_bytes.max(least_gain_bytes)
    });
    let next = wasteful.min_by_key(|(_, status)| status.leads()).and_then(|(node, _)| shared.server(*node));
    match next {
        Some(server) if all_up => server.defragment().await,
        _ => Ok(()),
    }
}

async fn make_room(shared: &Shared, leader: &Server) -> Result<()> {
    compact(leader, leader.status().await?.revision()).await;
    let survey = shared.take_survey().await;
    let voters = survey.statuses.iter().filter(|(_, status)| !status.learner);
    for server in voters.filter_map(|(node, _)| shared.server(*node)) {
        server.defragment().await?;
        let size_bytes = server.status().await?.size_bytes;
        if size_bytes > shared.site.quota_bytes / 10 * 9 {
            fail!(
                NoSpace,
                "{} holds {} MiB even when compacted; restart the voters with a larger --etcd-quota",
                server.url(),
                size_bytes >> 20
            );
        }
    }
    leader.clear_space_alarms().await?;
    shared.take_survey().await;
    Ok(())
}
