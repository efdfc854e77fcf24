//! When a bucket's rules let objects go. No I/O.

use crate::object::{Object, Tag};
use std::time::Duration;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Rule {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub enabled: bool,
    #[prost(string, tag = "3")]
    pub prefix: String,
    /// An object must have them all.
    #[prost(message, repeated, tag = "4")]
    pub tags: Vec<Tag>,
    #[prost(uint64, optional, tag = "5")]
    pub larger_than_bytes: Option<u64>,
    #[prost(uint64, optional, tag = "6")]
    pub smaller_than_bytes: Option<u64>,
    /// For the current version.
    #[prost(uint32, optional, tag = "7")]
    pub expire_days: Option<u32>,
    #[prost(uint64, optional, tag = "8")]
    pub expire_date_unix: Option<u64>,
    /// A delete marker goes as soon as no version is left beneath it.
    #[prost(bool, tag = "9")]
    pub expire_markers: bool,
    /// Counted from when a newer version came.
    #[prost(uint32, optional, tag = "10")]
    pub noncurrent_days: Option<u32>,
    /// So many noncurrent versions stay whatever their age.
    #[prost(uint32, tag = "11")]
    pub kept_noncurrent: u32,
    #[prost(uint32, optional, tag = "12")]
    pub abort_upload_days: Option<u32>,
}

/// The first midnight that is at least `days` after `since_ms`.
fn after(since_ms: u64, days: u32, day: Duration) -> u64 {
    let day_ms = (day.as_millis() as u64).max(1);
    (since_ms.div_ceil(day_ms) + u64::from(days)).saturating_mul(day_ms)
}

impl Rule {
    fn covers(&self, name: &str, object: &Object) -> bool {
        self.enabled
            && name.starts_with(&self.prefix)
            && self.tags.iter().all(|tag| object.description.tags.contains(tag))
            && self.larger_than_bytes.is_none_or(|bytes| object.size_bytes > bytes)
            && self.smaller_than_bytes.is_none_or(|bytes| object.size_bytes < bytes)
    }

    /// When it lets a current version go, or a marker that has nothing beneath it.
    pub fn expiry_ms(&self, name: &str, object: &Object, day: Duration) -> Option<u64> {
        let by_age = self.expire_days.map(|days| after(object.modified_ms, days, day));
        let due = by_age.or(self.expire_date_unix.map(|date| date.saturating_mul(1000)));
        (object.is_marker && self.expire_markers).then_some(0).or(due).filter(|_| self.covers(name, object))
    }

    /// When it ends an upload that has not been completed.
    pub fn abort_ms(&self, name: &str, upload: &Object, day: Duration) -> Option<u64> {
        let days = self.abort_upload_days.filter(|_| self.enabled && name.starts_with(&self.prefix))?;
        Some(after(upload.modified_ms, days, day))
    }

    /// For a version that was replaced at `since_ms`, and has `newer` noncurrent ones above it.
    pub(crate) fn noncurrent_ms(
        &self,
        name: &str,
        object: &Object,
        (since_ms, newer): (u64, u32),
        day: Duration,
    ) -> Option<u64> {
        let days =
            self.noncurrent_days.filter(|_| newer >= self.kept_noncurrent && self.covers(name, object))?;
        Some(after(since_ms, days, day))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(1);

    #[test]
    fn a_rule_lets_go_at_the_next_midnight_and_only_what_it_covers() {
        let rule = Rule {
            enabled: true,
            prefix: "log/".into(),
            expire_days: Some(3),
            smaller_than_bytes: Some(10),
            ..Rule::default()
        };
        let object = Object { modified_ms: 1001, size_bytes: 9, ..Object::default() };
        assert_eq!(rule.expiry_ms("log/a", &object, DAY), Some(5000));
        assert_eq!(rule.expiry_ms("logs", &object, DAY), None);
        assert_eq!(rule.expiry_ms("log/a", &Object { size_bytes: 10, ..object.clone() }, DAY), None);
        assert_eq!(
            Rule { tags: vec![Tag::default()], ..rule.clone() }.expiry_ms("log/a", &object, DAY),
            None
        );
        assert_eq!(Rule { enabled: false, ..rule }.expiry_ms("log/a", &object, DAY), None);
    }

    #[test]
    fn the_newest_noncurrent_versions_stay() {
        let rule = Rule { enabled: true, noncurrent_days: Some(1), kept_noncurrent: 2, ..Rule::default() };
        let due = |newer| rule.noncurrent_ms("a", &Object::default(), (7000, newer), DAY);
        assert_eq!([due(1), due(2)], [None, Some(8000)]);
    }
}
