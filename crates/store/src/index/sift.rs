//! Decides which versions of one key something can still see. No I/O.

use crate::catalog::{Catalog, Dataset, Moment};
use crate::key::DatasetId;
use std::rc::Rc;

/// What one generation wrote under a key.
pub trait Version: Clone {
    fn dataset(&self) -> DatasetId;
    fn generation(&self) -> u64;
    /// It only hides older versions.
    fn is_hole(&self) -> bool;
}

/// The moments at which one dataset can be read.
#[derive(Default)]
struct Readers {
    id: Option<DatasetId>,
    dataset: Option<Rc<Dataset>>,
    /// In a chain each moment is in the past of the one before it. Only a rollback starts another.
    chains: Vec<Vec<Moment>>,
}

impl Readers {
    fn new(catalog: &Catalog, id: DatasetId) -> Self {
        let dataset = catalog.datasets.get(&id).cloned();
        let chains = dataset.as_ref().map_or(vec![], |dataset| {
            let moments = catalog.moments(dataset);
            moments.chunk_by(|later, earlier| dataset.sees(*later, earlier.0)).map(<[_]>::to_vec).collect()
        });
        Self { id: Some(id), dataset, chains }
    }
}

pub struct Sieve {
    catalog: Rc<Catalog>,
    /// No older run lies beneath, so a hole hides nothing unless the dataset is a clone.
    bottom: bool,
    readers: Readers,
    /// For each version of the last stack, whether some moment sees it.
    pub seen: Vec<bool>,
}

impl Sieve {
    pub fn new(catalog: Rc<Catalog>, bottom: bool) -> Self {
        Self { catalog, bottom, readers: Readers::default(), seen: vec![] }
    }

    /// Keeps, for each moment at which the dataset can be read, the newest version that it sees.
    /// `stack` is newest first. Returns how many versions it has looked at.
    #[inline]
    pub fn sift<V: Version>(&mut self, stack: &[V], kept: &mut Vec<V>) -> usize {
        let id = stack[0].dataset();
        if self.readers.id != Some(id) {
            self.readers = Readers::new(&self.catalog, id);
        }
        let Readers { dataset, chains, .. } = &self.readers;
        let sees =
            |moment, version: &V| dataset.as_ref().is_some_and(|set| set.sees(moment, version.generation()));
        self.seen.clear();
        self.seen.resize(stack.len(), false);
        for chain in chains {
            // One pass serves a whole chain, and moments that see the same version are passed over.
            let mut moments = &chain[..];
            for (version, seen) in stack.iter().zip(&mut self.seen) {
                let Some(moment) = moments.first() else { break };
                if sees(*moment, version) {
                    *seen = true;
                    moments = &moments[moments.partition_point(|moment| moment.0 >= version.generation())..];
                }
            }
        }
        kept.clear();
        for (version, _) in stack.iter().zip(&self.seen).filter(|(_, seen)| **seen) {
            // A hole adds nothing to a hole that lies next in its own past.
            if version.is_hole() {
                while kept
                    .pop_if(|newer| newer.is_hole() && sees(Moment(newer.generation()), version))
                    .is_some()
                {}
            }
            kept.push(version.clone());
        }
        if self.bottom && dataset.as_ref().is_none_or(|dataset| dataset.parent.is_none()) {
            while kept.pop_if(|version| version.is_hole()).is_some() {}
        }
        stack.len() * chains.len().max(1)
    }
}
