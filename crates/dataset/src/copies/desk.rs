//! One change to a dataset's copy state while it is being decided. It lands as one transaction.

use super::state::{Held, Stamped, check_imported, stamped};
use crate::attributes::{Attributes, Kind};
use crate::directory::named;
use crate::manage::{self, check_not_moving, evict};
use std::rc::Rc;
use varve_io::{Result, breathe, error};
use varve_store::{Action, Count, Dataset, Key, Moment, Snapshot, Store, Transaction};

/// A share keeps its clients' leases and locks under keys that start so. They are not its contents.
const SHARES_OWN_ROWS: &[u8] = &[0; 5];

pub struct Desk<'a> {
    pub store: &'a Store,
    /// As it was at the start.
    pub dataset: Rc<Dataset>,
    pub attributes: Attributes,
    pub count: Option<Count>,
    pub actions: Vec<Action>,
}

#[derive(PartialEq, PartialOrd)]
pub enum Drift {
    None,
    /// Only what clients leave behind by being there.
    Traces,
    Contents,
}

impl<'a> Desk<'a> {
    pub fn open(store: &'a Store, name: &str) -> Result<Self> {
        let dataset = named(store, None, name)?;
        Ok(Self {
            store,
            attributes: Attributes::read(&dataset.attributes)?,
            dataset,
            count: None,
            actions: vec![],
        })
    }

    /// Returns the dataset as it is afterwards, or as it was if it is gone.
    pub async fn close(mut self) -> Result<Rc<Dataset>> {
        let (store, id, attributes) = (self.store, self.dataset.id(), self.attributes.bytes());
        if !self.actions.is_empty() {
            check_not_moving(store, &self.dataset)?;
        }
        if self.attributes != Attributes::read(&self.dataset.attributes)? {
            self.actions.push(Action::SetAttributes(attributes));
        }
        if !self.actions.is_empty() {
            let counted =
                self.count.into_iter().fold(Transaction::default(), |all, count| all.count(id, count));
            // A full pool must not stop a promotion, or a stream from being undone.
            let all = self.actions.into_iter().fold(counted, |all, action| all.change(id, action));
            store.commit(all.freeing_space(), None).await?;
        }
        Ok(store.catalog().get(id).cloned().unwrap_or(self.dataset))
    }

    pub fn find(&self, stamp: u64) -> Option<&Snapshot> {
        stamped(&self.dataset, &self.attributes, stamp)
    }

    pub fn moment(&self, stamp: u64) -> Result<Moment> {
        let found = self.find(stamp).map(|snapshot| Moment(snapshot.generation));
        found
            .ok_or_else(|| error!(NotFound, "a snapshot of {} has been deleted meanwhile", self.dataset.name))
    }

    pub fn all_stamped(&self) -> Result<Vec<Stamped>> {
        self.dataset.snapshots.iter().map(|snapshot| Stamped::of(&self.attributes, snapshot)).collect()
    }

    /// Takes a snapshot whose name starts so, and returns its stamp.
    pub fn snapshot(&mut self, prefix: &str) -> Result<u64> {
        let now = self.store.unix_seconds();
        let mut names = (now..).map(|number| format!("{prefix}{number}"));
        let name = names.find(|name| self.dataset.snapshot(name).is_none()).expect("there is no end to them");
        let action = manage::snapshot(self.store, &self.dataset, &mut self.attributes, (name, now), None)?;
        let Action::Snapshot(snapshot) = &action else { unreachable!("it has just been made") };
        let stamp = Stamped::of(&self.attributes, snapshot)?.stamp;
        self.actions.push(action);
        Ok(stamp)
    }

    pub fn delete(&mut self) -> Result<()> {
        self.actions.push(Action::Delete(()));
        evict(self.store, &self.dataset, true, |_| true)
    }

    pub fn drop_snapshot(&mut self, moment: Moment) -> Result<()> {
        evict(self.store, &self.dataset, true, |session| session.moment == moment)?;
        self.actions.push(Action::DropSnapshot(moment.0));
        Ok(())
    }

    /// Ends the sessions that can write, and lets what they have queued land or fail.
    pub async fn stop_writers(&self, force: bool) -> Result<()> {
        check_imported(&self.dataset.name, &self.attributes)?;
        check_not_moving(self.store, &self.dataset)?;
        evict(self.store, &self.dataset, force || self.attributes.kind() != Kind::Volume, |session| {
            session.moment == Moment::NOW
        })?;
        self.store.barrier().await
    }

    /// Clients are to see other contents, so whatever has been cached of the old ones is void.
    pub fn show(&mut self, held: Option<Held>) -> Result<()> {
        (self.attributes.held, self.attributes.rollbacks) =
            (held.map(Box::new), self.attributes.rollbacks + 1);
        evict(self.store, &self.dataset, true, |_| self.attributes.kind() != Kind::Volume)
    }

    /// Drops what has arrived of a stream.
    pub fn undo_partial(&mut self) -> Result<()> {
        if let Some(held) = self.attributes.held.as_mut().filter(|held| held.partial.is_some()) {
            held.partial = None;
            let shown = held.shown;
            self.roll_back(shown)?;
        }
        Ok(())
    }

    /// Without a stamp it empties a dataset that [`Held::is_new`]. That has nothing in the first generation,
    /// as this is done before anything is written to it, and raises the generation.
    pub fn roll_back(&mut self, stamp: Option<u64>) -> Result<()> {
        let to = stamp.map_or(Ok(Moment(0)), |stamp| self.moment(stamp))?;
        self.actions.push(Action::RollBack(to.0));
        Ok(())
    }

    /// How the present differs from a snapshot.
    pub async fn drift(&self, stamp: u64) -> Result<Drift> {
        let (id, from, mut drift) = (self.dataset.id(), self.moment(stamp)?, Drift::None);
        if self
            .find(stamp)
            .map(|found| Attributes::read(&found.attributes))
            .transpose()?
            .is_some_and(|then| then.size_bytes != self.attributes.size_bytes)
        {
            return Ok(Drift::Contents);
        }
        let (mut next_block, mut next_row) = (Some(Key::all_of(id).start), Some(Vec::new()));
        while let Some(start) = next_block {
            let ranges;
            (ranges, next_block) = self.store.changed_blocks(start, Some(from), Moment::NOW).await?;
            if !ranges.is_empty() {
                return Ok(Drift::Contents);
            }
            breathe().await;
        }
        while let Some(start) = next_row {
            let keys;
            (keys, next_row) = self.store.changed_rows(id, &start, from, Moment::NOW).await?;
            for key in keys {
                if self.attributes.kind() != Kind::Share || !key.starts_with(SHARES_OWN_ROWS) {
                    return Ok(Drift::Contents);
                }
                drift = Drift::Traces;
            }
            breathe().await;
        }
        Ok(drift)
    }
}
