//! Reading, writing and comparing sectors.

use crate::cdb::Cdb;
use crate::sense::{Failure, Outcome, Sense, ensure};
use crate::{Disk, Reply};
use bytes::Bytes;
use varve_fabric::MAX_TRANSFER_BYTES;
use varve_volume::MAX_SWAP_BYTES;

/// What a command reads or makes at a time, when the data does not cross the wire.
pub const STEP_BYTES: u64 = 256 << 10;

pub fn steps(length: u64, step_bytes: u64) -> impl DoubleEndedIterator<Item = (u64, u64)> {
    (0..length.div_ceil(step_bytes))
        .map(move |step| (step * step_bytes, step_bytes.min(length - step * step_bytes)))
}

impl Disk {
    pub(crate) async fn range(&self, (first, count): (u64, u64)) -> Outcome<(u64, u64)> {
        Ok(self.unit.range(first, count).await?.ok_or(Sense::OUT_OF_RANGE)?)
    }

    async fn transfer(&self, cdb: &Cdb) -> Outcome<(u64, u64)> {
        ensure(cdb.length() == 6 || !cdb.has(1, 0xe0), Sense::BAD_FIELD)?;
        let (offset, length) = self.range(cdb.span()).await?;
        ensure(length <= MAX_TRANSFER_BYTES.into(), Sense::BAD_FIELD)?;
        Ok((offset, length))
    }

    pub(crate) async fn read(&self, cdb: &Cdb, room_bytes: u32) -> Outcome {
        let (offset, length) = self.transfer(cdb).await?;
        Ok(Reply {
            data: self.unit.volume.read(offset, room_bytes.min(length as u32)).await?,
            wanted_bytes: length,
        })
    }

    /// Data that falls short is written as far as it goes, if that is to the end of a sector.
    pub(crate) async fn write(&self, cdb: &Cdb, mut data: Bytes) -> Outcome {
        let (offset, length) = self.transfer(cdb).await?;
        data.truncate(length as usize);
        if !(data.len() as u64).is_multiple_of(self.unit.sector_bytes()) {
            return Err(Failure::Short { wanted_bytes: length });
        } else if !data.is_empty() {
            self.unit.volume.write(offset, data).await?;
        }
        Ok(Reply::took(length))
    }

    /// Reading checks the checksums.
    pub(crate) async fn verify(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        let (offset, length) = self.transfer(cdb).await?;
        let expected_bytes = match cdb.0[1] >> 1 & 3 {
            0 => 0,
            1 => length,
            3 => length.min(self.unit.sector_bytes()),
            _ => return Err(Sense::BAD_FIELD.into()),
        };
        let expected = data.get(..expected_bytes as usize).ok_or(Sense::SHORT_DATA)?;
        let (mut expected, _turn) = (expected.iter().cycle(), self.workbench.lock().await);
        for (at, step) in steps(length, STEP_BYTES) {
            let found = self.unit.volume.read(offset + at, step as u32).await?;
            if let Some(differs) = found.iter().flatten().zip(&mut expected).position(|(a, b)| a != b) {
                return Err(Sense::miscompare((at as usize + differs) % expected_bytes as usize).into());
            }
        }
        Ok(Reply::took(expected_bytes))
    }

    pub(crate) async fn compare_and_write(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        let length = u64::from(cdb.0[13]) * self.unit.sector_bytes();
        let is_whole = data.len() as u64 == 2 * length && cdb.number(10..13) == 0;
        ensure(!cdb.has(1, 0xe0) && length <= MAX_SWAP_BYTES && is_whole, Sense::BAD_FIELD)?;
        let (offset, _) = self.range(cdb.span()).await?;
        let (expected, new) = data.split_at(length as usize);
        if length > 0
            && let Some(differs) = self.unit.volume.compare_and_write(offset, expected, new).await?
        {
            return Err(Sense::miscompare(differs).into());
        }
        Ok(Reply::took(2 * length))
    }

    /// Each sector changes in one step, whoever else writes.
    pub(crate) async fn or_write(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        let (offset, length) = self.transfer(cdb).await?;
        ensure(data.len() as u64 >= length, Sense::SHORT_DATA)?;
        for (at, step) in steps(length, MAX_SWAP_BYTES) {
            loop {
                let old = self.unit.volume.read(offset + at, step as u32).await?.concat();
                let new: Vec<u8> =
                    old.iter().zip(&data[at as usize..]).map(|(old, bits)| old | bits).collect();
                if self.unit.volume.compare_and_write(offset + at, &old, &new).await?.is_none() {
                    break;
                }
            }
        }
        Ok(Reply::took(length))
    }

    pub(crate) async fn capacity(&self, cdb: &Cdb) -> Outcome<Vec<u8>> {
        self.look(None).await?;
        let (last, sector) = (self.unit.sectors() - 1, (self.unit.sector_bytes() as u32).to_be_bytes());
        if cdb.length() == 10 {
            return Ok([u32::try_from(last).unwrap_or(u32::MAX).to_be_bytes(), sector].concat());
        }
        // Thin, and what is unmapped reads as zeros.
        Ok([&last.to_be_bytes()[..], &sector, &[0, 0, 0xc0, 0], &[0; 16]].concat())
    }
}
