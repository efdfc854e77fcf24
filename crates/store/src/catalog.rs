//! A store's datasets, with their snapshots and ancestry. No I/O.
//!
//! Every write is stamped with the store's generation, which each snapshot and rollback raises. A
//! snapshot is the generation at which it was taken, a rollback hides a range of generations, and a
//! clone reads through to its parent at a generation. So none of them touches any data.

use crate::key::DatasetId;
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::sabotage::{Fault, broken};

/// Which state of a dataset to read: a snapshot's generation, or the present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub const NOW: Self = Self(u64::MAX);
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Dataset {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    /// Whatever its kind of dataset wants kept.
    #[prost(bytes = "vec", tag = "3")]
    pub attributes: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    pub parent: Option<Parent>,
    /// Oldest first.
    #[prost(message, repeated, tag = "5")]
    pub snapshots: Vec<Snapshot>,
    #[prost(message, repeated, tag = "6")]
    pub(crate) rollbacks: Vec<Skip>,
    /// It is still here only because clones read through to it.
    #[prost(bool, tag = "7")]
    pub(crate) deleted: bool,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Parent {
    #[prost(uint32, tag = "1")]
    pub store: u32,
    #[prost(uint32, tag = "2")]
    pub dataset: u32,
    #[prost(uint64, tag = "3")]
    pub generation: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Snapshot {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub generation: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub attributes: Vec<u8>,
}

/// Moments after `at` see what `to` saw, and nothing between the two.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Skip {
    #[prost(uint64, tag = "1")]
    to: u64,
    #[prost(uint64, tag = "2")]
    at: u64,
}

impl Dataset {
    pub fn new(id: DatasetId, name: String, attributes: Vec<u8>, parent: Option<Parent>) -> Self {
        Self { id: id.0, name, attributes, parent, ..Self::default() }
    }

    pub fn id(&self) -> DatasetId {
        DatasetId(self.id)
    }

    pub fn snapshot(&self, name: &str) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.name == name)
    }

    /// Changes with each rollback.
    pub fn last_rollback(&self) -> Option<u64> {
        self.rollbacks.last().map(|skip| skip.at)
    }

    /// A generation up to which both moments see the same.
    pub(crate) fn shared_past(&self, Moment(one): Moment, Moment(other): Moment) -> u64 {
        let between = self.rollbacks.iter().rev().filter(|skip| skip.at < one.max(other));
        between
            .fold(one.min(other), |shared, skip| if skip.at >= shared { shared.min(skip.to) } else { shared })
    }

    /// Whether what was written in `generation` is in the past of `moment`.
    pub(crate) fn sees(&self, Moment(mut moment): Moment, generation: u64) -> bool {
        for skip in self.rollbacks.iter().rev() {
            if skip.at < moment {
                if generation > skip.at {
                    break;
                }
                moment = skip.to;
            }
        }
        generation <= moment
    }
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Action {
    /// Its id must be [`Catalog::next_id`].
    #[prost(message, tag = "2")]
    Create(Dataset),
    #[prost(string, tag = "3")]
    Rename(String),
    #[prost(bytes, tag = "4")]
    SetAttributes(Vec<u8>),
    /// Takes its snapshots with it.
    #[prost(message, tag = "5")]
    Delete(()),
    /// The store fills in the generation.
    #[prost(message, tag = "6")]
    Snapshot(Snapshot),
    #[prost(uint64, tag = "7")]
    DropSnapshot(u64),
    /// To a snapshot's generation.
    #[prost(uint64, tag = "8")]
    RollBack(u64),
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Change {
    #[prost(uint32, tag = "1")]
    pub dataset: u32,
    #[prost(oneof = "Action", tags = "2, 3, 4, 5, 6, 7, 8")]
    pub action: Option<Action>,
}

#[derive(Clone)]
pub struct Catalog {
    pub(crate) datasets: BTreeMap<DatasetId, Rc<Dataset>>,
    pub(crate) generation: u64,
    pub(crate) last_id: u32,
}

impl Default for Catalog {
    fn default() -> Self {
        Self { datasets: [(DatasetId::OWN, Rc::default())].into(), generation: 0, last_id: 0 }
    }
}

impl Catalog {
    pub fn get(&self, id: DatasetId) -> Option<&Rc<Dataset>> {
        self.datasets.get(&id).filter(|dataset| !dataset.deleted)
    }

    pub fn all(&self) -> impl Iterator<Item = &Rc<Dataset>> {
        self.datasets.values().filter(|dataset| !dataset.deleted && dataset.id() != DatasetId::OWN)
    }

    pub fn named(&self, name: &str) -> Option<&Rc<Dataset>> {
        self.all().find(|dataset| dataset.name == name)
    }

    /// That of the next snapshot.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn next_id(&self) -> DatasetId {
        DatasetId(self.last_id + 1)
    }

    /// A dataset, then all that it reads through to, each with the moment at which it is read.
    pub fn lineage(&self, id: DatasetId, moment: Moment) -> impl Iterator<Item = (&Dataset, Moment)> {
        let find = |id, moment| self.datasets.get(&id).map(|dataset| (&**dataset, moment));
        std::iter::successors(find(id, moment), move |(child, _)| {
            child.parent.and_then(|parent| find(DatasetId(parent.dataset), Moment(parent.generation)))
        })
    }

    /// Every moment at which something can still read the dataset, latest first.
    pub(crate) fn moments(&self, dataset: &Dataset) -> Vec<Moment> {
        let parents = self.datasets.values().filter_map(|child| child.parent);
        let clones = parents.filter(|parent| parent.dataset == dataset.id).map(|parent| parent.generation);
        let snapshots = dataset.snapshots.iter().filter(|_| !broken(Fault::FreeVisibleBlocks));
        let mut moments: Vec<_> =
            snapshots.map(|snapshot| snapshot.generation).chain(clones).map(Moment).collect();
        moments.extend((!dataset.deleted).then_some(Moment::NOW));
        moments.sort_unstable_by(|a, b| b.cmp(a));
        moments.dedup();
        moments
    }

    /// Returns the datasets that may now hold blocks which nothing sees.
    pub(crate) fn apply(&mut self, change: &Change) -> Vec<DatasetId> {
        let id = DatasetId(change.dataset);
        let Some(action) = &change.action else { return vec![] };
        if let Action::Create(dataset) = action {
            self.last_id = id.0;
            self.datasets.insert(id, Rc::new(dataset.clone()));
        }
        let Some(mut dataset) = self.get(id).map(|dataset| Dataset::clone(dataset)) else { return vec![] };
        let mut released = vec![];
        match action {
            Action::Create(_) => {}
            Action::Rename(name) => dataset.name.clone_from(name),
            Action::SetAttributes(attributes) => dataset.attributes.clone_from(attributes),
            Action::Snapshot(snapshot) => {
                dataset.snapshots.push(Snapshot { generation: self.generation, ..snapshot.clone() });
                self.generation += 1;
            }
            Action::DropSnapshot(generation) => {
                dataset.snapshots.retain(|snapshot| snapshot.generation != *generation);
                released.push(id);
            }
            Action::RollBack(to) => {
                // A skip matters only to moments after it, and the present is about to jump over some.
                let latest = self.moments(&dataset).into_iter().find(|moment| *moment != Moment::NOW);
                dataset.rollbacks.retain(|skip| skip.at < latest.map_or(0, |moment| moment.0).max(*to));
                dataset.rollbacks.push(Skip { to: *to, at: self.generation });
                self.generation += 1;
                released.push(id);
            }
            Action::Delete(()) => {
                (dataset.deleted, dataset.snapshots) = (true, vec![]);
                released.extend(self.lineage(id, Moment::NOW).map(|(dataset, _)| dataset.id()));
            }
        }
        self.datasets.insert(id, Rc::new(dataset));
        for id in &released {
            if self.moments(&self.datasets[id]).is_empty() {
                self.datasets.remove(id);
            }
        }
        released
    }
}
