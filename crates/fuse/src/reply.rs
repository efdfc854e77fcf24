//! Replies to the kernel, as `linux/fuse.h` lays them out. No I/O.

use std::time::Duration;
use varve_io::{ErrorKind, Payload};
use varve_share::{Attr, Fault, FileKind};

pub const ENTRY_BYTES: usize = 128;
pub const BLOCK_BYTES: u64 = 4096;
/// What `stat` suggests for a read or write of a file.
const TRANSFER_BYTES: u32 = 128 << 10;

const KINDS: [(FileKind, u32); 7] = [
    (FileKind::File, libc::S_IFREG),
    (FileKind::Directory, libc::S_IFDIR),
    (FileKind::Symlink, libc::S_IFLNK),
    (FileKind::BlockDevice, libc::S_IFBLK),
    (FileKind::CharacterDevice, libc::S_IFCHR),
    (FileKind::Fifo, libc::S_IFIFO),
    (FileKind::Socket, libc::S_IFSOCK),
];

pub fn kind_bits(kind: FileKind) -> u32 {
    KINDS.iter().find(|known| known.0 == kind).expect("all kinds are listed").1
}

pub fn kind_of(mode: u32) -> Option<FileKind> {
    KINDS.iter().find(|known| known.1 == mode & libc::S_IFMT).map(|known| known.0)
}

/// Major and minor, from the kernel's 32 bits.
pub fn device_of(bits: u32) -> (u32, u32) {
    (bits >> 8 & 0xfff, bits & 0xff | bits >> 12 & 0xfff00)
}

fn device_bits((major, minor): (u32, u32)) -> u32 {
    minor & 0xff | (major & 0xfff) << 8 | (minor & 0xfff00) << 12
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

pub type Answer<T = Reply> = Result<T, Errno>;

impl From<Fault> for Errno {
    fn from(fault: Fault) -> Self {
        Self(match fault {
            Fault::Stale => libc::ESTALE,
            Fault::NoEntry => libc::ENOENT,
            Fault::Exists => libc::EEXIST,
            Fault::NotDirectory => libc::ENOTDIR,
            Fault::IsDirectory => libc::EISDIR,
            Fault::NotEmpty => libc::ENOTEMPTY,
            Fault::Access | Fault::Refused => libc::EACCES,
            Fault::NotPermitted => libc::EPERM,
            Fault::ReadOnly => libc::EROFS,
            Fault::NameTooLong => libc::ENAMETOOLONG,
            Fault::Invalid => libc::EINVAL,
            Fault::CrossDevice => libc::EXDEV,
            Fault::TooManyLinks => libc::EMLINK,
            Fault::TooLarge => libc::EFBIG,
            Fault::OverLimit => libc::EDQUOT,
            Fault::NoAttribute => libc::ENODATA,
            Fault::Busy => libc::EBUSY,
            Fault::TooManyLocks => libc::ENOLCK,
            Fault::NotSame | Fault::NoHolder => libc::EIO,
            Fault::Storage(error) if error.kind == ErrorKind::OverQuota => libc::EDQUOT,
            Fault::Storage(error) if error.kind == ErrorKind::NoSpace => libc::ENOSPC,
            Fault::Storage(error) => {
                tracing::warn!("a request has failed: {error}");
                libc::EIO
            }
        })
    }
}

/// All that follows the header.
#[derive(Default)]
pub struct Reply {
    pub fields: Vec<u8>,
    pub data: Payload,
}

impl Reply {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.fields.extend_from_slice(bytes);
        self
    }

    pub fn u32s(self, numbers: &[u32]) -> Self {
        numbers.iter().fold(self, |reply, number| reply.bytes(&number.to_ne_bytes()))
    }

    pub fn u64s(self, numbers: &[u64]) -> Self {
        numbers.iter().fold(self, |reply, number| reply.bytes(&number.to_ne_bytes()))
    }

    fn attr(self, node: u64, attr: &Attr) -> Self {
        let times = [attr.accessed, attr.modified, attr.changed];
        let block_bytes = if attr.kind == FileKind::File { TRANSFER_BYTES } else { BLOCK_BYTES as u32 };
        self.u64s(&[node, attr.size_bytes, attr.used_bytes.div_ceil(512)])
            .u64s(&times.map(|time| time.seconds.cast_unsigned()))
            .u32s(&times.map(|time| time.nanos))
            .u32s(&[kind_bits(attr.kind) | attr.mode, attr.links, attr.uid, attr.gid])
            .u32s(&[device_bits(attr.device), block_bytes, 0])
    }

    pub fn stat(node: u64, attr: &Attr, life: Duration) -> Self {
        Self::default().u64s(&[life.as_secs()]).u32s(&[life.subsec_nanos(), 0]).attr(node, attr)
    }

    pub fn entry(self, node: u64, attr: &Attr, name_life: Duration, attr_life: Duration) -> Self {
        self.u64s(&[node, 0, name_life.as_secs(), attr_life.as_secs()])
            .u32s(&[name_life.subsec_nanos(), attr_life.subsec_nanos()])
            .attr(node, attr)
    }

    pub fn opened(self, handle: u64, flags: u32) -> Self {
        self.u64s(&[handle]).u32s(&[flags, 0])
    }

    /// Of a write, a copy or an extended attribute.
    pub fn length(bytes: u32) -> Self {
        Self::default().u32s(&[bytes, 0])
    }

    pub fn listed_bytes(name: &[u8]) -> usize {
        24 + name.len().next_multiple_of(8)
    }

    pub fn listed(self, node: u64, cookie: u64, kind: FileKind, name: &[u8]) -> Self {
        let padding = &[0; 8][..name.len().next_multiple_of(8) - name.len()];
        self.u64s(&[node, cookie])
            .u32s(&[name.len() as u32, kind_bits(kind) >> 12])
            .bytes(name)
            .bytes(padding)
    }
}
