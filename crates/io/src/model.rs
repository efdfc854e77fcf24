//! Slows a disk down to a model of a spinning one, for measuring hybrid pools where there is none.

use crate::{Disk, LocalFuture, Span, Spans};
use bytes::Bytes;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

const SEEK: Duration = Duration::from_millis(8);
const BYTES_PER_SECOND: f64 = 200e6;

/// Serves one request at a time, in order. Each costs a seek, unless it was already waiting when the
/// one before it ended, and goes on from there.
pub struct ModelledDisk {
    disk: Arc<dyn Disk>,
    /// When and where the last request ends.
    head: Mutex<(Instant, u64)>,
}

impl ModelledDisk {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, head: Mutex::new((Instant::now(), 0)) }
    }

    fn delay<'a, T: 'a>(&self, spans: &[Span], work: LocalFuture<'a, T>) -> LocalFuture<'a, T> {
        let (now, mut head) = (Instant::now(), self.head.lock().expect("a panic ends the process"));
        for span in spans {
            let seek = if head.0 > now && head.1 == span.offset_bytes { Duration::ZERO } else { SEEK };
            let transfer = Duration::from_secs_f64(span.length_bytes as f64 / BYTES_PER_SECOND);
            *head = (head.0.max(now) + seek + transfer, span.offset_bytes + span.length_bytes as u64);
        }
        let done = sleep_until(head.0);
        Box::pin(async {
            let outcome = work.await;
            done.await;
            outcome
        })
    }
}

impl Disk for ModelledDisk {
    fn size_bytes(&self) -> u64 {
        self.disk.size_bytes()
    }

    fn read_alignment(&self) -> usize {
        self.disk.read_alignment()
    }

    fn read(&self, spans: Spans) -> LocalFuture<'_, io::Result<Bytes>> {
        self.delay(&spans, self.disk.read(spans.clone()))
    }

    fn write(&self, spans: Spans, data: Bytes) -> LocalFuture<'_, io::Result<()>> {
        self.delay(&spans, self.disk.write(spans.clone(), data))
    }

    fn flush(&self) -> LocalFuture<'_, io::Result<()>> {
        self.disk.flush()
    }

    fn check_attached(&self) -> LocalFuture<'_, io::Result<()>> {
        self.disk.check_attached()
    }

    fn discard(&self, span: Span) -> LocalFuture<'_, ()> {
        self.disk.discard(span)
    }
}
