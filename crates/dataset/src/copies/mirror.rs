//! Changes of one end of a mirror, at the owner. Nothing here talks to the other end.
//!
//! Invariants: a primary stops taking writes before its replica may start, unless an operator promotes that.
//! What a primary has that the other end lacks is kept in snapshots when it becomes the replica.

use super::desk::{Desk, Drift};
use super::state::{Held, Mirror, Role, Stamped, check_imported, held_back};
use crate::attributes::{Attributes, Kind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use varve_io::{Result, error, fail};
use varve_store::{Action, Moment};

/// In one transaction. The rest go in later rounds.
const MOST_DROPPED: usize = 256;
const LONGEST_PAUSE_SECONDS: u64 = 30 * 86_400;

/// Those that the mirror makes itself name its `link`, in case it has been replaced meanwhile.
#[derive(Clone, Serialize, Deserialize)]
pub enum Turn {
    Start(Mirror),
    Pace {
        every_seconds: u64,
    },
    /// It becomes an ordinary dataset, and takes writes. A replica that has never been whole is deleted.
    End,
    /// A primary takes a snapshot to send, unless nothing has changed since `common`.
    Mark {
        link: u64,
    },
    /// A primary learns that the replica has this snapshot, and deletes the mirror's older ones.
    /// It keeps the one that is to be sent next, if that is still there.
    Advance {
        link: u64,
        common: Option<u64>,
        next: Option<u64>,
    },
    /// A replica deletes the snapshots that the primary no longer has.
    Prune {
        link: u64,
        theirs: Vec<u64>,
    },
    /// A primary takes its last snapshot, and no more writes.
    Yield {
        force: bool,
    },
    /// A replica becomes the primary if it shows that last snapshot.
    Take {
        link: u64,
        last: u64,
    },
    /// One that has yielded learns that the other end has taken over.
    Follow {
        link: u64,
        theirs: Vec<u64>,
    },
    /// It becomes the primary with what it shows, whatever the other end does.
    Promote,
    /// A primary becomes the replica of one that has these snapshots, oldest first.
    Rejoin {
        theirs: Vec<u64>,
        force: bool,
    },
}

pub fn check_pace(every_seconds: u64) -> Result<u64> {
    if !(1..=LONGEST_PAUSE_SECONDS).contains(&every_seconds) {
        fail!(Invalid, "a mirror's interval must be from 1 second to 30 days");
    }
    Ok(every_seconds)
}

impl Desk<'_> {
    fn mirror(&mut self) -> Result<&mut Mirror> {
        let this = &self.dataset.name;
        self.attributes
            .mirror
            .as_deref_mut()
            .ok_or_else(|| error!(NotFound, "{this} is not mirrored; see `varve mirror list`"))
    }

    fn expect(&mut self, link: Option<u64>, roles: &[Role]) -> Result<Mirror> {
        let (mirror, this) = (self.mirror()?.clone(), &self.dataset.name);
        if link.is_some_and(|link| link != mirror.link) {
            fail!(Conflict, "{this} belongs to another mirror");
        }
        match mirror.role() {
            role if roles.contains(&role) => Ok(mirror),
            Role::Primary => fail!(Conflict, "{this} is the primary here; see `varve mirror show {this}`"),
            Role::Replica => fail!(Conflict, "{this} is the replica here; see `varve mirror show {this}`"),
            Role::Yielding => {
                fail!(Conflict, "{this} is being switched over; see `varve mirror show {this}`")
            }
        }
    }

    fn shown(&self) -> Option<u64> {
        self.attributes.held.as_ref()?.shown
    }

    /// It spares those that a volume's client reads, until a later round.
    fn drop_unread(&mut self, stamps: impl IntoIterator<Item = u64>) -> Result<()> {
        for stamp in stamps.into_iter().take(MOST_DROPPED) {
            let (id, moment) = (self.dataset.id(), self.moment(stamp)?);
            let readers = self.store.sessions().matching(|session| {
                (session.dataset, session.moment) == (id, moment) && !session.is_silent()
            });
            if readers.is_empty() || self.attributes.kind() != Kind::Volume {
                self.drop_snapshot(moment)?;
            }
        }
        Ok(())
    }

    /// Whether a primary's last snapshot is the mirror's own, is at the replica, and equals the present.
    pub(super) async fn is_unchanged(&mut self, link: u64) -> Result<bool> {
        let mirror = self.expect(Some(link), &[Role::Primary])?;
        let last = self.dataset.snapshots.last().filter(|last| last.name.starts_with(&mirror.prefix()));
        let Some((last, common)) = last.zip(mirror.common) else { return Ok(false) };
        let is_reconfigured = self.attributes.kind() == Kind::Bucket
            && Attributes::read(&last.attributes)?.revision != self.attributes.revision;
        Ok(self.moment(common) == Ok(Moment(last.generation))
            && !is_reconfigured
            && self.drift(common).await? < Drift::Contents)
    }

    fn promote(&mut self) -> Result<()> {
        if self.shown().is_none() {
            fail!(
                Conflict,
                "no whole snapshot of {} has arrived yet, so it has nothing to serve",
                self.dataset.name
            );
        }
        self.undo_partial()?;
        self.mirror()?.set_role(Role::Primary);
        self.show(None)
    }

    fn follow(&mut self, common: u64, theirs: &[u64], diverged: Option<u64>) -> Result<()> {
        let (all, theirs) = (self.all_stamped()?, BTreeSet::from_iter(theirs));
        let mirror = self.mirror()?;
        let is_ours =
            |found: &&Stamped| !theirs.contains(&found.stamp) && !found.name.starts_with(&mirror.prefix());
        mirror.kept = all.iter().filter(is_ours).map(|found| found.stamp).chain(diverged).collect();
        (mirror.role, mirror.common, mirror.sending) = (Role::Replica.into(), Some(common), None);
        self.show(Some(Held { shown: Some(common), ..Held::default() }))
    }

    pub(super) async fn turn(&mut self, turn: Turn) -> Result<()> {
        let this = self.dataset.name.clone();
        match turn {
            Turn::Start(_) if self.attributes.mirror.is_some() => {
                fail!(Conflict, "{this} is mirrored already; see `varve mirror show {this}`")
            }
            Turn::Start(_) if self.attributes.held.is_some() => {
                return Err(held_back(&this, &self.attributes));
            }
            Turn::Start(mirror) => {
                check_imported(&this, &self.attributes).and(check_pace(mirror.every_seconds))?;
                self.attributes.mirror = Some(mirror.into());
            }
            Turn::Pace { every_seconds } => self.mirror()?.every_seconds = check_pace(every_seconds)?,
            Turn::End if self.mirror()?.role() != Role::Primary && self.shown().is_none() => self.delete()?,
            Turn::End => {
                if self.mirror()?.role() != Role::Primary {
                    self.promote()?;
                }
                self.attributes.mirror = None;
            }
            Turn::Mark { link } => {
                let prefix = self.expect(Some(link), &[Role::Primary])?.prefix();
                self.snapshot(&prefix)?;
            }
            Turn::Advance { link, common, next } => {
                let prefix = self.expect(Some(link), &[Role::Primary, Role::Yielding])?.prefix();
                self.mirror()?.sending = next.filter(|next| self.find(*next).is_some());
                let Some(common) = common else { return Ok(()) };
                self.moment(common)?;
                self.mirror()?.common = Some(common);
                let older = self.all_stamped()?.into_iter().take_while(|found| found.stamp != common);
                self.drop_unread(
                    older.filter(|found| found.name.starts_with(&prefix)).map(|found| found.stamp),
                )?;
            }
            Turn::Prune { link, theirs } => {
                let kept = self.expect(Some(link), &[Role::Replica])?.kept;
                let stays = BTreeSet::from_iter(theirs.into_iter().chain(kept).chain(self.shown()));
                self.drop_unread(
                    self.all_stamped()?
                        .iter()
                        .map(|found| found.stamp)
                        .filter(|stamp| !stays.contains(stamp)),
                )?;
            }
            Turn::Yield { force } => {
                let prefix = self.expect(None, &[Role::Primary])?.prefix();
                self.stop_writers(force).await?;
                let shown = Some(self.snapshot(&prefix)?);
                // It hides nothing, but keeps the clients from resuming at a later owner.
                self.actions.push(Action::RollBack(self.store.catalog().generation()));
                self.mirror()?.set_role(Role::Yielding);
                self.show(Some(Held { shown, ..Held::default() }))?;
            }
            Turn::Take { link, last } => {
                self.expect(Some(link), &[Role::Replica])?;
                if self.shown() != Some(last) {
                    fail!(Conflict, "{this} lacks the primary's last snapshot");
                }
                self.promote()?;
            }
            Turn::Follow { link, theirs } => {
                self.expect(Some(link), &[Role::Yielding])?;
                let last = self.shown().filter(|last| theirs.contains(last));
                self.follow(
                    last.ok_or_else(|| error!(Conflict, "the other end lacks the last snapshot of {this}"))?,
                    &theirs,
                    None,
                )?;
            }
            Turn::Promote => {
                self.expect(None, &[Role::Replica, Role::Yielding])?;
                self.promote()?;
            }
            Turn::Rejoin { theirs, force } => {
                self.expect(None, &[Role::Primary, Role::Yielding])?;
                let ours = BTreeSet::from_iter(self.all_stamped()?.into_iter().map(|found| found.stamp));
                let Some(&common) = theirs.iter().rfind(|stamp| ours.contains(stamp)) else {
                    fail!(
                        Conflict,
                        "the two ends of {this} share no snapshot; delete the one that is not wanted, and it is sent anew"
                    )
                };
                self.stop_writers(force).await?;
                let has_diverged = self.drift(common).await? == Drift::Contents;
                let diverged = has_diverged.then(|| self.snapshot("diverged-")).transpose()?;
                self.roll_back(Some(common))?;
                self.attributes.size_bytes =
                    Attributes::read(&self.find(common).expect("it is ours").attributes)?.size_bytes;
                self.follow(common, &theirs, diverged)?;
            }
        }
        Ok(())
    }
}
