//! Clients: their requests, and the check of each answer against the model.
//!
//! Invariant: the model hears of a write before the node does, and of its end before any other
//! request begins.

use super::{Check, Life};
use crate::model::grain::{self, GRAINS_PER_BLOCK, Stamp, length_of, offset_of};
use crate::model::{Command, Tick, volume_of};
use crate::{Verbosity, ensure};
use futures_util::future::try_join_all;
use std::ops::Range;
use varve_io::{Error, ErrorKind};
use varve_volume::Volume;

/// Images larger than this are checked only in part after a crash.
const SMALL_GRAINS: usize = 512 * GRAINS_PER_BLOCK;
const SWEEP_GRAINS: usize = 64 * GRAINS_PER_BLOCK;

/// Volumes and snapshots that add up to less than this fit in any healthy pool.
const ROOMY_BYTES: u64 = 3 << 20;

pub struct Session {
    pub name: String,
    pub grains: usize,
    volume: Volume,
}

impl Life<'_> {
    fn tick(&self) -> Tick {
        self.model.borrow_mut().tick()
    }

    fn next_stamp(&self) -> Stamp {
        let stamp = Stamp(self.next_number());
        if self.config.tenancy { crate::tenancy::vary(stamp, &self.dice) } else { stamp }
    }

    /// `None` if it fails, and may.
    pub(super) async fn attach(&self, name: &str, grains: usize) -> Check<Option<Session>> {
        let client = self.dice.one_of(&self.clients);
        let attach = async {
            let target = varve_volume::find(&client, name).await?;
            Ok::<_, Error>((target.size_bytes, Volume::attach(&client, &target).await?))
        };
        match attach.await {
            Ok((size_bytes, volume)) => {
                ensure!(
                    size_bytes == offset_of(grains),
                    "{name} has {size_bytes} bytes, not {}",
                    offset_of(grains)
                );
                Ok(Some(Session { name: name.to_owned(), grains, volume }))
            }
            Err(error) => {
                ensure!(!self.within_budget(), "{name} cannot be attached: {error}");
                self.count("attaches that failed");
                Ok(None)
            }
        }
    }

    pub(super) async fn session(&self, name: &str) -> Check<Option<Session>> {
        let grains = self.model.borrow_mut().image(name).grains();
        self.attach(name, grains).await
    }

    /// Whether the command under way ends this session.
    fn is_evicted(&self, session: &Session, error: &Error) -> bool {
        let model = self.model.borrow();
        let pending = model.pending.as_ref().filter(|pending| pending.volume == volume_of(&session.name));
        let evicts = pending.is_some_and(|pending| match &pending.command {
            Command::Delete => true,
            Command::RollBack { .. } => session.name == pending.volume,
            Command::DeleteSnapshot { name } => session.name == format!("{}@{name}", pending.volume),
            _ => false,
        });
        evicts && error.kind == ErrorKind::Conflict
    }

    /// Writes, or with [`Stamp::ZERO`] zeroes. Returns the kind of an error that is allowed.
    pub(super) async fn write(
        &self,
        session: &Session,
        grains: Range<usize>,
        stamp: Stamp,
    ) -> Check<Option<ErrorKind>> {
        let (began, name, offset) = (self.tick(), &session.name, offset_of(grains.start));
        self.machine.say(Verbosity::Requests, &format!("  #{began} {name}: write {} to {grains:?}", stamp.0));
        self.model.borrow_mut().image(name).begin_write(grains.clone(), stamp, began);
        let outcome = match stamp {
            Stamp::ZERO => session.volume.zero(offset, length_of(&grains)).await,
            _ => session.volume.write(offset, grain::encode(stamp, grains.clone())).await,
        };
        let ended = self.tick();
        self.machine.say(Verbosity::Requests, &format!("  #{began} {outcome:?}"));
        self.model.borrow_mut().image(name).end_write(grains.clone(), began..ended, outcome.is_ok());
        let Err(error) = outcome else {
            self.count("writes acknowledged");
            return Ok(None);
        };
        let whole_blocks =
            grains.start.is_multiple_of(GRAINS_PER_BLOCK) && grains.end.is_multiple_of(GRAINS_PER_BLOCK);
        // Trimming what a snapshot holds only makes the index larger.
        let is_held = self.model.borrow().names().iter().any(|other| other.starts_with(&format!("{name}@")));
        let frees = stamp == Stamp::ZERO && whole_blocks && !is_held;
        let allowed = self.is_evicted(session, &error) || self.may_refuse(&error, frees);
        ensure!(allowed, "#{began}, a write of {} to {grains:?} of {name}, fails: {error}", stamp.0);
        self.count(if error.kind == ErrorKind::NoSpace {
            "writes refused for space"
        } else {
            "writes that failed"
        });
        Ok(Some(error.kind))
    }

    /// Whether a change may fail like this. One that `frees` space has a reserve of its own.
    pub(super) fn may_refuse(&self, error: &Error, frees: bool) -> bool {
        match error.kind {
            _ if !self.within_budget() => true,
            ErrorKind::NoSpace => {
                !self.harm.borrow().tainted.is_empty()
                    || (!frees && self.model.borrow().sizes().values().sum::<u64>() >= ROOMY_BYTES)
            }
            ErrorKind::Unavailable => !self.surely_writable(),
            _ => false,
        }
    }

    /// What a read returns, or `None` if it fails, and may.
    pub(super) async fn fetch(&self, session: &Session, grains: Range<usize>) -> Check<Option<Vec<Stamp>>> {
        let about = |what| format!("a read of {grains:?} of {}: {what}", session.name);
        match session.volume.read(offset_of(grains.start), length_of(&grains) as u32).await {
            Ok(payload) => grain::decode(&payload.concat(), grains.clone()).map(Some).map_err(about),
            Err(error) => self.excuse_read(session, &error).map(|()| None).map_err(about),
        }
    }

    fn excuse_read(&self, session: &Session, error: &Error) -> Check {
        ensure!(!self.within_budget() || self.is_evicted(session, error), "it fails: {error}");
        self.count("reads that failed");
        Ok(())
    }

    /// Runs a request that says what some grains hold, and checks that.
    async fn observe(
        &self,
        session: &Session,
        look: impl Future<Output = Check<Vec<(usize, Stamp)>>>,
    ) -> Check {
        let (began, name) = (self.tick(), &session.name);
        let binding = self.settled.get() || name.contains('@');
        let seen = look.await?;
        self.machine.say(
            Verbosity::Requests,
            &format!("  #{began} {name}: saw {} grains from {:?}", seen.len(), seen.first()),
        );
        let (ended, mut model) = (self.tick(), self.model.borrow_mut());
        let image = model.image(name);
        self.machine.count("grains checked", seen.len() as u64);
        let checked = seen
            .into_iter()
            .try_for_each(|(grain, stamp)| image.observe(grain, stamp, began..ended, binding));
        checked.map_err(|what| format!("#{began}, a read of {name}: {what}"))
    }

    pub(super) async fn read(&self, session: &Session, grains: Range<usize>) -> Check {
        let look = async {
            Ok(grains.clone().zip(self.fetch(session, grains.clone()).await?.unwrap_or_default()).collect())
        };
        self.observe(session, look).await
    }

    /// A hole must be zeros.
    async fn extents(&self, session: &Session, grains: Range<usize>) -> Check {
        let look = async {
            let (mut offset, mut grains, mut zeros) = (offset_of(grains.start), grains.clone(), Vec::new());
            let extents = match session.volume.extents(offset, length_of(&grains)).await {
                Ok(extents) => extents,
                Err(error) => return self.excuse_read(session, &error).map(|()| zeros),
            };
            for extent in extents {
                offset += extent.length_bytes;
                while !grains.is_empty() && offset_of(grains.start) < offset {
                    zeros.extend(extent.hole.then_some((grains.start, Stamp::ZERO)));
                    grains.start += 1;
                }
            }
            ensure!(offset == offset_of(grains.end), "the extents of {} end at {offset}", session.name);
            Ok(zeros)
        };
        self.observe(session, look).await
    }

    /// Some grains near `focus`, so that requests overlap. Most ranges are whole blocks.
    fn draw_range(&self, session: &Session, focus: usize, most_blocks: usize) -> Range<usize> {
        let dice = &self.dice;
        let unit = if dice.percent(75) { GRAINS_PER_BLOCK } else { 1 };
        let units = session.grains / unit;
        let start = if dice.percent(30) {
            (focus % session.grains / unit + dice.below(6)) % units
        } else {
            dice.below(units)
        };
        let end = (start + dice.scaled(most_blocks * GRAINS_PER_BLOCK / unit)).min(units);
        start * unit..end * unit
    }

    pub(super) async fn open_sessions(&self) -> Check<Vec<Session>> {
        let (volumes, names) = (self.model.borrow().volumes(), self.model.borrow().names());
        let mut sessions = Vec::new();
        for _ in 0..self.dice.within(1..=5) {
            if let Some(name) = self.dice.pick(if self.dice.percent(75) { &volumes } else { &names }) {
                sessions.extend(self.session(name).await?);
            }
        }
        Ok(sessions)
    }

    /// Many requests at once, on all the sessions.
    pub(super) async fn traffic(&self, sessions: &[Session]) -> Check {
        let dice = &self.dice;
        let (depth, focus, most_blocks) = (dice.scaled(12), dice.below(1 << 20), dice.one_of(&[1, 2, 4, 24]));
        let requests = dice.within(4..=80).div_ceil(depth);
        let client = async |_| {
            for _ in 0..requests {
                let Some(session) = dice.pick(sessions) else { break };
                let (grains, writable) =
                    (self.draw_range(session, focus, most_blocks), !session.name.contains('@'));
                match dice.below(100) {
                    ..60 if writable => _ = self.write(session, grains, self.next_stamp()).await?,
                    60..68 if writable => {
                        self.write(session, self.draw_range(session, focus, 40), Stamp::ZERO).await?;
                    }
                    ..94 => self.read(session, grains).await?,
                    _ => self.extents(session, self.draw_range(session, focus, 200)).await?,
                }
                if dice.percent(10) {
                    tokio::time::sleep(dice.millis(1..=20)).await;
                }
            }
            Ok(())
        };
        try_join_all((0..depth).map(client)).await.map(drop)
    }

    /// Checks the catalog, and reads every volume. Unless `thorough`, it only samples snapshots and
    /// large volumes.
    pub(super) async fn check_all(&self, thorough: bool) -> Check {
        self.check_catalog().await?;
        let names = self.model.borrow().names();
        for name in names {
            let Some(session) = self.session(&name).await? else { continue };
            let whole = thorough || (session.grains <= SMALL_GRAINS && !name.contains('@'));
            for start in (0..session.grains).step_by(SWEEP_GRAINS).filter(|_| whole || self.dice.percent(15))
            {
                self.read(&session, start..session.grains.min(start + SWEEP_GRAINS)).await?;
            }
        }
        Ok(())
    }
}
