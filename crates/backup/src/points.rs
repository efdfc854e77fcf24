//! A backup's points: what each needs, what a new one goes on from, and which may go. No I/O.

use std::collections::BTreeSet;
use varve_cluster::Retention;
use varve_io::{Result, error, fail};
use varve_stream::Header;

/// A restore applies at most so many streams.
const MOST_CHAIN: usize = 200;
/// Increments that are smaller in all never call for a new full point.
const LEAST_RENEWAL_BYTES: u64 = 64 << 20;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Point {
    /// Random.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// Higher than that of each point before it, whatever the clocks say.
    #[prost(uint64, tag = "2")]
    pub number: u64,
    /// The point that it is an increment on.
    #[prost(fixed64, optional, tag = "3")]
    pub base: Option<u64>,
    #[prost(message, required, tag = "4")]
    pub header: Header,
    #[prost(string, tag = "5")]
    pub tenant: String,
    /// Whether its tenant encrypts.
    #[prost(bool, tag = "6")]
    pub is_encrypted: bool,
    #[prost(uint64, tag = "7")]
    pub packs: u64,
    #[prost(uint64, tag = "8")]
    pub stored_bytes: u64,
    /// The id of the backup that it belongs to.
    #[prost(fixed32, tag = "9")]
    pub backup: u32,
    /// Of the dataset in its cluster.
    #[prost(fixed64, tag = "10")]
    pub identity: u64,
    /// The same for the points of one dataset, through restores too. Another that takes its name gets another.
    #[prost(fixed64, tag = "11")]
    pub lineage: u64,
}

impl Point {
    pub fn name(&self) -> String {
        format!("{:016x}", self.id)
    }

    pub(crate) fn pack_name(&self, number: u64) -> String {
        format!("{}-{number:08}", self.name())
    }
}

#[derive(Default)]
pub struct Points {
    /// Oldest first.
    pub all: Vec<Point>,
    /// The names of the records that cannot be read.
    pub damaged: Vec<String>,
}

impl Points {
    pub fn datasets(&self) -> BTreeSet<&str> {
        self.all.iter().map(|point| point.header.dataset.as_str()).collect()
    }

    pub fn of<'a>(&'a self, dataset: &str) -> Vec<&'a Point> {
        self.all.iter().filter(|point| point.header.dataset == dataset).collect()
    }

    /// The points that restore this one, from the full one on.
    pub fn chain<'a>(&'a self, mut point: &'a Point) -> Result<Vec<&'a Point>> {
        let mut chain = vec![point];
        while let Some(base) = point.base {
            let found = self.all.iter().find(|other| other.id == base && other.number < point.number);
            point = found.ok_or_else(|| {
                error!(Damaged, "it needs the point {base:016x}, which is missing or damaged")
            })?;
            chain.push(point);
        }
        chain.reverse();
        Ok(chain)
    }

    /// The newest point of the dataset, or the one with this name.
    pub fn find(&self, dataset: &str, name: Option<&str>) -> Result<&Point> {
        match self
            .of(dataset)
            .into_iter()
            .rfind(|point| name.is_none_or(|name| name.eq_ignore_ascii_case(&point.name())))
        {
            Some(point) => Ok(point),
            None => fail!(
                NotFound,
                "the backup has no {}point of {dataset:?}; see `varve backup list`",
                if name.is_some() { "such " } else { "" }
            ),
        }
    }

    /// What the next point can be an increment on, if the dataset still `has` that snapshot. Once a chain's
    /// increments outweigh its full point, a new full one costs less than they have, and lets the chain go.
    pub fn base_for(
        &self,
        dataset: &str,
        has: impl Fn(u64) -> bool,
        is_whole: impl Fn(&Point) -> bool,
    ) -> Option<&Point> {
        let last = self.of(dataset).into_iter().rfind(|point| has(point.header.stamp))?;
        let chain = self.chain(last).ok().filter(|chain| chain.iter().all(|point| is_whole(point)))?;
        let added_bytes: u64 = chain[1..].iter().map(|point| point.stored_bytes).sum();
        (chain.len() < MOST_CHAIN && added_bytes <= chain[0].stored_bytes.max(LEAST_RENEWAL_BYTES))
            .then_some(last)
    }

    /// That of the dataset's earlier points, if it is the dataset that they were made of.
    pub fn lineage_of(&self, dataset: &str, identity: u64, has: impl Fn(u64) -> bool) -> Option<u64> {
        let own = self.of(dataset);
        let by_stamp = own.iter().rfind(|point| has(point.header.stamp));
        by_stamp.or(own.iter().rfind(|point| point.identity == identity)).map(|point| point.lineage)
    }

    /// The points in the lineage of `newest` that are not kept, and that no other needs. The newest comes first.
    /// There are none while a record cannot be read, as that may need any.
    pub fn expired(&self, newest: &Point, keep: Retention) -> Vec<Point> {
        let (own, others): (Vec<_>, Vec<_>) =
            self.of(&newest.header.dataset).into_iter().partition(|point| point.lineage == newest.lineage);
        if !self.damaged.is_empty() {
            return vec![];
        }
        let kept = keep.keeps(&Vec::from_iter(own.iter().map(|point| point.header.created_unix)));
        let (mut needed, mut expired) =
            (BTreeSet::from_iter(others.iter().filter_map(|point| point.base)), Vec::new());
        for (at, point) in own.into_iter().enumerate().rev() {
            match kept.contains(&at) || needed.contains(&point.id) {
                true => needed.extend(point.base),
                false => expired.push(point.clone()),
            }
        }
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// A point a day, each full or an increment on the one before.
    fn daily(days: &[(bool, u64)]) -> Points {
        let point = |(id, &(is_full, stored_bytes)): (u64, &(bool, u64))| {
            let header = Header { stamp: id, created_unix: id * 86_400, ..Header::default() };
            Point {
                id,
                number: id,
                base: (!is_full && id > 1).then(|| id - 1),
                header,
                stored_bytes,
                ..Point::default()
            }
        };
        Points { all: (1..).zip(days).map(point).collect(), damaged: vec![] }
    }

    #[test]
    fn a_chain_ends_when_its_increments_outweigh_its_start_or_a_part_is_lost() {
        let base = |days: &[(bool, u64)], lost| {
            daily(days).base_for("", |_| true, |point| point.id != lost).map(|point| point.id)
        };
        let days = [(true, 1 << 30), (false, 1 << 29), (false, 1 << 29), (false, 1)];
        assert_eq!([base(&days[..3], 0), base(&days, 0), base(&days[..3], 2)], [Some(3), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_is_left_can_be_restored_even_if_pruning_stops(
            fulls in prop::collection::vec(prop::bool::weighted(0.3), 1..40), daily_count in 0..6u32, weekly in 0..3u32,
        ) {
            let mut points = daily(&Vec::from_iter(fulls.iter().map(|is_full| (*is_full, 1))));
            for gone in points.expired(&Point::default(),  Retention { daily: daily_count, weekly, ..Retention::default() }) {
                points.all.retain(|point| point.id != gone.id);
                prop_assert!(points.all.iter().all(|point| points.chain(point).is_ok()));
            }
            let newest = (1..=fulls.len() as u64).rev().take(daily_count.max(1) as usize);
            prop_assert!(newest.into_iter().all(|id| points.all.iter().any(|point| point.id == id)));
        }
    }
}
