//! An episode: clients at work while one thing happens, and perhaps a fault or a crash as well.
//!
//! Invariant: between episodes no request is under way, and no session is open.

use super::{Check, Exit, Life};
use crate::ensure;
use crate::model::Command;
use crate::model::grain::{GRAINS_PER_BLOCK, Stamp};
use crate::tenancy::Retuning;
use futures_util::future::{try_join, try_join_all};
use std::time::Duration;
use tokio::time::sleep;
use varve_io::ErrorKind;
use varve_node::{Counters, DriveState};

const BALLAST: &str = "ballast";

#[derive(Clone, Copy, Debug)]
enum Plot {
    Traffic,
    Command,
    Idle,
    Scrub,
    Heal,
    ChangeDrives,
    Fill,
    Reform,
    Retune,
    Stop,
}

impl Life<'_> {
    fn draw_plot(&self) -> Plot {
        let config = &self.config;
        if self.model.borrow().images.is_empty() {
            return Plot::Command;
        }
        let harmed = !self.harm.borrow().tainted.is_empty();
        self.dice.weighted(&[
            (25, Plot::Traffic),
            (40, Plot::Command),
            (8, Plot::Idle),
            (3, Plot::Scrub),
            (if harmed { 15 } else { 1 }, Plot::Heal),
            (config.drive_changes, Plot::ChangeDrives),
            (if config.fills { 15 } else { 0 }, Plot::Fill),
            (3, Plot::Stop),
            (if config.tiering.is_some() { 35 } else { 0 }, Plot::Reform),
            (if config.tenancy { 20 } else { 0 }, Plot::Retune),
        ])
    }

    pub(super) async fn episode(&self) -> Check<Option<Exit>> {
        let (dice, before) = (&self.dice, self.note_members().await?);
        if self.model.borrow().pending.is_some() {
            self.check_catalog().await?;
        }
        let plot = self.draw_plot();
        self.say(&format!("episode: {plot:?}"));
        self.doing.set(match plot {
            Plot::Heal | Plot::ChangeDrives | Plot::Scrub => "crashes in a repair",
            Plot::Reform => "crashes in a move between tiers",
            Plot::Retune => "crashes while data is brought into line",
            _ => "crashes in service",
        });
        let (crash, by_clock) = (dice.percent(self.config.crashes), dice.percent(20));
        if crash && !by_clock {
            self.machine
                .crash_after(dice.within(1..=dice.one_of(&[20, 100, 300]) * self.config.copies) as u64);
        }
        let fault = async {
            if dice.percent(self.config.faults) && !matches!(plot, Plot::Heal) {
                sleep(dice.millis(0..=40)).await;
                self.inject_fault();
            }
            if crash && by_clock {
                sleep(dice.millis(0..=100)).await;
                self.machine.crash::<()>().await;
            }
            Ok(())
        };
        try_join(self.play(plot), fault).await?;
        self.model.borrow_mut().rest();
        self.count_upkeep(&before).await?;
        if matches!(plot, Plot::Stop) {
            self.count("clean stops");
            self.node.stop().await;
            return Ok(Some(Exit::Restart));
        }
        Ok(None)
    }

    async fn note_members(&self) -> Check<Counters> {
        let report = self.report().await?;
        let members = report.drives.into_iter().filter(|drive| drive.state == DriveState::Up);
        self.harm.borrow_mut().members = members.map(|drive| drive.path).collect();
        Ok(report.counters)
    }

    pub(super) async fn count_upkeep(&self, before: &Counters) -> Check {
        let after = self.report().await?.counters;
        self.machine.count("cleaned bytes", after.cleaned_bytes.saturating_sub(before.cleaned_bytes));
        self.machine.count("rebuilt bytes", after.rebuilt_bytes.saturating_sub(before.rebuilt_bytes));
        self.machine.count("index cache misses", after.index_cache_misses - before.index_cache_misses);
        Ok(())
    }

    async fn play(&self, plot: Plot) -> Check {
        let dice = &self.dice;
        if let Plot::Fill = plot {
            return self.fill().await;
        }
        if let Plot::Reform = plot {
            self.reform().await?;
        }
        let sessions = self.open_sessions().await?;
        let traffic = self.traffic(&sessions);
        match plot {
            Plot::Traffic | Plot::Stop | Plot::Fill => traffic.await,
            Plot::Command => {
                let (volume, command) = self.draw_command();
                self.command(volume, command, traffic).await
            }
            Plot::Idle => {
                traffic.await?;
                sleep(dice.one_of(&[2, 2, 12, 30]) * Duration::from_secs(1) + dice.millis(0..=600)).await;
                self.traffic(&sessions).await
            }
            Plot::Reform | Plot::Retune => {
                try_join(self.retune(matches!(plot, Plot::Retune)), traffic).await?;
                if dice.percent(self.config.crashes) {
                    self.machine.crash_after(dice.scaled(200 * self.config.drives) as u64);
                }
                self.let_age().await?;
                self.traffic(&sessions).await
            }
            Plot::Scrub => {
                self.node.start_scrub().await;
                traffic.await
            }
            Plot::ChangeDrives => try_join(self.change_drives(), traffic).await.map(drop),
            Plot::Heal => {
                let healed = try_join(self.heal(Duration::from_secs(60)), traffic).await?.0.is_ok();
                if healed && self.config.beyond_budget && dice.percent(40) && self.scrub().await?.is_ok() {
                    self.ruin();
                }
                Ok(())
            }
        }
    }

    /// It may fail, as the cluster state and the stores may.
    async fn retune(&self, is_wanted: bool) -> Check {
        if is_wanted && self.dice.percent(60) {
            let retuning = Retuning::draw(&self.dice);
            self.say(&format!("{retuning:?}"));
            let outcome = retuning.send(&self.node).await.inspect(|()| self.count("changes to the tenant"));
            self.say(&format!("{outcome:?}"));
        }
        let volume = is_wanted.then(|| self.dice.pick(self.model.borrow().volumes())).flatten();
        if let Some(volume) = volume
            && let Ok(usage) = self.node.usage(&volume).await
        {
            ensure!(usage.physical_bytes <= usage.logical_bytes, "{volume} has {usage:?}");
            self.machine.count("bytes saved by compression", usage.saved.compression_bytes);
            self.machine.count("bytes saved by deduplication", usage.saved.dedupe_bytes);
        }
        Ok(())
    }

    /// Writes a volume as large as the pool until there is no room, and then trims some of it.
    async fn fill(&self) -> Check {
        let dice = &self.dice;
        if !self.model.borrow().images.contains_key(BALLAST) {
            let blocks = self.config.drives * ((8 + self.config.extra_mib) << 8)
                / self.config.tiering.map_or(self.config.copies, |_| 1);
            let create = Command::Create { grains: blocks * GRAINS_PER_BLOCK };
            self.command(BALLAST.to_owned(), create, async { Ok(()) }).await?;
        }
        if !self.model.borrow().names().iter().any(|name| name == BALLAST) {
            return Ok(());
        }
        let Some(session) = self.session(BALLAST).await? else { return Ok(()) };
        let (step, depth) = (dice.one_of(&[8, 32]) * GRAINS_PER_BLOCK, dice.within(1..=4));
        let part = |start: usize| start..session.grains.min(start + step);
        let stream = async |first: usize| {
            for start in (first * step..session.grains).step_by(step * depth) {
                let stamp = Stamp(self.next_number());
                let stamp = if self.config.tenancy && dice.percent(90) { stamp.noisy() } else { stamp };
                if let Some(refusal) = self.write(&session, part(start), stamp).await? {
                    return Check::Ok(refusal == ErrorKind::NoSpace);
                }
            }
            Ok(false)
        };
        if try_join_all((0..depth).map(stream)).await?.contains(&true) {
            self.count("pools filled");
            self.check_full().await?;
        }
        let sessions = self.open_sessions().await?;
        self.traffic(&sessions).await?;
        let share = dice.one_of(&[0, 10, 50]);
        for start in (0..session.grains).step_by(step).filter(|_| dice.percent(share)) {
            let grains = part(start + dice.below(4) * GRAINS_PER_BLOCK);
            if !grains.is_empty() && self.write(&session, grains, Stamp::ZERO).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// A healthy pool refuses writes only when it holds a fair share of what it could.
    async fn check_full(&self) -> Check {
        let report = self.report().await?;
        let healthy = self.harm.borrow().tainted.is_empty()
            && self.within_budget()
            && report.drives.iter().all(|drive| drive.state == DriveState::Up);
        for pool in report.pools.iter().filter(|pool| healthy && pool.name == self.pool()) {
            let held_bytes = pool.stored_bytes + report.counters.index_bytes;
            ensure!(
                held_bytes >= pool.nominal_bytes / 2,
                "the pool refuses writes while half empty: {pool:?}"
            );
        }
        Ok(())
    }
}
