//! One round of a mirror: the primary takes a snapshot, and sends those that the replica lacks.
//!
//! Invariant: each end keeps the last snapshot that both are known to have, so whichever of them goes on
//! after a failure, the other can follow it by increments.

use crate::line::{Ask, End, Far, Line, Making, Reply, Request};
use crate::now_unix;
use std::collections::BTreeSet;
use varve_dataset::copies::{Mirror, News, Role, Span, Stamped, Standing, Step, Turn};
use varve_io::{Result, error, fail};
use varve_node::Node;
use varve_stream::Position;

/// One end, in touch with the other.
pub struct Round<'a> {
    node: &'a Node,
    here: Standing,
    mirror: Mirror,
    line: Line,
    sent_bytes: u64,
}

pub fn mirror_of(standing: &Standing) -> Result<Mirror> {
    standing
        .mirror
        .clone()
        .ok_or_else(|| error!(NotFound, "{} is not mirrored; see `varve mirror list`", standing.name))
}

impl<'a> Round<'a> {
    pub async fn open(node: &'a Node, here: Standing, mirror: Mirror) -> Result<Self> {
        let line = Line::dial(&mirror.peer, &node.peer(&mirror.peer).await?).await?;
        Ok(Self { node, here, mirror, line, sent_bytes: 0 })
    }

    async fn ask(&mut self, ask: Ask, frames: &[u8]) -> Reply {
        let end = End { name: self.mirror.far_name.clone(), link: self.mirror.link };
        self.line.ask(&Request::About(end, ask), frames).await
    }

    fn making(&self) -> Making {
        let Mirror { far_pool: pool, far_tenant: tenant, every_seconds, .. } = self.mirror.clone();
        Making {
            pool,
            tenant,
            far_name: self.here.name.clone(),
            far_tenant: self.here.tenant.clone(),
            every_seconds,
        }
    }

    pub async fn look(&mut self) -> Reply {
        self.ask(Ask::Look(self.making()), &[]).await
    }

    async fn turn(&mut self, turn: Turn) -> Result<()> {
        self.here = self.node.alter(&self.here.name, Step::Mirror(turn)).await?;
        Ok(())
    }

    async fn send(&mut self, span: Span) -> Result<()> {
        let (node, header) = (self.node, self.node.stream_header(&span).await?);
        let begun = self.ask(Ask::Begin(self.making()), &header).await?.and_then(|far| far.position);
        let mut position = begun.unwrap_or_default().parse()?;
        let mut pack = bytes::Bytes::new();
        // The next pack is read while the last is on its way.
        while position != Position::End || !pack.is_empty() {
            let load = async { if pack.is_empty() { Ok(None) } else { self.ask(Ask::Load, &pack).await } };
            let read = async {
                if position == Position::End {
                    Ok((bytes::Bytes::new(), Position::End))
                } else {
                    node.stream_pack(&span, position).await
                }
            };
            let (_, next) = tokio::try_join!(load, read)?;
            self.sent_bytes += pack.len() as u64;
            (pack, position) = next;
        }
        self.ask(Ask::Finish, &header).await.map(drop)
    }

    /// The newest snapshot that the other end has too, and those after it.
    fn unsent(&self, theirs: &BTreeSet<u64>) -> Result<(Option<u64>, Vec<Stamped>)> {
        let all = &self.here.snapshots;
        let common = all.iter().rposition(|found| theirs.contains(&found.stamp));
        if common.is_none() && !theirs.is_empty() {
            fail!(Conflict, "the two ends share no snapshot; delete the replica, and it is sent anew");
        }
        Ok((common.map(|at| all[at].stamp), all[common.map_or(0, |at| at + 1)..].to_vec()))
    }

    /// Returns the last snapshot, which both ends now have.
    async fn catch_up(&mut self, theirs: &mut BTreeSet<u64>) -> Result<u64> {
        let ((mut common, unsent), link) = (self.unsent(theirs)?, self.mirror.link);
        for Stamped { stamp, .. } in unsent {
            self.turn(Turn::Advance { link, common, next: Some(stamp) }).await?;
            if mirror_of(&self.here)?.sending == Some(stamp) {
                self.send(Span { dataset: self.here.name.clone(), base: common.replace(stamp), stamp })
                    .await?;
                theirs.insert(stamp);
            }
        }
        self.turn(Turn::Advance { link, common, next: None }).await?;
        common.ok_or_else(|| error!(Conflict, "its snapshots have been deleted meanwhile"))
    }

    async fn prune(&mut self, theirs: &BTreeSet<u64>) -> Result<()> {
        let ours = BTreeSet::from_iter(self.here.snapshots.iter().map(|found| found.stamp));
        if !theirs.is_subset(&ours) {
            self.ask(Ask::Prune { stamps: ours.into_iter().collect() }, &[]).await?;
        }
        Ok(())
    }

    /// Returns the other end's snapshots if it is a replica, and `None` if it has just taken over.
    async fn meet(&mut self, news: &mut News) -> Result<Option<BTreeSet<u64>>> {
        let last = self.here.held.as_ref().and_then(|held| held.shown);
        let far = self.look().await?;
        news.is_split = false;
        match far {
            None => Ok(Some(BTreeSet::new())),
            Some(Far { role: Role::Replica, stamps, .. }) => Ok(Some(stamps.into_iter().collect())),
            Some(Far { stamps, .. }) if last.is_some_and(|last| stamps.contains(&last)) => {
                self.turn(Turn::Follow { link: self.mirror.link, theirs: stamps }).await.map(|()| None)
            }
            Some(Far { role: Role::Yielding, .. }) if last.is_none() => {
                fail!(Conflict, "the other end is still being switched over")
            }
            Some(_) => {
                news.is_split = true;
                fail!(
                    Conflict,
                    "the peer {} has a primary of its own, so the two ends have diverged",
                    self.mirror.peer
                )
            }
        }
    }

    pub async fn run(mut self, news: &mut News) -> Result<()> {
        let Some(mut theirs) = self.meet(news).await? else { return Ok(()) };
        let (link, prefix, is_primary) =
            (self.mirror.link, self.mirror.prefix(), self.mirror.role() == Role::Primary);
        let has_unsent = self.unsent(&theirs)?.1.iter().any(|found| found.name.starts_with(&prefix));
        // A replica that is full may need the room.
        self.prune(&theirs).await?;
        // Otherwise one that keeps failing would have snapshots pile up.
        if has_unsent {
            self.catch_up(&mut theirs).await?;
        }
        let began_unix = now_unix();
        if is_primary {
            self.turn(Turn::Mark { link }).await?;
        }
        let last = self.catch_up(&mut theirs).await?;
        news.current_unix = Some(began_unix);
        news.sent_bytes = if self.sent_bytes > 0 { self.sent_bytes } else { news.sent_bytes };
        self.prune(&theirs).await?;
        let (age_seconds, every_seconds) = (now_unix().saturating_sub(began_unix), self.mirror.every_seconds);
        self.ask(Ask::Settle { age_seconds, sent_bytes: news.sent_bytes, every_seconds }, &[]).await?;
        // Only the snapshot that was taken when the writes stopped will do.
        if self.here.held.as_ref().is_some_and(|held| held.shown == Some(last)) {
            let theirs = self.ask(Ask::Take { last }, &[]).await?.map(|far| far.stamps).unwrap_or_default();
            self.turn(Turn::Follow { link, theirs }).await?;
        }
        Ok(())
    }
}
