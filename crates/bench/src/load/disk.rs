//! A drive, used as a node uses it: direct reads, and writes that are durable when they return.

use super::target::{Moved, Perform};
use crate::noise::{Random, check_read};
use crate::workload::Operation;
use bytes::Bytes;
use std::cell::RefCell;
use std::sync::Arc;
use varve_io::{Buffer, Disk, Span};

pub struct Area {
    pub disk: Arc<dyn Disk>,
    pub start_bytes: u64,
    pub item_bytes: u32,
    /// `None` writes zeros.
    pub random: Option<RefCell<Random>>,
}

impl Area {
    fn data(&self) -> Bytes {
        let mut data = Buffer::with_capacity(self.item_bytes as usize);
        data.pad_to(self.item_bytes as usize);
        if let Some(random) = &self.random {
            random.borrow_mut().fill(&mut data);
        }
        data.freeze()
    }
}

impl Perform for Area {
    async fn perform(&self, Operation { verb, item, .. }: Operation) -> Moved {
        let length = u64::from(self.item_bytes);
        let span = Span::one(self.start_bytes + item * length, length as usize);
        match verb.is_write() {
            true => self.disk.write(span, self.data()).await.map_err(|cause| cause.to_string())?,
            false => check_read(&self.disk.read(span).await.map_err(|cause| cause.to_string())?)?,
        }
        Ok(length)
    }
}
