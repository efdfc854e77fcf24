//! Brings one object into line.
//!
//! Invariant: an object appears in the copy whole or not at all, with the ETag of the version that all
//! its bytes were read from.

use super::address::component;
use super::listing::{Listed, key_in};
use super::object::{Object, PIECE_BYTES, Reader, SOURCE_ETAG, Tags, etag_of};
use super::server::{Answer, Answered, Ask, REQUEST_TIME, Refusal, persist};
use super::xml::field;
use super::{Run, WORKERS};
use crate::pass::{Setback, Step, Trouble};
use std::ops::{Range, RangeInclusive};
use std::time::Duration;
use varve_io::error;

/// S3's limits. One put takes as much as a part.
const PART_BYTES: RangeInclusive<u64> = 5 << 20..=5 << 30;
const MOST_PARTS: u64 = 10_000;
const USUAL_PART_BYTES: u64 = 64 << 20;
/// Signatures fail where clocks differ by more.
const SKEW_SECONDS: i64 = 15 * 60;
/// An upload that is slower than this is given up.
const LEAST_BYTES_PER_SECOND: u64 = 64 << 10;

fn of_source(refusal: Refusal) -> Setback {
    match refusal.status {
        0 => Setback::Fatal(error!(Unavailable, "{}", refusal.message)),
        404 | 412 | 416 => Setback::changing(),
        _ => Setback::failed(format!("it cannot be read: {}", refusal.message)),
    }
}

fn of_copy(refusal: Refusal) -> Setback {
    match refusal.status {
        0 | 503 => Setback::Fatal(error!(Unavailable, "{}", refusal.message)),
        403 => Setback::Fatal(error!(Conflict, "{}; has another import begun?", refusal.message)),
        507 => Setback::Fatal(error!(NoSpace, "{}", refusal.message)),
        _ => Setback::failed(format!("in the copy: {}", refusal.message)),
    }
}

/// The parts in which to upload an object, or `None` for a single put. Where it can, it follows the
/// original, so that the copy gets the same ETag.
fn part_bytes(size_bytes: u64, etag: &str, first_part: impl FnOnce() -> Option<u64>) -> Option<u64> {
    let parts = etag.rsplit_once('-').and_then(|(_, parts)| parts.parse::<u64>().ok());
    let own =
        parts.filter(|parts| size_bytes > 0 && (1..=MOST_PARTS).contains(parts)).and_then(
            |parts| match parts {
                1 => Some(size_bytes).filter(|bytes| bytes <= PART_BYTES.end()),
                _ => first_part()
                    .filter(|bytes| PART_BYTES.contains(bytes) && size_bytes.div_ceil(*bytes) == parts),
            },
        );
    let most_in_one = if parts.is_some() { USUAL_PART_BYTES } else { *PART_BYTES.end() };
    own.or((size_bytes > most_in_one).then(|| USUAL_PART_BYTES.max(size_bytes.div_ceil(MOST_PARTS))))
}

