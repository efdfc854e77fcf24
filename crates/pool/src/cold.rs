//! Segments in an S3 bucket: each unit is one object, written once.
//!
//! A bucket cannot be fenced, and need not be. It takes only sealed data, under names that carry the
//! writer's epoch, and an owner deletes nothing that its successor could need.

use crate::objects::{name_of, segments_in};
use crate::{Bucket, Layout, Medium, Outcome, PoolError, Stripes};
use bytes::Bytes;
use std::sync::Arc;
use varve_cluster::{Epoch, Protection};

/// This much of each new object is read back, as a proxy may answer for a bucket that got nothing.
const PROOF_BYTES: usize = 8192;

/// One store's part of a bucket.
pub(crate) struct Cold {
    pub bucket: Arc<dyn Bucket>,
    pub space: String,
}

/// The object that holds a byte of the segment, and its offset there.
fn locate(layout: &Layout, offset_bytes: u64) -> (String, u64) {
    let (unit, _, within) = layout.stripes.expect("a cold segment has units").locate(offset_bytes);
    (format!("{}-{unit:04x}", name_of(layout)), within)
}

impl Cold {
    pub fn create(&self, epoch: Epoch, number: u64, unit_bytes: u32) -> Result<Layout, PoolError> {
        let stripes = Some(Stripes::new(Protection::copies(1), unit_bytes));
        let layout = Layout { stripes, ..Layout::outside(Medium::Cold, epoch.0, number) };
        self.bucket.standing().trouble.map_or(Ok(layout), |_| Err(PoolError::Down))
    }

    pub fn append(&self, layout: &Layout, offset_bytes: u64, data: Bytes) -> Outcome<'static, ()> {
        let (name, within) = locate(layout, offset_bytes);
        assert_eq!(within, 0, "an object is written whole");
        let (bucket, space) = (self.bucket.clone(), self.space.clone());
        let start = data.len().saturating_sub(PROOF_BYTES);
        let (end, put) = (Bytes::copy_from_slice(&data[start..]), bucket.put(&space, &name, data));
        Box::pin(async move {
            put.await?;
            let found = bucket.read(&space, &name, start as u64, end.len()).await?;
            if found == end { Ok(()) } else { Err(PoolError::Down) }
        })
    }

    pub fn read(&self, layout: &Layout, offset_bytes: u64, length_bytes: usize) -> Outcome<'static, Bytes> {
        let (name, within) = locate(layout, offset_bytes);
        self.bucket.read(&self.space, &name, within, length_bytes)
    }

    pub fn list(&self) -> Outcome<'static, Vec<Layout>> {
        segments_in(&*self.bucket, &self.space, Medium::Cold)
    }

    pub async fn delete(self, layouts: Vec<Layout>) -> Result<(), PoolError> {
        for layout in layouts {
            for name in self.bucket.list(&self.space, &name_of(&layout)).await? {
                self.bucket.remove(&self.space, &name).await?;
            }
        }
        Ok(())
    }
}
