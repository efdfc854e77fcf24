//! Runs the rounds of the mirrors whose primaries this node owns.

use crate::round::{Round, mirror_of};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior};
use varve_dataset::copies::{News, Role, Standing, Step};
use varve_io::Result;
use varve_node::Node;

const TICK: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// Each holds two packs.
const ROUNDS_AT_ONCE: usize = 4;

async fn round(node: &Node, name: &str) -> Result<()> {
    let here = node.alter(name, Step::Look).await?;
    let (mirror, mut news) = (mirror_of(&here)?, News { answered: here.news.asked, ..here.news.clone() });
    if mirror.role() == Role::Replica {
        return Ok(());
    }
    let outcome = async { Round::open(node, here, mirror).await?.run(&mut news).await }.await;
    let trouble = outcome.err().map(|error| error.message);
    match (&news.trouble, &trouble) {
        (None, Some(trouble)) => tracing::warn!("the mirror of {name} fails: {trouble}"),
        (Some(_), None) => tracing::info!("the mirror of {name} works again"),
        _ => {}
    }
    node.alter(name, Step::Note(News { trouble, ..news })).await.map(drop)
}

fn is_due(standing: &Standing, last_began: Option<&Instant>) -> bool {
    let Some(mirror) = standing.mirror.as_ref().filter(|mirror| mirror.role() != Role::Replica) else {
        return false;
    };
    let is_urgent = standing.news.trouble.is_some() || mirror.role() == Role::Yielding;
    let pause =
        Duration::from_secs(mirror.every_seconds).min(if is_urgent { RETRY_PAUSE } else { Duration::MAX });
    standing.news.asked > standing.news.answered || last_began.is_none_or(|began| began.elapsed() >= pause)
}

/// Never returns.
pub async fn drive(node: Node) {
    let (mut rounds, mut ticks) = (FuturesUnordered::new(), tokio::time::interval(TICK));
    let (mut began, mut running) = (BTreeMap::<String, Instant>::new(), BTreeSet::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let look = tokio::select! {
            _ = ticks.tick() => node.copies(true).await,
            Some(name) = rounds.next() => {
                running.remove(&name);
                // Those that wait for a place get it at once.
                ticks.reset_immediately();
                continue;
            }
        };
        let mut own = look.unwrap_or_default();
        began.retain(|name, _| own.binary_search_by(|found| found.name.cmp(name)).is_ok());
        own.retain(|found| !running.contains(&found.name) && is_due(found, began.get(&found.name)));
        // One that is being switched over takes no writes, so it waits for nothing.
        let can_wait = |found: &Standing| found.held.is_none() && found.news.asked == found.news.answered;
        own.sort_by_key(|found| (found.held.is_none(), can_wait(found), began.get(&found.name).copied()));
        let urgent = own.iter().filter(|found| found.held.is_some()).count();
        for Standing { name, .. } in
            own.into_iter().take(urgent.max(ROUNDS_AT_ONCE.saturating_sub(running.len())))
        {
            began.insert(name.clone(), Instant::now());
            running.insert(name.clone());
            let node = &node;
            rounds.push(async move {
                let _ = round(node, &name).await;
                name
            });
        }
    }
}
