//! A real disk: a block device or a file, opened with O_DIRECT and locked against other processes.

use crate::transfer::{self, blocking};
use crate::{Buffer, Disk, Error, LocalFuture, Result, SECTOR_BYTES, Span, Spans, error, fail};
use bytes::Bytes;
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// A killed process keeps its lock until the kernel has finished its last writes.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const ZEROING_STEP_BYTES: usize = 4 << 20;
/// `_IO(0x12, 119)` in `linux/fs.h`.
const BLKDISCARD: libc::Ioctl = 0x1277;

/// How far some long work has come, for another thread to watch.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<(AtomicU64, AtomicU64)>);

impl Progress {
    /// Bytes done, and bytes in all.
    pub fn get(&self) -> (u64, u64) {
        (self.0.0.load(Ordering::Relaxed), self.0.1.load(Ordering::Relaxed))
    }

    pub fn set(&self, done_bytes: u64, total_bytes: u64) {
        self.0.0.store(done_bytes, Ordering::Relaxed);
        self.0.1.store(total_bytes, Ordering::Relaxed);
    }
}

pub struct FileDisk {
    file: Arc<File>,
    size_bytes: u64,
    read_alignment: usize,
    block_device: bool,
    sparse: bool,
}

fn trouble(path: &Path, error: io::Error) -> Error {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::NotFound => error!(NotFound, "{path}: no such file or directory"),
        io::ErrorKind::StorageFull => error!(NoSpace, "{path}: its file system is full; give a smaller size"),
        io::ErrorKind::ResourceBusy => in_use(path),
        _ => error!(Invalid, "{path}: {error}"),
    }
}

fn in_use(path: impl std::fmt::Display) -> Error {
    error!(Conflict, "{path} is in use: it is mounted, is given twice, or another process has it")
}

/// These calls block, and do not belong on a core.
impl FileDisk {
    /// Makes an empty file, which must not exist yet.
    pub fn create(path: &Path, size_bytes: u64) -> Result<()> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let file = file.map_err(|error| trouble(path, error))?;
        let parent = path.parent().filter(|parent| parent != &Path::new("")).unwrap_or(Path::new("."));
        let made = file
            .set_len(size_bytes)
            .and_then(|()| file.sync_all())
            .and_then(|()| File::open(parent)?.sync_all());
        made.map_err(|error| {
            let _ = std::fs::remove_file(path);
            trouble(path, error)
        })
    }

    /// A `sparse` file gives freed space back to its file system. Block devices always discard.
    pub fn open(path: &Path, sparse: bool) -> Result<Self> {
        let kind = std::fs::metadata(path).map_err(|error| trouble(path, error))?.file_type();
        let block_device = kind.is_block_device();
        if !block_device && !kind.is_file() {
            fail!(Invalid, "{} is neither a block device nor a file", path.display());
        }
        let began = Instant::now();
        let mut file = loop {
            match open_locked(path, block_device) {
                Err(error)
                    if error.kind() == io::ErrorKind::ResourceBusy && began.elapsed() < LOCK_PATIENCE =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                opened => break opened.map_err(|error| trouble(path, error))?,
            }
        };
        let size_bytes = file.seek(SeekFrom::End(0)).map_err(|error| trouble(path, error))?;
        let read_alignment = read_alignment(&file);
        Ok(Self { file: Arc::new(file), size_bytes, read_alignment, block_device, sparse })
    }

    /// Writes zeros over a whole file. A durable write to a part of a file that was never written
    /// would cost a commit of the host's journal, and could find the host full.
    pub fn zero_ahead(&self, path: &Path, progress: &Progress) -> Result<()> {
        if self.block_device || self.sparse {
            return Ok(());
        }
        let size_bytes = self.size_bytes - self.size_bytes % SECTOR_BYTES as u64;
        progress.0.1.fetch_add(size_bytes, Ordering::Relaxed);
        let mut zeros = Buffer::with_capacity(ZEROING_STEP_BYTES);
        zeros.pad_to(ZEROING_STEP_BYTES);
        let zero = || {
            let host = rustix::fs::fstatvfs(&*self.file)?;
            let missing_bytes = size_bytes.saturating_sub(self.file.metadata()?.blocks() * 512);
            if host.f_blocks > 0 && missing_bytes > host.f_bavail.saturating_mul(host.f_frsize) {
                return Err(io::ErrorKind::StorageFull.into());
            }
            // Only asks for contiguous space; not every file system can give it.
            let _ = fallocate(&*self.file, FallocateFlags::empty(), 0, size_bytes);
            for offset in (0..size_bytes).step_by(ZEROING_STEP_BYTES) {
                let length = (size_bytes - offset).min(ZEROING_STEP_BYTES as u64);
                self.file.write_all_at(&zeros[..length as usize], offset)?;
                progress.0.0.fetch_add(length, Ordering::Relaxed);
            }
            self.file.sync_all()
        };
        zero().map_err(|error| trouble(path, error))
    }

    /// Whether the kernel calls this block device rotational. Files count as flash.
    pub fn rotational(&self) -> bool {
        let Some(device) = self.file.metadata().ok().filter(|_| self.block_device).map(|meta| meta.rdev())
        else {
            return false;
        };
        let base = format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
        // A partition has no queue of its own.
        ["queue", "../queue"]
            .iter()
            .find_map(|queue| std::fs::read_to_string(format!("{base}/{queue}/rotational")).ok())
            .is_some_and(|flag| flag.trim() == "1")
    }
}

