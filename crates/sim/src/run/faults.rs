//! Chooses faults, and keeps count of the harm that they may have done.
//!
//! Invariants:
//! - A disk is tainted from its first fault until the operator has healed the pool.
//! - Within the budget, fewer disks are tainted than the pool has copies.
//! - Beyond it, any number of disks may fail, but only loudly, and silent damage strikes only when
//!   the journal is empty. The last frames, silently damaged on every copy that can be read, would
//!   look like a torn tail; with those kept out, wrong bytes are never excused.

use super::start::Stage;
use super::{Life, World};
use crate::{Ailment, Damage, DiskId};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;
use varve_cluster::Mishap;

const UNTIL_CURED: Duration = Duration::from_secs(1 << 30);

#[derive(Default)]
pub struct Harm {
    pub tainted: BTreeSet<DiskId>,
    /// Disks that were pulled out, and where they go back.
    pub absent: BTreeMap<PathBuf, DiskId>,
    /// Every copy of something may have been destroyed.
    pub ruined: bool,
    /// The paths of drives that the node remembers, and is not draining.
    pub members: Vec<PathBuf>,
}

/// Whether the cluster state's own mishaps explain an error.
pub fn state_ails(message: &str) -> bool {
    message.contains("the cluster state did not answer")
}

impl World {
    /// Whether the pool owes an answer to every read.
    pub(super) fn within_budget(&self) -> bool {
        let harm = self.harm.borrow();
        !harm.ruined && harm.tainted.len() <= self.config.budget()
    }

    /// Whether the untainted drives alone meet the pool's minimum.
    pub(super) fn surely_writable(&self) -> bool {
        let copies = if self.config.default_pool { 3 } else { self.config.copies };
        let tainted = self.harm.borrow().tainted.len();
        let has_spares = self.config.tiering.is_none() && tainted + copies - 1 <= self.config.drives;
        self.within_budget() && (tainted == 0 || has_spares) && !self.machine.objects_are_away()
    }

    pub(super) fn plug_new_disk(&self) -> PathBuf {
        let path = PathBuf::from(format!("/dev/sim{}", self.next_number()));
        self.machine.plug(&path, self.new_disk());
        path
    }

    fn new_disk(&self) -> DiskId {
        let mib = 8 + self.dice.within(0..=self.config.extra_mib) as u64;
        let disk = self.machine.new_disk(mib << 20, self.dice.one_of(&[512, 4096]));
        if self.is_spinning(self.machine.plugged().len()) {
            self.machine.set_spinning(disk);
        }
        disk
    }

    /// Taints a disk, if the budget has room for it.
    fn victim(&self) -> Option<(PathBuf, DiskId)> {
        let tainted = &mut self.harm.borrow_mut().tainted;
        let room = self.config.beyond_budget || tainted.len() < self.config.budget();
        let (path, disk) = self
            .dice
            .pick(self.machine.plugged().into_iter().filter(|(_, disk)| room || tainted.contains(disk)))?;
        tainted.insert(disk);
        Some((path, disk))
    }

    pub(super) fn inject_fault(&self) {
        let dice = &self.dice;
        if self.cause_outage() {
            return;
        }
        if dice.percent(15) {
            for _ in 0..dice.scaled(30) {
                self.state.borrow().plan(dice.one_of(&[Mishap::RequestLost, Mishap::ReplyLost]));
            }
            self.say("the cluster state will lose some requests and replies");
            self.count("faults: cluster state");
        } else if let Some((_, disk)) = self.victim() {
            if dice.percent(30) { self.damage(disk) } else { self.afflict(disk) }
        }
    }

