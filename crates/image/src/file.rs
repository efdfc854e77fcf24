//! An image in a file or on a block device.

use crate::Reader;
use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};

pub struct Local {
    file: File,
    size_bytes: u64,
    is_device: bool,
}

pub fn open(path: &str) -> io::Result<Local> {
    let kind = std::fs::metadata(path)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is neither a file nor a block device"));
    }
    // A device that is mounted would change under the copy, and this also keeps it from being mounted.
    let flags = if kind.is_block_device() { libc::O_EXCL } else { 0 };
    let file =
        File::options().read(true).custom_flags(flags).open(path).map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => io::Error::other("it is mounted, or in use by something else"),
            _ => error,
        })?;
    Ok(Local { size_bytes: seek(&file, SeekFrom::End(0))?, file, is_device: kind.is_block_device() })
}

impl Reader for Local {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read(&mut self, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset_bytes)
    }

    fn forget(&self, offset_bytes: u64) {
        let _ = self
            .is_device
            .then(|| fadvise(&self.file, offset_bytes, crate::END_BYTES.try_into().ok(), Advice::DontNeed));
    }

    fn modified(&self) -> io::Result<u64> {
        let found = self.file.metadata()?;
        let changed =
            varve_io::mix(varve_io::mix(found.mtime() as u64, found.mtime_nsec() as u64), found.len());
        Ok(if self.is_device { 0 } else { changed })
    }

    fn seek_data(&self, offset_bytes: u64) -> u64 {
        match seek(&self.file, SeekFrom::Data(offset_bytes)) {
            Ok(found) => found,
            Err(Errno::NXIO) => self.size_bytes.max(offset_bytes),
            Err(_) => offset_bytes,
        }
    }
}
