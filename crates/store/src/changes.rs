//! Finds what has been written between two moments, at a cost that follows the change.
//!
//! A key differs at two moments only if it has a version that just one of them sees. A directory notes
//! the newest generation of each leaf, so the leaves that hold no such version are never read.

use crate::catalog::{Dataset, Moment};
use crate::key::{DatasetId, Key};
use crate::store::Store;
use bytes::Bytes;
use std::ops::Range;
use varve_io::Result;

const MOST_VERSIONS: usize = 512;

/// One more than the highest generation in a leaf, or zero if that is not known.
#[derive(Clone, Copy)]
pub(crate) struct Newest(pub u32);

impl Newest {
    pub fn of(generation: u64) -> Self {
        Self(u32::try_from(generation + 1).unwrap_or(0))
    }
}

/// Picks the versions of one dataset that `to` sees, or those that only one of two moments sees.
pub(crate) struct Filter<'a> {
    dataset: &'a Dataset,
    from: Option<Moment>,
    to: Moment,
    /// The two agree on every generation up to this.
    shared: Option<u64>,
}

impl<'a> Filter<'a> {
    pub fn new(dataset: &'a Dataset, from: Option<Moment>, to: Moment) -> Self {
        Self { dataset, from, to, shared: from.map(|from| dataset.shared_past(from, to)) }
    }

    pub fn picks(&self, generation: u64) -> bool {
        self.dataset.sees(self.to, generation)
            != self.from.is_some_and(|from| self.dataset.sees(from, generation))
    }

    pub fn may_pick(&self, Newest(newest): Newest) -> bool {
        newest == 0 || self.shared.is_none_or(|shared| u64::from(newest - 1) > shared)
    }
}

impl Store {
    /// One call takes about this many versions from a layer or a run, and reads this many of a run's pages.
    fn step(&self) -> usize {
        MOST_VERSIONS.min(self.0.resources.tuning.layer_entries.div_ceil(8))
    }

    /// The first ranges of keys from `start` on that may differ at `to` from what they were at `from`, or from
    /// nothing; and where to go on, unless the dataset is done. They are in order, and none overlaps another.
    pub async fn changed_blocks(
        &self,
        start: Key,
        from: Option<Moment>,
        to: Moment,
    ) -> Result<(Vec<Range<Key>>, Option<Key>)> {
        self.check()?;
        Box::pin(self.0.reader().changed_blocks(start, from, to, self.step()))
            .await
            .map_err(|error| self.explain(error))
    }

    /// The same for the keys of rows, between two moments.
    pub async fn changed_rows(
        &self,
        dataset: DatasetId,
        start: &[u8],
        from: Moment,
        to: Moment,
    ) -> Result<(Vec<Bytes>, Option<Vec<u8>>)> {
        self.check()?;
        Box::pin(self.0.reader().changed_rows(dataset, start, from, to, self.step()))
            .await
            .map_err(|error| self.explain(error))
    }

    /// A number that no other store or generation gives for `dataset`, in this cluster or another.
    pub fn unique_number(&self, dataset: DatasetId) -> u64 {
        let parts = [self.0.media.salt, self.catalog().generation, dataset.0.into()];
        let key = blake3::derive_key("varve snapshot", parts.map(u64::to_le_bytes).as_flattened());
        u64::from_le_bytes(*key.first_chunk().expect("a key is longer"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Action, Catalog, Change, Snapshot};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_leaf_that_is_passed_over_has_a_change(steps in prop::collection::vec((0..4u8, 0..99usize), 1..24)) {
            let (mut catalog, id) = (Catalog::default(), DatasetId(1));
            let change = |action| Change { dataset: id.0, action: Some(action) };
            catalog.apply(&change(Action::Create(Dataset::new(id, String::new(), vec![], None))));
            for (step, which) in steps {
                let snapshots = &catalog.datasets[&id].snapshots;
                let action = match (step, snapshots.get(which % snapshots.len().max(1))) {
                    (0, Some(snapshot)) => Action::RollBack(snapshot.generation),
                    (1, Some(snapshot)) => Action::DropSnapshot(snapshot.generation),
                    _ => Action::Snapshot(Snapshot::default()),
                };
                catalog.apply(&change(action));
            }
            let (dataset, mut passed_over) = (&catalog.datasets[&id], 0);
            let moments = catalog.moments(dataset);
            for (from, to) in moments.iter().flat_map(|from| moments.iter().map(move |to| (*from, *to))) {
                let filter = Filter::new(dataset, Some(from), to);
                for newest in (0..=catalog.generation).filter(|newest| !filter.may_pick(Newest::of(*newest))) {
                    prop_assert!((0..=newest).all(|generation| !filter.picks(generation)));
                    passed_over += 1;
                }
            }
            prop_assert!(passed_over > 0);
        }
    }
}
