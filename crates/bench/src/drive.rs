//! A drive that a benchmark may write to.
//!
//! Invariant: nothing is written until no one else can open the drive as Varve or QEMU does, both its
//! ends are blank, and the whole area has been read and holds only zeros or blocks of a benchmark that
//! was killed. The ends are never written, so the drive counts as blank at every moment.

use crate::job::{Job, Length, Outcome, Subject};
use crate::load::disk::Area;
use crate::load::{Connect, Load, Perform, Seat};
use crate::noise::{Random, is_noise};
use crate::{BLOCK_BYTES, Workload};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use varve_drive::Contents;
use varve_io::{Disk, FileDisk, Result, Span, entropy, error, fail};

/// What [`varve_drive::inspect`] looks at, at each end.
const END_BYTES: u64 = 1 << 20;
/// The area is a whole number of these.
const STRIDE_BYTES: u64 = 4 << 20;
const DEFAULT_BYTES: u64 = 4 << 30;
const DEFAULT_FILE_BYTES: u64 = 1 << 30;

pub struct BlankDrive {
    disk: Arc<FileDisk>,
    _lock: Option<File>,
    pub area_bytes: u64,
    /// It is a file without a name, which vanishes with this process.
    pub is_scratch_file: bool,
    /// A killed benchmark has left data in the area.
    pub has_leftovers: bool,
}

/// Others may need the file system, so a benchmark does not fill it.
fn check_room(path: &Path, bytes: u64) -> Result<()> {
    let host = rustix::fs::statvfs(path).map_err(|cause| error!(Invalid, "{}: {cause}", path.display()))?;
    if host.f_blocks > 0 && bytes > host.f_bavail.saturating_mul(host.f_frsize) / 10 * 9 {
        fail!(NoSpace, "the file system of {} has too little room; give a smaller --size", path.display());
    }
    Ok(())
}

/// How much of a file its file system has yet to find room for.
fn hole_bytes(path: &Path) -> u64 {
    let file = std::fs::metadata(path).ok().filter(|meta| meta.is_file());
    file.map_or(0, |meta| meta.len().saturating_sub(meta.blocks() * 512))
}

fn scratch_file(directory: &Path, size_bytes: u64) -> Result<FileDisk> {
    check_room(directory, size_bytes)?;
    let path = directory.join(format!(".varve-bench-{:016x}", entropy()));
    FileDisk::create(&path, size_bytes)?;
    let disk = FileDisk::open(&path, false);
    std::fs::remove_file(&path).map_err(|cause| error!(Invalid, "{}: {cause}", path.display()))?;
    disk
}

/// QEMU locks ranges of its images, which the disk's own `flock` does not notice.
fn lock_ranges(path: &Path) -> Result<Option<File>> {
    /// NFS and SMB have one kind of lock, so there the disk's is enough, and would stand in the way.
    const ONE_KIND: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    let file = File::options().write(true).open(path);
    let file = file.map_err(|cause| error!(Invalid, "{}: {cause}", path.display()))?;
    if rustix::fs::fstatfs(&file).is_ok_and(|host| ONE_KIND.contains(&(host.f_type as u32))) {
        return Ok(None);
    }
    let whole = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and the call only reads the structure, which outlives it.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const whole) } != 0 {
        let cause = std::io::Error::last_os_error();
        if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
            fail!(Conflict, "{} is in use: another program, such as QEMU, has locked it", path.display());
        }
        fail!(Unavailable, "{} cannot be locked: {cause}", path.display());
    }
    Ok(Some(file))
}

