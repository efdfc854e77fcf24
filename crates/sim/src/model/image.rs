//! What each grain of a volume or a snapshot may hold.
//!
//! Invariant: a version is ruled out only by proof, which is a later write that was acknowledged,
//! or a read that saw another. It stays a right answer for the reads that had begun by then.

use super::grain::Stamp;
use crate::Violation;
use std::ops::Range;

/// Orders the beginnings and ends of requests. No two are at the same tick.
pub type Tick = u64;
const NEVER: Tick = Tick::MAX;

#[derive(Clone, Copy, Debug)]
struct Version {
    stamp: Stamp,
    began: Tick,
    /// Whatever begins after this comes after it.
    ended: Tick,
    ruled_out: Tick,
    /// Its write failed, and the next takeover may yet find it in the journal.
    lurking: bool,
}

impl Version {
    const fn of_old(stamp: Stamp) -> Self {
        Self { stamp, began: 0, ended: 0, ruled_out: NEVER, lurking: false }
    }
}

#[derive(Clone)]
pub struct Image {
    /// A grain with no versions has never been written.
    grains: Vec<Vec<Version>>,
}

impl Image {
    pub fn new(grains: usize) -> Self {
        Self { grains: vec![vec![]; grains] }
    }

    pub fn of(stamps: &[Stamp]) -> Self {
        Self { grains: stamps.iter().map(|stamp| vec![Version::of_old(*stamp)]).collect() }
    }

    pub fn grains(&self) -> usize {
        self.grains.len()
    }

    pub fn grow(&mut self, grains: usize) {
        self.grains.resize(grains, vec![]);
    }

    pub fn begin_write(&mut self, grains: Range<usize>, stamp: Stamp, began: Tick) {
        for versions in &mut self.grains[grains] {
            if versions.is_empty() {
                versions.push(Version::of_old(Stamp::ZERO));
            }
            versions.push(Version { stamp, began, ended: NEVER, ruled_out: NEVER, lurking: false });
        }
    }

    pub fn end_write(&mut self, grains: Range<usize>, during: Range<Tick>, acknowledged: bool) {
        for version in self.grains[grains].iter_mut().flatten() {
            if version.began == during.start {
                version.lurking = !acknowledged && version.ended == NEVER;
                version.ended = version.ended.min(during.end);
            } else if acknowledged && version.ended < during.start {
                version.ruled_out = version.ruled_out.min(during.end);
            }
        }
    }

    /// Checks what a read saw. If it is `binding`, later reads must agree with it.
    pub fn observe(
        &mut self,
        grain: usize,
        seen: Stamp,
        during: Range<Tick>,
        binding: bool,
    ) -> Result<(), Violation> {
        let versions = &mut self.grains[grain];
        if versions.is_empty() && seen == Stamp::ZERO {
            return Ok(());
        }
        let open = |version: &Version| version.ruled_out > during.start;
        let mut matches = versions.iter().filter(|version| open(version) && version.stamp == seen);
        let Some(began) = matches.next().map(|earliest| earliest.began) else {
            let allowed: Vec<_> =
                versions.iter().filter(|version| open(version)).map(|it| it.stamp.0).collect();
            return Err(format!(
                "grain {grain} holds write {}, and may only hold one of {allowed:?}",
                seen.0
            ));
        };
        let certain = matches.next().is_none();
        for version in versions.iter_mut().filter(|_| binding) {
            if version.stamp != seen {
                if version.ended < began || (version.ended < during.start && !version.lurking) {
                    version.ruled_out = version.ruled_out.min(during.end);
                }
            } else if certain && version.began == began {
                (version.ended, version.lurking) = (version.ended.min(during.end), false);
            }
        }
        Ok(())
    }

    /// What a snapshot that was taken at some moment `during` this time may hold.
    pub fn frozen(&self, during: Range<Tick>) -> Self {
        let freeze = |versions: &Vec<Version>| {
            let possible = versions.iter().filter(|it| it.began < during.end && it.ruled_out > during.start);
            possible.map(|version| Version::of_old(version.stamp)).collect()
        };
        Self { grains: self.grains.iter().map(freeze).collect() }
    }

    /// The process has died, so the next takeover decides every write that is in doubt.
    pub fn crash(&mut self, now: Tick) {
        for version in self.grains.iter_mut().flatten() {
            (version.ended, version.lurking) = (version.ended.min(now), false);
        }
    }

    /// No read is under way.
    pub fn forget_ruled_out(&mut self) {
        self.grains.iter_mut().for_each(|versions| versions.retain(|version| version.ruled_out == NEVER));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sees(image: &mut Image, stamp: u32, during: Range<Tick>) -> bool {
        image.observe(0, Stamp(stamp), during, true).is_ok()
    }

    fn writing() -> Image {
        let mut image = Image::new(1);
        image.begin_write(0..1, Stamp(1), 2);
        image
    }

    #[test]
    fn an_acknowledged_write_hides_the_old_bytes_from_later_reads_only() {
        let mut image = writing();
        image.end_write(0..1, 2..4, true);
        assert!(sees(&mut image, 0, 3..5));
        assert!(!sees(&mut image, 0, 6..7) && !sees(&mut image, 9, 6..7));
        assert!(sees(&mut image, 1, 6..7));
    }

    #[test]
    fn the_first_read_after_a_crash_decides() {
        for seen in [0, 1] {
            let mut image = writing();
            image.crash(3);
            assert!(sees(&mut image, seen, 4..5));
            assert!(!sees(&mut image, 1 - seen, 6..7));
        }
    }

    #[test]
    fn a_failed_write_may_appear_late_and_then_stays() {
        let mut image = writing();
        image.end_write(0..1, 2..3, false);
        assert!(sees(&mut image, 0, 4..5) && sees(&mut image, 1, 6..7));
        assert!(!sees(&mut image, 0, 8..9));
    }

    #[test]
    fn a_snapshot_never_changes() {
        let mut snapshot = writing().frozen(3..4);
        assert!(!sees(&mut writing().frozen(0..1), 1, 5..6));
        assert!(sees(&mut snapshot, 0, 5..6));
        assert!(!sees(&mut snapshot, 1, 7..8));
    }
}