impl Run<'_> {
    pub(super) fn bring(&self, theirs: &Listed, ours: Option<&Listed>) -> Step<()> {
        self.pass.count(|report| report.examined += 1);
        let is_plainly_current = |ours: &Listed| {
            let times = theirs.modified_unix.zip(ours.modified_unix);
            (theirs.size_bytes, &theirs.etag) == (ours.size_bytes, &ours.etag)
                && times.is_some_and(|(theirs, ours)| theirs + SKEW_SECONDS < ours)
        };
        if !self.pass.terms.verify && ours.is_some_and(is_plainly_current) {
            return Ok(());
        }
        let original = self.source.object(&theirs.key).map_err(of_source)?;
        let left_out = |message: String| self.pass.find(Trouble::LeftOut, theirs.key.clone(), message);
        original.losses.iter().for_each(|what| left_out(format!("a bucket here cannot hold {what}")));
        let tags = match self.source.tags(Some(original.key)) {
            Err(refusal) if matches!(refusal.status, 200 | 403) => {
                left_out(format!("its tags cannot be read: {}", refusal.message));
                None
            }
            tags => Some(tags.map_err(of_source)?),
        };
        let copy = ours.map(|_| self.copy.object(original.key)).transpose().map_err(of_copy)?;
        let seems_current = |copy: &Object| {
            (copy.size_bytes, &copy.headers) == (original.size_bytes, &original.headers)
                && !original.etag.is_empty()
                && (copy.etag == original.etag || copy.source_etag.as_ref() == Some(&original.etag))
        };
        let copy = copy.filter(seems_current);
        match &copy {
            Some(copy) if !self.pass.terms.verify || self.has_same_bytes(&original, copy)? => {
                let had = self.copy.tags(Some(copy.key)).map_err(of_copy)?;
                let Some(tags) = tags.as_ref().filter(|tags| **tags != had) else { return Ok(()) };
                self.copy.set_tags(Some(copy.key), tags).map_err(of_copy)?;
            }
            _ => {
                self.upload(&original, &tags.clone().unwrap_or_default())?;
                self.pass.count(|report| report.mended += u64::from(copy.is_some()));
                self.check_upload(&original, tags)?;
            }
        }
        self.pass.count(|report| report.copied += 1);
        Ok(())
    }

    fn check_upload(&self, original: &Object, tags: Option<Tags>) -> Step<()> {
        if !self.pass.terms.verify {
            return Ok(());
        }
        let copy = self.copy.object(original.key).map_err(of_copy)?;
        let had = self.copy.tags(Some(copy.key)).map_err(of_copy)?;
        let is_equal = (copy.size_bytes, &copy.headers) == (original.size_bytes, &original.headers)
            && tags.is_none_or(|tags| tags == had)
            && self.has_same_bytes(original, &copy)?;
        is_equal.then_some(()).ok_or_else(|| Setback::failed("its copy still differs after it was written"))
    }

    /// They have one size. A copy that cannot be read differs.
    fn has_same_bytes(&self, original: &Object, copy: &Object) -> Step<bool> {
        for start in (0..original.size_bytes).step_by(PIECE_BYTES as usize) {
            let theirs = original.piece(start..original.size_bytes).map_err(of_source)?;
            std::thread::sleep(self.pass.pace(theirs.len()));
            if !copy.piece(start..copy.size_bytes).is_ok_and(|ours| ours == theirs) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A listing can be wrong or behind, so the source is asked for the key itself.
    pub(super) fn remove(&self, key: &str) -> Step<()> {
        let headers = [("range".into(), b"bytes=0-0".into())].into();
        match self.source.ask(&Ask { headers, ..Ask::new("GET", Some(key), &[]) }) {
            Err(refusal) if refusal.code == "NoSuchKey" => {}
            Err(refusal) => return Err(of_source(refusal)),
            Ok(_) => return Err(Setback::changing()),
        }
        self.copy.ask(&Ask::new("DELETE", Some(key), &[])).map_err(of_copy)?;
        self.pass.count(|report| report.removed += 1);
        Ok(())
    }

    fn upload(&self, original: &Object, tags: &Tags) -> Step<()> {
        let (key, size_bytes, mut headers) =
            (Some(original.key), original.size_bytes, original.headers.clone());
        let tags: Vec<_> = tags.iter().map(|(key, value)| component(key) + "=" + &component(value)).collect();
        headers.extend((!tags.is_empty()).then(|| ("x-amz-tagging".into(), tags.join("&").into())));
        headers.insert(SOURCE_ETAG.into(), original.etag.clone().into());
        let Some(part_bytes) = part_bytes(size_bytes, &original.etag, || original.part_bytes()) else {
            return self
                .put(&Ask { headers, ..Ask::new("PUT", key, &[]) }, original, 0..size_bytes)
                .map(drop);
        };
        let start = Ask { headers, ..Ask::new("POST", key, &[("uploads", "")]) };
        let started = self.copy.document(&start, "InitiateMultipartUploadResult").map_err(of_copy)?;
        let upload = [("uploadId", started.get("UploadId").unwrap_or_default())];
        let put_parts = || {
            let mut list = String::new();
            for (start, number) in (0..size_bytes).step_by(part_bytes as usize).zip(1..) {
                let (number, range) = (u32::to_string(&number), start..size_bytes.min(start + part_bytes));
                let answer =
                    self.put(&Ask::new("PUT", key, &[upload[0], ("partNumber", &number)]), original, range)?;
                list += &format!(
                    "<Part>{}{}</Part>",
                    field("PartNumber", &number),
                    field("ETag", etag_of(&answer))
                );
            }
            let body = format!("<CompleteMultipartUpload>{list}</CompleteMultipartUpload>");
            let complete = Ask { body: body.as_bytes(), ..Ask::new("POST", key, &upload) };
            self.copy.document(&complete, "CompleteMultipartUploadResult").map(drop).map_err(of_copy)
        };
        // If this fails too, the next pass clears the upload away.
        put_parts().inspect_err(|_| drop(self.copy.send(&Ask::new("DELETE", key, &upload), None)))
    }

    fn put(&self, ask: &Ask, original: &Object, range: Range<u64>) -> Step<Answer> {
        let length = range.end - range.start;
        let share = self.pass.terms.bytes_per_second.map_or(u64::MAX, |rate| rate / (2 * WORKERS as u64));
        let patience =
            2 * REQUEST_TIME + Duration::from_secs(length / share.clamp(1, LEAST_BYTES_PER_SECOND));
        let sent = persist(|| {
            let mut reader = Reader::new(original, range.clone(), self.pass);
            let sent = self.copy.send(ask, Some((&mut reader, length, patience)));
            reader.refusal.map_or_else(|| sent.map(Ok), |refusal| Ok(Err(refusal)))
        });
        let answer = sent.map_err(of_copy)?.map_err(of_source)?;
        self.pass.count(|report| report.written_bytes += length);
        Ok(answer)
    }

    /// Those of a pass that was killed would keep their room. It leaves fewer than fit a page.
    pub(super) fn abort_uploads(&self) -> Answered<()> {
        let list = Ask::new("GET", None, &[("uploads", ""), ("encoding-type", "url")]);
        let page = self.copy.document(&list, "ListMultipartUploadsResult")?;
        for upload in page.all("Upload") {
            let key = upload.get("Key").and_then(|key| key_in(&page, key));
            let (key, id) =
                key.zip(upload.get("UploadId")).ok_or_else(|| self.copy.senseless("lacks a key"))?;
            self.copy.ask(&Ask::new("DELETE", Some(&key), &[("uploadId", id)]))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_follow_the_original_where_they_can() {
        const MIB: u64 = 1 << 20;
        assert_eq!(part_bytes(5 << 30, "md5", || None), None);
        assert_eq!(part_bytes(6 << 30, "md5", || None), Some(64 * MIB));
        assert_eq!(part_bytes(20 * MIB, "x-3", || Some(8 * MIB)), Some(8 * MIB));
        assert_eq!(part_bytes(20 * MIB, "x-3", || Some(20 * MIB)), None);
        assert_eq!(part_bytes(7, "x-1", || None), Some(7));
        assert_eq!(part_bytes(0, "x-1", || None), None);
        assert_eq!(
            part_bytes(5 << 40, "x-0", || Some(0)).map(|bytes| (5_u64 << 40).div_ceil(bytes)),
            Some(MOST_PARTS)
        );
    }
}