fn open_locked(path: &Path, block_device: bool) -> io::Result<File> {
    // On a block device, O_EXCL fails while it is mounted or held.
    let exclusive = if block_device { libc::O_EXCL } else { 0 };
    let open = |flags| OpenOptions::new().read(true).write(true).custom_flags(flags).open(path);
    let file = match open(exclusive | libc::O_DIRECT) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            tracing::warn!(
                "{path:?} is on a file system without O_DIRECT; writes stay durable, but are slower"
            );
            open(exclusive)?
        }
        opened => opened?,
    };
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::ResourceBusy.into()),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn read_alignment(file: &File) -> usize {
    use rustix::fs::{AtFlags, StatxFlags, statx};
    match statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(stat) if stat.stx_dio_offset_align == 512 && stat.stx_dio_mem_align <= 512 => 512,
        _ => SECTOR_BYTES,
    }
}

impl Disk for FileDisk {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read_alignment(&self) -> usize {
        self.read_alignment
    }

    fn read(&self, spans: Spans) -> LocalFuture<'_, io::Result<Bytes>> {
        Box::pin(transfer::read(self.file.clone(), spans))
    }

    fn write(&self, spans: Spans, data: Bytes) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(transfer::write(self.file.clone(), spans, data))
    }

    fn flush(&self) -> LocalFuture<'_, io::Result<()>> {
        let file = self.file.clone();
        Box::pin(blocking(move || file.sync_data()))
    }

    fn check_attached(&self) -> LocalFuture<'_, io::Result<()>> {
        let (file, size_bytes) = (self.file.clone(), self.size_bytes);
        Box::pin(blocking(move || match file.metadata()? {
            meta if meta.is_file() && meta.nlink() == 0 => Err(io::Error::other("its file has been deleted")),
            meta if meta.is_file() && meta.len() < size_bytes => {
                Err(io::Error::other("its file has been cut short"))
            }
            _ => Ok(()),
        }))
    }

    fn discard(&self, span: Span) -> LocalFuture<'_, ()> {
        Box::pin(async move {
            if !self.block_device && !self.sparse {
                return;
            }
            let (file, block_device) = (self.file.clone(), self.block_device);
            let range = [span.offset_bytes, span.length_bytes as u64];
            // A device that cannot discard loses nothing by it.
            let _ = blocking(move || {
                if block_device {
                    // SAFETY: BLKDISCARD reads two 64-bit numbers, which outlive the call.
                    unsafe { libc::ioctl(file.as_raw_fd(), BLKDISCARD, range.as_ptr()) };
                    return Ok(());
                }
                Ok(fallocate(
                    &*file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    range[0],
                    range[1],
                )?)
            })
            .await;
        })
    }
}