    fn afflict(&self, disk: DiskId) {
        let (dice, silent) = (&self.dice, usize::from(!self.config.beyond_budget));
        let stalls = [Ailment::Stalls(Duration::from_secs(dice.one_of(&[1, 7, 40])))];
        let (path, ailments): (_, &[_]) = dice.weighted(&[
            (2, ("faults: read errors", &[Ailment::ReadErrors][..])),
            (2, ("faults: write errors", &[Ailment::WriteErrors])),
            (2, ("faults: dead drive", &[Ailment::ReadErrors, Ailment::WriteErrors])),
            (1, ("faults: host full", &[Ailment::HostFull])),
            (2, ("faults: stalls", &stalls)),
            (1, ("faults: hang", &[Ailment::Hangs])),
            (silent, ("faults: flipped reads", &[Ailment::FlippedReads])),
            (silent, ("faults: flipped writes", &[Ailment::FlippedWrites])),
            (2 * silent, ("faults: lost writes", &[Ailment::LostWrites])),
            (2 * silent, ("faults: misplaced writes", &[Ailment::MisplacedWrites])),
        ]);
        let percent = dice.one_of(&[2, 10, 50, 100]);
        let passing = ailments == [Ailment::Hangs] || ailments == stalls || dice.percent(60);
        let lasting =
            if passing { Duration::from_millis(10 * dice.scaled(6000) as u64) } else { UNTIL_CURED };
        self.say(&format!("{disk}: {ailments:?} in {percent}% for {lasting:?}"));
        self.count(path);
        ailments.iter().for_each(|ailment| self.machine.afflict(disk, *ailment, percent, lasting));
    }

    fn damage(&self, disk: DiskId) {
        let silent = usize::from(!self.config.beyond_budget);
        let damage = self.dice.weighted(&[
            (1, Damage::Unreadable),
            (silent, Damage::FlippedBit),
            (silent, Damage::Garbage),
        ]);
        let (count, recent) = (self.dice.scaled(2000), self.dice.percent(40));
        self.say(&format!("{disk}: {damage:?} in {count} sectors, recent {recent}"));
        self.count(if damage == Damage::Unreadable { "faults: bad sectors" } else { "faults: decay" });
        self.machine.damage(disk, damage, count, recent);
    }

    /// What may happen between two processes.
    pub(super) fn tamper_while_down(&self) {
        let (dice, members) = (&self.dice, std::mem::take(&mut self.harm.borrow_mut().members));
        if self.episodes_left.get() == 0 || self.stage.get() == Stage::New || self.config.faults == 0 {
            return;
        }
        if dice.percent(15)
            && let (Some(a), Some(b)) = (dice.pick(&members), dice.pick(&members))
            && let (Some(at_a), Some(at_b)) = (self.machine.at(a), self.machine.at(b))
        {
            self.say(&format!("{at_a} and {at_b} swap paths"));
            self.count("faults: swapped paths");
            self.machine.plug(a, at_b);
            self.machine.plug(b, at_a);
        }
        if dice.percent(25) {
            for (path, disk) in std::mem::take(&mut self.harm.borrow_mut().absent) {
                self.say(&format!("{disk} is put back"));
                self.machine.plug(&path, disk);
            }
        }
        if dice.percent(self.config.faults) {
            self.inject_fault();
        }
        if dice.percent(self.config.faults)
            && let Some((path, disk)) = self.victim()
        {
            if self.config.beyond_budget || dice.percent(60) {
                self.say(&format!("{disk} is pulled out"));
                self.count("faults: absent drive");
                self.machine.unplug(&path);
                self.harm.borrow_mut().absent.insert(path, disk);
            } else {
                let blank = self.new_disk();
                self.say(&format!("{disk} is swapped for the blank {blank}"));
                self.count("faults: swapped for a blank");
                self.machine.plug(&path, blank);
            }
        }
        if !self.config.beyond_budget && dice.percent(10) {
            self.say("the cluster state is lost");
            self.stage.set(Stage::StateLost);
        }
    }
}

impl Life<'_> {
    /// Damages every disk. A scrub has just emptied the journal, and no request has come since.
    pub(super) fn ruin(&self) {
        self.harm.borrow_mut().ruined = true;
        self.count("faults: damage on every drive");
        let (damage, count) =
            (self.dice.one_of(&[Damage::FlippedBit, Damage::Garbage]), self.dice.scaled(300));
        self.say(&format!("every disk: {damage:?} in {count} sectors"));
        for disk in self.machine.plugged().into_values() {
            self.machine.damage(disk, damage, count, false);
        }
    }
}
