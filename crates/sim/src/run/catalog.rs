//! Commands on volumes and snapshots, and the check of the catalog against the model.
//!
//! Invariant: a command that was cut off, or failed with `Unavailable`, took effect whole or not at
//! all. Which of the two is asked only after a barrier in every store has made the answer final.

use super::faults::state_ails;
use super::{Check, Life};
use crate::ensure;
use crate::model::grain::{GRAINS_PER_BLOCK, offset_of};
use crate::model::{Command, Image, Pending, Sizes, Tick};
use varve_io::{ErrorKind, Result};

const MOST_VOLUMES: usize = 5;
const MOST_IMAGES: usize = 12;

impl Life<'_> {
    /// One of a few, so that names are used again.
    pub(super) fn free_name(&self) -> String {
        let model = self.model.borrow();
        let names = (0..2 * MOST_VOLUMES).map(|number| format!("v{number}"));
        let free = self.dice.pick(names.filter(|name| !model.images.contains_key(name)));
        free.unwrap_or_else(|| format!("w{}", self.next_number()))
    }

    pub(super) fn draw_command(&self) -> (String, Command) {
        let (dice, model) = (&self.dice, self.model.borrow());
        let (volumes, names) = (model.volumes(), model.names());
        let create =
            || (self.free_name(), Command::Create { grains: dice.within(4..=160) * GRAINS_PER_BLOCK });
        let Some(volume) = dice.pick(volumes.iter().cloned()) else { return create() };
        let snapshot = dice.pick(names.iter().filter_map(|name| name.split_once('@')));
        let snapshot = snapshot.map(|(volume, name)| (volume.to_owned(), name.to_owned()));
        let room = names.len() < MOST_IMAGES;
        match (dice.below(100), snapshot) {
            (..14, Some((volume, from))) if room && volumes.len() < MOST_VOLUMES => {
                (volume, Command::Clone { from, name: self.free_name() })
            }
            (14..28, Some((volume, to))) => (volume, Command::RollBack { to }),
            (28..40, Some((volume, name))) => (volume, Command::DeleteSnapshot { name }),
            (40..52, _) if room && volumes.len() < MOST_VOLUMES => create(),
            (52..57, _) => (volume, Command::Rename { to: self.free_name() }),
            (57..62, _) => {
                let grains = model.images[&volume].grains() + dice.scaled(100);
                (volume, Command::Grow { grains })
            }
            (..94, _) if room => (volume, Command::Snapshot { name: format!("s{}", self.next_number()) }),
            _ => (volume, Command::Delete),
        }
    }

    /// Runs a command beside `others`. The model changes only once they have ended too.
    pub(super) async fn command(
        &self,
        volume: String,
        command: Command,
        others: impl Future<Output = Check>,
    ) -> Check {
        if self.model.borrow().pending.is_some() {
            return others.await;
        }
        // A crash before the others end must not put an acknowledged command in doubt.
        let acknowledge = async {
            tokio::time::sleep(self.dice.millis(0..=20)).await;
            self.say(&format!("{volume}: {command:?}"));
            let began = self.model.borrow_mut().tick();
            let pending =
                Pending { volume: volume.clone(), command: command.clone(), during: began..Tick::MAX };
            self.model.borrow_mut().pending = Some(pending);
            let outcome = self.send(&volume, &command).await;
            let ended = self.model.borrow_mut().tick();
            self.say(&format!("{volume}: {outcome:?}"));
            if let (Ok(()), Some(pending)) = (&outcome, &mut self.model.borrow_mut().pending) {
                pending.during.end = ended;
            }
            Ok(outcome)
        };
        match futures_util::future::try_join(acknowledge, others).await?.0 {
            Ok(()) => {
                self.count("commands done");
                self.model.borrow_mut().apply();
            }
            Err(error) => {
                let frees = matches!(
                    command,
                    Command::Delete | Command::DeleteSnapshot { .. } | Command::RollBack { .. }
                );
                let allowed = self.may_refuse(&error, frees) || state_ails(&error.message);
                ensure!(allowed, "{command:?} of {volume} fails: {error}");
                if error.kind == ErrorKind::NoSpace {
                    self.model.borrow_mut().pending = None;
                }
            }
        }
        Ok(())
    }

    async fn send(&self, volume: &str, command: &Command) -> Result<()> {
        let node = &self.node;
        let shown = match command {
            Command::Delete => return node.delete_volume(volume, true, true).await,
            Command::Create { grains } => {
                node.create_volume(volume, offset_of(*grains), Some(self.pool()), None).await
            }
            Command::Grow { grains } => node.grow_volume(volume, offset_of(*grains)).await,
            Command::Rename { to } => node.rename_volume(volume, to).await,
            Command::Snapshot { name } => node.create_snapshot(volume, name).await,
            Command::DeleteSnapshot { name } => node.delete_snapshot(volume, name).await,
            Command::RollBack { to } => node.rollback(volume, to, true).await,
            Command::Clone { from, name } => node.clone_snapshot(volume, from, name).await,
        };
        shown.map(drop)
    }

    /// `None` if some store is offline, and may be.
    async fn listing(&self) -> Check<Option<Sizes>> {
        let volumes =
            self.node.volumes().await.map_err(|error| format!("the volumes cannot be listed: {error}"))?;
        let offline: Vec<_> = self.report().await?.pools.into_iter().flat_map(|pool| pool.offline).collect();
        if !offline.is_empty() || volumes.iter().any(|volume| !volume.online) {
            self.count("stores found offline");
            return Ok(None);
        }
        let mut sizes = Sizes::new();
        for volume in volumes {
            sizes.extend(
                volume.snapshots.iter().map(|it| (format!("{}@{}", volume.name, it.name), it.size_bytes)),
            );
            ensure!(
                sizes.insert(volume.name.clone(), volume.size_bytes).is_none(),
                "two volumes are {}",
                volume.name
            );
        }
        Ok(Some(sizes))
    }

    async fn barrier(&self) -> bool {
        for (store, core) in self.node.cores().routes() {
            if async { self.clients[core].owned(store)?.barrier().await }.await.is_err() {
                return false;
            }
        }
        true
    }

    /// Settles the command in doubt if it can, and checks the names and sizes of all that exists.
    pub(super) async fn check_catalog(&self) -> Check {
        self.await_stores().await?;
        let acknowledged = self.model.borrow().pending.as_ref().is_some_and(|it| it.during.end != Tick::MAX);
        if acknowledged {
            self.model.borrow_mut().apply();
        }
        let pending = self.model.borrow().pending.clone();
        if pending.is_some() && !(self.listing().await?.is_some() && self.barrier().await) {
            return Ok(());
        }
        let Some(found) = self.listing().await? else { return Ok(()) };
        if let Some(pending) = pending {
            return self.settle(&pending, &found).await;
        }
        let expected = self.model.borrow().sizes();
        ensure!(found == expected, "the catalog is {found:?}, and should be {expected:?}");
        Ok(())
    }

    async fn settle(&self, pending: &Pending, found: &Sizes) -> Check {
        let mut fates = vec![self.model.borrow().clone(); 2];
        fates[0].pending = None;
        fates[1].apply();
        fates.retain(|fate| fate.sizes() == *found);
        ensure!(!fates.is_empty(), "the catalog is {found:?}, whether or not {pending:?} took effect");
        if fates.len() == 2 {
            // Only the contents can tell whether a rollback took effect.
            let (name, grains) = (&pending.volume, fates[0].image(&pending.volume).grains());
            let Some(session) = self.attach(name, grains).await? else { return Ok(()) };
            let Some(stamps) = self.fetch(&session, 0..grains).await? else { return Ok(()) };
            fates.retain_mut(|fate| {
                let during = fate.tick()..fate.tick();
                let image = fate.image(name);
                stamps
                    .iter()
                    .enumerate()
                    .all(|(grain, seen)| image.observe(grain, *seen, during.clone(), false).is_ok())
            });
            ensure!(!fates.is_empty(), "{name} is neither as it was before {pending:?} nor as it is after");
            *fates[0].image(name) = Image::of(&stamps);
        }
        self.count("commands settled after doubt");
        self.model.replace(fates.swap_remove(0));
        Ok(())
    }
}
