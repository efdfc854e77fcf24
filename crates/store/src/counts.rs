//! Two running totals for each dataset and snapshot. What they count, the dataset decides. No I/O.
//!
//! Invariant: they change only as frames are applied, and are part of every checkpoint. So
//! transactions add to them without a lock, and they are exact after any takeover.

use crate::catalog::{Action, Change, Moment};
use crate::key::DatasetId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, prost::Message, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Count {
    #[prost(sint64, tag = "1")]
    pub items: i64,
    #[prost(sint64, tag = "2")]
    pub bytes: i64,
}

/// In the journal, what to add to a dataset's totals. In a manifest, the totals at a moment.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Counted {
    #[prost(uint32, tag = "1")]
    pub dataset: u32,
    #[prost(message, required, tag = "2")]
    pub count: Count,
    /// A snapshot's. The present has none.
    #[prost(uint64, optional, tag = "3")]
    pub generation: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Counts(BTreeMap<(u32, Option<u64>), Count>);

impl Counts {
    pub fn get(&self, dataset: DatasetId, moment: Moment) -> Count {
        self.0.get(&(dataset.0, (moment != Moment::NOW).then_some(moment.0))).copied().unwrap_or_default()
    }

    pub fn add(&mut self, &Counted { dataset, count, generation }: &Counted) {
        let total = self.0.entry((dataset, generation)).or_default();
        (total.items, total.bytes) = (total.items + count.items, total.bytes + count.bytes);
    }

    /// Keeps step with a change that the catalog takes in `generation`.
    pub fn follow(&mut self, change: &Change, generation: u64) {
        let (id, now) = (change.dataset, (change.dataset, None));
        let (from, to) = match &change.action {
            Some(Action::Snapshot(_)) => (Some(now), (id, Some(generation))),
            Some(Action::DropSnapshot(generation)) => (None, (id, Some(*generation))),
            Some(Action::RollBack(generation)) => (Some((id, Some(*generation))), now),
            Some(Action::Create(dataset)) => {
                (dataset.parent.map(|parent| (parent.dataset, Some(parent.generation))), now)
            }
            Some(Action::Delete(())) => return self.0.retain(|(dataset, _), _| *dataset != id),
            Some(Action::Rename(_) | Action::SetAttributes(_)) | None => return,
        };
        match from.and_then(|from| self.0.get(&from).copied()) {
            Some(count) => self.0.insert(to, count),
            None => self.0.remove(&to),
        };
    }

    pub fn stored(&self) -> Vec<Counted> {
        self.0.iter().map(|(&(dataset, generation), &count)| Counted { dataset, count, generation }).collect()
    }

    pub fn load(stored: &[Counted]) -> Self {
        let mut counts = Self::default();
        stored.iter().for_each(|counted| counts.add(counted));
        counts
    }
}
