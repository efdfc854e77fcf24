//! Sets of bytes in a file. No I/O.

/// The first and last byte of each run, in order. No two runs touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn of(first: u64, last: u64) -> Self {
        Self(vec![(first, last)])
    }

    pub fn runs(&self) -> &[(u64, u64)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, first: u64, last: u64) {
        let start = self.0.partition_point(|run| run.1.saturating_add(1) < first);
        let end = self.0.partition_point(|run| run.0 <= last.saturating_add(1));
        let joined =
            self.0[start..end].iter().fold((first, last), |all, run| (all.0.min(run.0), all.1.max(run.1)));
        self.0.splice(start..end, [joined]);
    }

    pub fn remove(&mut self, first: u64, last: u64) {
        let start = self.0.partition_point(|run| run.1 < first);
        let end = self.0.partition_point(|run| run.0 <= last);
        let cut = &self.0[start..end];
        let before = cut.first().filter(|run| run.0 < first).map(|run| (run.0, first - 1));
        let after = cut.last().filter(|run| run.1 > last).map(|run| (last + 1, run.1));
        self.0.splice(start..end, before.into_iter().chain(after));
    }
}
