//! The end of a run: once the faults stop, the node must be as good as new.
//!
//! It becomes protected, still holds every byte after a restart, takes writes, and gives back its
//! space when all is deleted. Only damage to every drive at once excuses it, from all but the check
//! that no read is wrong.

use super::start::Stage;
use super::{Check, Exit, Life};
use crate::ensure;
use crate::model::Command;
use crate::model::grain::{GRAINS_PER_BLOCK, Stamp};
use std::time::Duration;
use varve_node::{DriveSpec, Progress};

/// Longer than the node ever waits before it tries a drive or a segment again.
const PATIENCE: Duration = Duration::from_secs(700);
/// Long enough for an idle store to merge, clean and seal.
const TIDYING: Duration = Duration::from_secs(33);
/// On each copy, an empty store keeps a manifest in an open metadata segment, whose piece may have
/// doubled to 128 KiB, and up to two extents of journal.
const EMPTY_STORE_BYTES: u64 = (128 + 32) << 10;

impl Life<'_> {
    pub(super) async fn finale(&self) -> Check<Exit> {
        self.machine.call_off_crash();
        let before = self.report().await?.counters;
        if self.stage.get() == Stage::Closing {
            self.say("finale: empty the pool");
            self.check_all(true).await?;
            self.delete_all().await?;
            self.check_writes().await?;
            self.delete_all().await?;
            return self.check_empty().await.map(|()| Exit::Finished);
        }
        self.say("finale: heal");
        let mut healing = self.heal(Duration::from_secs(10)).await?;
        let mut excused = self.harm.borrow().ruined;
        if healing.is_err() && !excused {
            if self.config.fills {
                // A full pool has no room for repairs.
                self.check_all(true).await?;
                self.add_room().await;
            }
            healing = self.heal(PATIENCE).await?;
            excused = healing.is_err() && self.harm.borrow().ruined;
        }
        if excused {
            return self.check_all(true).await.map(|()| Exit::Finished);
        }
        healing.map_err(|report| format!("the node does not become whole: {report:?}"))?;
        self.count_upkeep(&before).await?;
        self.stage.set(Stage::Closing);
        if self.dice.percent(50) {
            self.node.stop().await;
        }
        Ok(Exit::Restart)
    }

    async fn add_room(&self) {
        // The default pool may first use new drives to gain copies.
        for _ in 0..self.config.drives + if self.config.default_pool { 4 } else { 0 } {
            let spec = DriveSpec { path: self.plug_new_disk(), ..Default::default() };
            let outcome = self.node.add_drive(spec, Progress::default()).await;
            self.say(&format!("add a drive for room: {outcome:?}"));
        }
    }

    /// Repeats a command that the cluster state's last mishaps make fail.
    async fn insist(&self, volume: &str, command: Command, exists: bool) -> Check {
        for _ in 0..10 {
            self.command(volume.to_owned(), command.clone(), async { Ok(()) }).await?;
            self.check_catalog().await?;
            if self.model.borrow().images.contains_key(volume) == exists {
                return Ok(());
            }
        }
        Err(format!("{command:?} of {volume} keeps failing"))
    }

    async fn delete_all(&self) -> Check {
        ensure!(self.model.borrow().pending.is_none(), "a healed pool leaves a command in doubt");
        let volumes = self.model.borrow().volumes();
        for volume in volumes {
            self.insist(&volume, Command::Delete, false).await?;
        }
        Ok(())
    }

    async fn check_writes(&self) -> Check {
        let grains = 64 * GRAINS_PER_BLOCK;
        self.insist("last", Command::Create { grains }, true).await?;
        let session = self.session("last").await?.ok_or("a new volume cannot be attached")?;
        let refusal = self.write(&session, 0..grains, Stamp(self.next_number())).await?;
        ensure!(refusal.is_none(), "an emptied pool refuses a write: {refusal:?}");
        self.read(&session, 0..grains).await
    }

    async fn check_empty(&self) -> Check {
        // Deduplication first forgets its fingerprints, and the store is idle only after that.
        tokio::time::sleep(TIDYING * if self.config.tenancy { 2 } else { 1 }).await;
        let report = self.report().await?;
        let copies = report.pools.iter().find(|pool| pool.name == self.pool()).map_or(0, |pool| pool.copies);
        let most_bytes = self.node.cores().routes().len() as u64 * u64::from(copies) * EMPTY_STORE_BYTES;
        let stored_bytes: u64 = report.pools.iter().map(|pool| pool.stored_bytes).sum();
        ensure!(report.protected, "an empty node is not protected: {report:?}");
        ensure!(stored_bytes == 0 && report.raw_used_bytes <= most_bytes, "space has leaked: {report:?}");
        self.check_objects_are_gone().await?;
        self.count("runs that ended empty");
        Ok(())
    }
}
