//! What passes over trees and buckets share: their terms, their pace and their report.

use serde::Serialize;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use varve_io::{Result, fail};

/// A report keeps this many. All are told as they are found.
const MOST_FINDINGS: usize = 1000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// Compare all contents, whatever sizes and times say.
    pub verify: bool,
    /// Take a copy that was not filled from this source.
    pub overwrite: bool,
    /// Of reading the source.
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trouble {
    /// It could not be read, or not be written.
    Failed,
    /// It changed while it was read. A later pass takes it up again.
    Changing,
    /// The copy cannot hold it.
    LeftOut,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub trouble: Trouble,
    /// Within the source. Bytes that are not UTF-8 are written `\xNN`.
    pub path: String,
    pub message: String,
}

/// It counts names of files of all kinds, or objects.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub examined: u64,
    /// Made anew, or changed in any way.
    pub copied: u64,
    pub removed: u64,
    /// Those among the copied whose size and time gave no sign that their contents differed.
    pub mended: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub failed: u64,
    pub changing: u64,
    pub left_out: u64,
    /// All was compared, and no difference is left.
    pub verified: bool,
    pub findings: Vec<Finding>,
}

pub struct Pass {
    pub terms: Terms,
    report: Mutex<Report>,
    /// When the bytes that have been read so far are paid for.
    paid: Mutex<Instant>,
    tell: fn(&Finding),
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Pass {
    pub fn new(terms: Terms, tell: fn(&Finding)) -> Self {
        Self { terms, report: Mutex::default(), paid: Mutex::new(Instant::now()), tell }
    }

    /// What has been examined, and the bytes that have been read.
    pub fn progress(&self) -> (u64, u64) {
        let report = lock(&self.report);
        (report.examined, report.read_bytes)
    }

    /// For a pass that has run to its end.
    pub(crate) fn report(&self) -> Report {
        let report = lock(&self.report).clone();
        let is_clean = report.failed + report.changing + report.left_out == 0;
        Report { verified: self.terms.verify && is_clean, ..report }
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Report)) {
        change(&mut lock(&self.report));
    }

    pub(crate) fn find(&self, trouble: Trouble, path: String, message: impl ToString) {
        let finding = Finding { trouble, path, message: message.to_string() };
        (self.tell)(&finding);
        let report = &mut *lock(&self.report);
        *match trouble {
            Trouble::Failed => &mut report.failed,
            Trouble::Changing => &mut report.changing,
            Trouble::LeftOut => &mut report.left_out,
        } += 1;
        if report.findings.len() < MOST_FINDINGS {
            report.findings.push(finding);
        }
    }

    /// Counts bytes that were read from the source, and says how long to rest for them.
    pub(crate) fn pace(&self, bytes: usize) -> Duration {
        self.count(|report| report.read_bytes += bytes as u64);
        let Some(rate) = self.terms.bytes_per_second else { return Duration::ZERO };
        let (mut paid, now) = (lock(&self.paid), Instant::now());
        *paid = now.max(*paid) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        *paid - now
    }

    /// A pass removes what the source lacks, so the wrong pair would lose data.
    pub(crate) fn admit(&self, source: &Side, copy: &Side, filled_from: Option<&str>) -> Result<()> {
        if copy.is_empty {
            return Ok(());
        }
        let (source_name, name) = (&source.name, &copy.name);
        if source.is_empty {
            fail!(
                Conflict,
                "{source_name} is empty and {name} is not, so nothing was changed; is the source mounted, and rightly named?"
            );
        }
        if filled_from != Some(source_name) && !self.terms.overwrite {
            let past = filled_from
                .map_or("no import filled it".to_owned(), |from| format!("it was filled from {from}"));
            fail!(
                Conflict,
                "{name} is not empty, and {past}; choose another name, or add --overwrite to make it equal to \
                 {source_name} and lose all else in it"
            );
        }
        Ok(())
    }
}

pub(crate) struct Side {
    pub name: String,
    pub is_empty: bool,
}

/// Why one file or object was not brought over.
pub(crate) enum Setback {
    Here(Trouble, String),
    /// The others would fare no better.
    Fatal(varve_io::Error),
}

pub(crate) type Step<T> = std::result::Result<T, Setback>;

impl Setback {
    pub fn failed(message: impl ToString) -> Self {
        Self::Here(Trouble::Failed, message.to_string())
    }

    pub fn changing() -> Self {
        Self::Here(Trouble::Changing, "it changed while it was read".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_share_one_rate() {
        let pass = Pass::new(Terms { bytes_per_second: Some(1), ..Terms::default() }, |_| {});
        let (first, second) = (pass.pace(10_000), pass.pace(10_000));
        assert_eq!(first.as_secs(), 10_000);
        assert!((19_000..=20_000).contains(&second.as_secs()));
    }

    #[test]
    fn findings_beyond_the_limit_are_still_counted() {
        let pass = Pass::new(Terms { verify: true, ..Terms::default() }, |_| {});
        assert!(pass.report().verified);
        (0..=MOST_FINDINGS).for_each(|_| pass.find(Trouble::LeftOut, String::new(), ""));
        let report = pass.report();
        assert_eq!((report.left_out, report.findings.len(), report.verified), (1001, 1000, false));
    }
}