impl BlankDrive {
    /// Takes a device, a file, or a directory for a scratch file. `progress` gets the bytes read and to be read.
    pub async fn open(path: &Path, size_bytes: Option<u64>, progress: &dyn Fn(u64, u64)) -> Result<Self> {
        if size_bytes.is_some_and(|bytes| bytes < STRIDE_BYTES) {
            fail!(Invalid, "--size must be at least {} MiB", STRIDE_BYTES >> 20);
        }
        let is_scratch_file = path.is_dir();
        let disk = match is_scratch_file {
            true => {
                scratch_file(path, size_bytes.unwrap_or(DEFAULT_FILE_BYTES).saturating_add(2 * END_BYTES))?
            }
            false => FileDisk::open(path, false)?,
        };
        let lock = if is_scratch_file { None } else { lock_ranges(path)? };
        let room_bytes = disk.size_bytes().saturating_sub(2 * END_BYTES);
        let area_bytes = size_bytes.unwrap_or(DEFAULT_BYTES).min(room_bytes) / STRIDE_BYTES * STRIDE_BYTES;
        let (room, path) = (check_room(path, area_bytes.min(hole_bytes(path))), path.display());
        let unreadable = |cause| error!(Unavailable, "{path} cannot be read: {cause}");
        let advice =
            "a benchmark overwrites it, so it takes only a blank drive, or a directory for a scratch file";
        match varve_drive::inspect(&disk).await.map_err(unreadable)? {
            Contents::Blank => {}
            Contents::Other => fail!(Conflict, "{path} holds data; {advice}"),
            _ => fail!(Conflict, "{path} is a Varve drive; {advice}"),
        }
        room?;
        if area_bytes == 0 {
            fail!(Invalid, "{path} is too small; it needs {} MiB", (STRIDE_BYTES + 2 * END_BYTES) >> 20);
        }
        let (mut has_leftovers, zeros) = (false, [0; BLOCK_BYTES as usize]);
        for done in (0..if is_scratch_file { 0 } else { area_bytes }).step_by(STRIDE_BYTES as usize) {
            progress(done, area_bytes);
            let data =
                disk.read(Span::one(END_BYTES + done, STRIDE_BYTES as usize)).await.map_err(unreadable)?;
            for block in data.chunks(zeros.len()).filter(|block| *block != zeros) {
                if !is_noise(block) {
                    fail!(Conflict, "{path} holds data, though it has no signature; {advice}");
                }
                has_leftovers = true;
            }
        }
        Ok(Self { disk: Arc::new(disk), _lock: lock, area_bytes, is_scratch_file, has_leftovers })
    }

    pub fn size_bytes(&self) -> u64 {
        self.disk.size_bytes()
    }

    pub fn is_rotational(&self) -> bool {
        self.disk.rotational()
    }

    /// Writes the whole area once.
    pub fn fill_job(&self) -> Job {
        let items = self.area_bytes / STRIDE_BYTES;
        Job {
            subject: Subject::Drive,
            workload: Workload::Fill,
            datasets: 1,
            items,
            item_bytes: STRIDE_BYTES as u32,
            clients: 1,
            depth: 4,
            per_second: None,
            length: Length::Operations(items),
        }
    }

    /// Blocks. `goes_on` is told now and then how many operations have ended, and may stop the job.
    pub fn run(&self, job: &Job, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<Outcome> {
        self.run_with(job, true, goes_on)
    }

    /// Blocks until the area holds zeros again.
    pub fn erase(&self, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<()> {
        match self.run_with(&self.fill_job(), false, goes_on)?.tally.first_failure {
            Some(why) => fail!(Unavailable, "cannot erase the benchmark's data: {why}"),
            None => Ok(()),
        }
    }

    fn run_with(&self, job: &Job, is_noise: bool, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<Outcome> {
        let (disk, item_bytes) = (self.disk.clone(), job.item_bytes);
        assert!(
            job.items.saturating_mul(item_bytes.into()) <= self.area_bytes,
            "only the area is known to be blank"
        );
        let connect: Connect = Arc::new(move |_| {
            let random = is_noise.then(|| Random::new(entropy()).into());
            let area = Area { disk: disk.clone(), start_bytes: END_BYTES, item_bytes, random };
            Box::pin(async { Ok(area.into_target()) })
        });
        Load { job, seat: Some(Seat { number: 0, of: 1 }), connect, server_process: None }.run(goes_on)
    }
}
