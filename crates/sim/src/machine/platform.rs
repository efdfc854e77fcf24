//! What the node sees of a [`Machine`]: its `Platform`, and the disks that it opens.
//!
//! Invariants: a write runs to its end even if its future is dropped, and holds its disk open until
//! then. After a crash no I/O begins or ends.

use super::platter::touched;
use super::{DiskId, Machine};
use bytes::Bytes;
use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use varve_client::Client;
use varve_io::{Disk, LocalFuture, Result, SECTOR_BYTES, Span, Spans, error, fail};
use varve_node::{DriveClass, DriveSpec, Node, Opened, Platform};

const LEAST_DRIVE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
struct Handle {
    machine: Machine,
    disk: DiskId,
    _held: Arc<()>,
}

impl Handle {
    /// Counts an I/O, and says how long it takes.
    fn begin(&self, what: &'static str, spans: &[Span], alignment: usize) -> Duration {
        let size_bytes = self.size_bytes();
        let hardware = &mut *self.machine.hardware();
        let now = hardware.now();
        for span in spans {
            assert!(
                (span.offset_bytes as usize | span.length_bytes).is_multiple_of(alignment),
                "unaligned {what}"
            );
            assert!(
                span.offset_bytes + span.length_bytes as u64 <= size_bytes,
                "a {what} passes the disk's end"
            );
            hardware.trace.io(now, what, self.disk.0, span.offset_bytes, span.length_bytes);
        }
        hardware.count_io();
        hardware.devices[self.disk.0].latency(now, &hardware.dice)
    }

    async fn wait(&self, latency: Duration) {
        if latency.is_zero() {
            tokio::task::yield_now().await;
        } else {
            tokio::time::sleep(latency).await;
        }
        if self.machine.hardware().crashed {
            std::future::pending().await
        }
    }
}

impl Disk for Handle {
    fn size_bytes(&self) -> u64 {
        self.machine.device(self.disk, |device, _, _| (device.platter.sectors() * SECTOR_BYTES) as u64)
    }

    fn read_alignment(&self) -> usize {
        self.machine.device(self.disk, |device, _, _| device.read_alignment)
    }

    fn read(&self, spans: Spans) -> LocalFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            self.wait(self.begin("read", &spans, self.read_alignment())).await;
            self.machine.device(self.disk, |device, now, dice| device.read(&spans, now, dice))
        })
    }

    fn write(&self, spans: Spans, data: Bytes) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(async move {
            assert_eq!(data.len(), spans.iter().map(|span| span.length_bytes).sum::<usize>());
            assert!(data.as_ptr().addr().is_multiple_of(SECTOR_BYTES), "O_DIRECT needs aligned memory");
            let parts = data.chunks(SECTOR_BYTES).map(|part| data.slice_ref(part));
            let sectors = spans.iter().flat_map(touched).zip(parts).collect();
            let ticket = {
                let hardware = &mut *self.machine.hardware();
                if !hardware.crashed {
                    hardware.devices[self.disk.0].platter.unfinished.insert(hardware.ios, sectors);
                }
                hardware.ios
            };
            let (latency, handle) = (self.begin("write", &spans, SECTOR_BYTES), self.clone());
            let landing = tokio::task::spawn_local(async move {
                handle.wait(latency).await;
                handle.machine.device(handle.disk, |device, now, dice| {
                    let sectors = device.platter.unfinished.remove(&ticket).expect("the write began");
                    device.write(sectors, now, dice)
                })
            });
            landing.await?
        })
    }

    fn flush(&self) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.wait(self.begin("cache flush", &Span::one(0, 0), SECTOR_BYTES)).await;
            self.machine.device(self.disk, |device, now, dice| device.flush(now, dice))
        })
    }

    fn discard(&self, span: Span) -> LocalFuture<'_, ()> {
        Box::pin(async move {
            self.wait(self.begin("discard", &[span], SECTOR_BYTES)).await;
            self.machine.device(self.disk, |device, _, dice| device.discard(span, dice));
        })
    }
}

impl Machine {
    /// Fails with `Conflict` while someone else has the disk open.
    pub fn open(&self, disk: DiskId) -> Result<Arc<dyn Disk>> {
        if self.is_held(disk) {
            fail!(Conflict, "{disk} is in use");
        }
        let held = Arc::new(());
        self.device(disk, |device, _, _| device.holder = Arc::downgrade(&held));
        Ok(Arc::new(Handle { machine: self.clone(), disk, _held: held }))
    }
}

impl Platform for Machine {
    fn start_core(&self, _: usize, main: Box<dyn FnOnce() -> LocalFuture<'static, ()> + Send>) -> Result<()> {
        tokio::task::spawn_local(main());
        Ok(())
    }

    /// Its disks are devices, so none can be created.
    fn open_disk(&self, spec: DriveSpec, _: bool) -> LocalFuture<'static, Result<Opened>> {
        let machine = self.clone();
        Box::pin(async move {
            let disk = machine.at(&spec.path);
            let disk = disk.ok_or_else(|| error!(NotFound, "{}: no such device", spec.path.display()))?;
            let class =
                if machine.hardware().spinning.contains(&disk) { DriveClass::Hdd } else { DriveClass::Ssd };
            Ok(Opened { disk: machine.open(disk)?, class, prepare: Box::new(|_| Box::pin(async { Ok(()) })) })
        })
    }

    fn least_drive_bytes(&self) -> u64 {
        LEAST_DRIVE_BYTES
    }

    fn backends(&self) -> Arc<dyn varve_pool::Backends> {
        Arc::new(self.clone())
    }

    fn random(&self) -> u64 {
        self.hardware().dice.throw()
    }

    fn unix_seconds(&self) -> u64 {
        let hardware = self.hardware();
        (1_700_000_000 + hardware.now().as_secs()).saturating_add_signed(hardware.skew_seconds)
    }
}

/// The client of each of a simulated node's cores, which all share the caller's thread.
pub async fn clients(node: &Node) -> Result<Vec<Client>> {
    thread_local!(static HANDED: RefCell<Vec<Client>> = const { RefCell::new(Vec::new()) });
    // A crash may have cut an earlier call short.
    HANDED.take();
    for core in 0..node.cores().count() {
        let hand_over = |client| async {
            HANDED.with_borrow_mut(|handed| handed.push(client));
            Ok(())
        };
        node.cores().run(core, hand_over).await?;
    }
    Ok(HANDED.take())
}
