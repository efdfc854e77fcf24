//! Thin provisioning: UNMAP, WRITE SAME and GET LBA STATUS.

use crate::blocks::{STEP_BYTES, steps};
use crate::cdb::{Cdb, number};
use crate::sense::{Outcome, Sense, ensure};
use crate::{Disk, Reply};
use bytes::{BufMut, Bytes};

pub const MOST_UNMAP_RANGES: usize = 256;
pub const MOST_SAME_SECTORS: u64 = 1 << 15;
const MOST_STATUS_RANGES: usize = 1024;

fn unmap_ranges(list: &[u8]) -> Outcome<Vec<(u64, u64)>> {
    let Some((head, ranges)) = list.split_at_checked(8) else {
        return ensure(list.is_empty(), Sense::LIST_LENGTH).map(|()| vec![]);
    };
    let ranges = ranges.get(..number(&head[2..4]) as usize).ok_or(Sense::LIST_LENGTH)?.chunks_exact(16);
    ensure(ranges.len() <= MOST_UNMAP_RANGES, Sense::BAD_PARAMETER)?;
    Ok(ranges.map(|range| (number(&range[..8]), number(&range[8..12]))).collect())
}

impl Disk {
    /// Nothing is unmapped unless every range is in order.
    pub(crate) async fn unmap(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        ensure(!cdb.has(1, 1), Sense::BAD_FIELD)?;
        let mut ranges = unmap_ranges(data.get(..cdb.data_bytes() as usize).ok_or(Sense::LIST_LENGTH)?)?;
        for range in &mut ranges {
            *range = self.range(*range).await?;
        }
        for (offset, length) in ranges.into_iter().filter(|(_, length)| *length > 0) {
            self.unit.volume.zero(offset, length).await?;
        }
        Ok(Reply::took(cdb.data_bytes()))
    }

    /// Zeros take no space, with or without the UNMAP bit. Other data is written, with or without it.
    pub(crate) async fn write_same(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        // Older initiators expect the short command's UNMAP bit to discard its data, so that is refused.
        ensure(!cdb.has(1, if cdb.length() == 10 { 0xfe } else { 0xf6 }), Sense::BAD_FIELD)?;
        let (first, count) = cdb.span();
        let count = if count > 0 {
            count
        } else {
            self.look(Some(true)).await.map(|_| self.unit.sectors())?.saturating_sub(first).max(1)
        };
        let (offset, length) = self.range((first, count)).await?;
        let pattern_bytes = if cdb.length() == 16 && cdb.has(1, 1) { 0 } else { self.unit.sector_bytes() };
        ensure(count <= MOST_SAME_SECTORS && data.len() as u64 == pattern_bytes, Sense::BAD_FIELD)?;
        if data.iter().all(|&byte| byte == 0) {
            self.unit.volume.zero(offset, length).await?;
        } else {
            let _turn = self.workbench.lock().await;
            let pattern = Bytes::from(data.repeat((length.min(STEP_BYTES) / pattern_bytes) as usize));
            for (at, step) in steps(length, STEP_BYTES) {
                self.unit.volume.write(offset + at, pattern.slice(..step as usize)).await?;
            }
        }
        Ok(Reply::took(pattern_bytes))
    }

    pub(crate) async fn lba_status(&self, cdb: &Cdb) -> Outcome<Vec<u8>> {
        let (mut first, sector_bytes) = (cdb.span().0, self.unit.sector_bytes());
        let (offset, _) = self.range((first, 1)).await?;
        let length = (self.unit.sectors() - first).min(u32::MAX.into()) * sector_bytes;
        let mut out = vec![0; 8];
        for extent in self.unit.volume.extents(offset, length).await?.into_iter().take(MOST_STATUS_RANGES) {
            out.put_u64(first);
            out.put_u32((extent.length_bytes / sector_bytes) as u32);
            out.extend([extent.hole.into(), 0, 0, 0]);
            first += extent.length_bytes / sector_bytes;
        }
        out.truncate((cdb.data_bytes() as usize).saturating_sub(8).max(16) / 16 * 16 + 8);
        let length = out.len() as u32 - 4;
        out[..4].copy_from_slice(&length.to_be_bytes());
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_list_gives_all_its_ranges_or_none(
            ranges in prop::collection::vec((any::<u64>(), 0..=u64::from(u32::MAX)), 1..300),
            cut in 1..16usize,
        ) {
            let mut list = vec![0, 0];
            list.put_u16(ranges.len() as u16 * 16);
            list.put_u32(0);
            for (first, count) in &ranges {
                list.put_u64(*first);
                list.put_u64(count << 32);
            }
            prop_assert_eq!(unmap_ranges(&list[..list.len() - cut]), Err(Sense::LIST_LENGTH.into()));
            prop_assert_eq!(unmap_ranges(&list).ok(), (ranges.len() <= MOST_UNMAP_RANGES).then_some(ranges));
        }
    }
}
