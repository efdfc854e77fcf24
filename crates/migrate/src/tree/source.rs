//! Reads the source tree. Every call here blocks.
//!
//! Invariant: a file is reached by one name in a directory that is open, and no symbolic link is
//! followed. So a tree that changes meanwhile cannot lead elsewhere, and no path is too long.

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Result};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use varve_share::{FileKind, Time};

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// Linux's limit on a list of attributes, and on a value.
const XATTR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    /// The device and the inode.
    pub id: (u64, u64),
    pub kind: FileKind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u64,
    pub size_bytes: u64,
    pub device: (u32, u32),
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

impl Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between processors")]
    fn of(stat: fs::Stat) -> Self {
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Symlink,
            FileType::BlockDevice => FileKind::BlockDevice,
            FileType::CharacterDevice => FileKind::CharacterDevice,
            FileType::Fifo => FileKind::Fifo,
            FileType::Socket => FileKind::Socket,
            FileType::RegularFile | FileType::Unknown => FileKind::File,
        };
        let is_device = matches!(kind, FileKind::BlockDevice | FileKind::CharacterDevice);
        Self {
            id: (stat.st_dev as u64, stat.st_ino as u64),
            kind,
            mode: if kind == FileKind::Symlink { 0o777 } else { stat.st_mode & 0o7777 },
            uid: stat.st_uid,
            gid: stat.st_gid,
            links: stat.st_nlink as u64,
            size_bytes: stat.st_size as u64,
            device: if is_device { (fs::major(stat.st_rdev), fs::minor(stat.st_rdev)) } else { (0, 0) },
            accessed: Time { seconds: stat.st_atime as i64, nanos: stat.st_atime_nsec as u32 },
            modified: Time { seconds: stat.st_mtime as i64, nanos: stat.st_mtime_nsec as u32 },
            changed: Time { seconds: stat.st_ctime as i64, nanos: stat.st_ctime_nsec as u32 },
        }
    }

    /// It is the same file, and nothing has happened to it.
    pub fn is_as(&self, other: &Self) -> bool {
        (self.id, self.size_bytes, self.modified, self.changed)
            == (other.id, other.size_bytes, other.modified, other.changed)
    }
}

/// All of a file but its contents.
pub struct Original {
    pub stat: Stat,
    pub xattrs: Xattrs,
    /// A symbolic link's.
    pub target: Vec<u8>,
}

pub struct Listed {
    pub handle: File,
    pub original: Original,
    pub names: Vec<Vec<u8>>,
}

pub enum Examined {
    Directory(Listed),
    Other(Original),
}

pub fn stat(file: &File) -> Result<Stat> {
    Ok(Stat::of(fs::fstat(file)?))
}

/// Only a file's owner and root may leave its time of access alone.
fn open(directory: impl AsFd, name: &[u8], flags: OFlags) -> Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NOCTTY;
    let opened = match fs::openat(&directory, name, flags | OFlags::NOATIME, Mode::empty()) {
        Err(Errno::PERM) => fs::openat(&directory, name, flags, Mode::empty()),
        opened => opened,
    };
    Ok(opened?.into())
}

/// `None` if the name no longer leads to that very file. A pipe that has taken it does not block.
pub fn open_file(directory: &File, name: &[u8], expected: &Stat) -> Result<Option<File>> {
    let file = open(directory, name, OFlags::NONBLOCK)?;
    Ok(stat(&file)?.is_as(expected).then_some(file))
}

/// Links and special files cannot be opened, so the way to all leads through `/proc`.
fn xattrs(directory: &File, name: &[u8]) -> Result<Xattrs> {
    let path = [format!("/proc/self/fd/{}/", directory.as_raw_fd()).as_bytes(), name].concat();
    let (mut names, mut all) = (Vec::with_capacity(XATTR_BYTES), Xattrs::new());
    match fs::llistxattr(&path[..], spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(errno) => return Err(errno.into()),
    }
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        match fs::lgetxattr(&path[..], name, spare_capacity(&mut value)) {
            Ok(_) => drop(all.insert(name.to_vec(), value.to_vec())),
            // Network file systems list some that they do not have.
            Err(Errno::NODATA | Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(all)
}

/// The attributes are those of what was opened, which an automounter may only now have put there.
fn list(directory: impl AsFd, name: &[u8]) -> Result<Listed> {
    let handle = open(directory, name, OFlags::DIRECTORY)?;
    let original = Original { stat: stat(&handle)?, xattrs: xattrs(&handle, b".")?, target: Vec::new() };
    let mut names = Vec::new();
    for entry in Dir::new(handle.try_clone()?)? {
        let name = entry?.file_name().to_bytes().to_vec();
        names.extend((name != b"." && name != b"..").then_some(name));
    }
    names.sort_unstable();
    names.dedup();
    Ok(Listed { handle, original, names })
}

/// The path has no symbolic link in it.
pub fn top(path: &Path) -> Result<Listed> {
    list(CWD, path.as_os_str().as_encoded_bytes())
}

pub fn examine(directory: &File, name: &[u8]) -> Result<Examined> {
    let stat = Stat::of(fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?);
    let target = match stat.kind {
        FileKind::Directory => return list(directory, name).map(Examined::Directory),
        FileKind::Symlink => fs::readlinkat(directory, name, Vec::new())?.into_bytes(),
        _ => Vec::new(),
    };
    Ok(Examined::Other(Original { stat, xattrs: xattrs(directory, name)?, target }))
}

pub fn has(directory: impl AsFd, name: &[u8]) -> bool {
    fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// Whether the directory at `path`, or one above it, has the name.
pub fn lies_beneath(path: &Path, name: &[u8]) -> bool {
    path.ancestors().any(|above| has(CWD, &[above.as_os_str().as_encoded_bytes(), b"/", name].concat()))
}

/// Where the next data may lie. A file system that does not know has it everywhere.
pub fn next_data(file: &File, offset: u64) -> Option<u64> {
    match fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => None,
        found => Some(found.unwrap_or(offset).max(offset)),
    }
}

/// `None` if the file ends before that.
pub fn read(file: &File, offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
    let mut data = vec![0; length];
    match file.read_exact_at(&mut data, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        outcome => outcome.map(|()| Some(data)),
    }
}
