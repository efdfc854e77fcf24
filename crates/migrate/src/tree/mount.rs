//! Tells which file system a directory of the source is on. Every call here blocks.

use super::text;
use rustix::fs::{self, AtFlags, StatxAttributes, StatxFlags};
use rustix::ioctl::{Getter, Opcode, ioctl, opcode};
use std::fs::File;
use std::io::{Error, Result};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

const FS_IOC_GETFSUUID: Opcode = opcode::read::<[u8; 17]>(0x15, 0);

/// A line of `/proc/self/mountinfo`.
#[derive(Debug, PartialEq)]
struct Line {
    root: Vec<u8>,
    point: Vec<u8>,
    kind: Vec<u8>,
    source: Vec<u8>,
}

pub struct Place {
    /// It outlasts remounts and reboots. The inode alone would not do, as the roots of many file
    /// systems have the same.
    pub identity: String,
    /// The names that lead to it on its server. There are none unless that could be Varve.
    pub served_as: Vec<Vec<u8>>,
}

fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    bytes
}

impl Line {
    fn find(table: &[u8], id: &str) -> Option<Self> {
        let mut lines = table.split(|byte| *byte == b'\n');
        let line = lines.find(|line| line.starts_with(format!("{id} ").as_bytes()))?;
        let mut fields = line.split(|byte| *byte == b' ').map(unescape);
        let (root, point) = (fields.nth(3)?, fields.next()?);
        fields.find(|field| field == b"-")?;
        Some(Self { root, point, kind: fields.next()?, source: fields.next()? })
    }

    fn could_be_varve(&self) -> bool {
        matches!(&self.kind[..], b"nfs" | b"nfs4" | b"cifs" | b"smb3" | b"fuse.varve")
    }

    /// `path` is here, at or beneath the mount.
    fn served_as(&self, path: &[u8]) -> Vec<Vec<u8>> {
        let parts = [&self.source[..], &self.root, path.strip_prefix(&self.point[..]).unwrap_or_default()];
        let names = parts.into_iter().flat_map(|part| part.split(|byte| *byte == b'/'));
        names.filter(|name| self.could_be_varve() && !name.is_empty()).map(<[u8]>::to_vec).collect()
    }
}

/// This also tells a bind mount, which may be of the same device as the directory above it.
pub fn is_root(directory: &File) -> bool {
    fs::statx(directory, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn uuid(directory: &File, device: u64) -> Option<String> {
    let mut links = std::fs::read_dir("/dev/disk/by-uuid").into_iter().flatten().flatten();
    if let Some(link) = links.find(|link| link.path().metadata().is_ok_and(|found| found.rdev() == device)) {
        return Some(link.file_name().to_string_lossy().replace('-', ""));
    }
    // SAFETY: this request fills in a length and sixteen bytes, and any bytes are valid there.
    let [length, bytes @ ..] =
        unsafe { ioctl(directory, Getter::<FS_IOC_GETFSUUID, [u8; 17]>::new()) }.ok()?;
    Some(bytes.iter().take(length.into()).map(|byte| format!("{byte:02x}")).collect())
}

/// `path` leads to the directory, and may be empty if that is where its file system is mounted.
pub fn place(directory: &File, path: &[u8]) -> Result<Place> {
    let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", directory.as_raw_fd()))?;
    let id = about.lines().find_map(|line| line.strip_prefix("mnt_id:")).unwrap_or_default().trim();
    let (line, stat) = (Line::find(&std::fs::read("/proc/self/mountinfo")?, id), directory.metadata()?);
    let own = match &line {
        Some(line) if line.could_be_varve() => None,
        _ => match fs::fstatvfs(directory)?.f_fsid {
            // XFS, among others, gives the device's number, which passes from one disk to another.
            fsid if fsid == 0 || fsid == stat.dev() => uuid(directory, stat.dev()),
            fsid => Some(format!("{fsid:016x}")),
        },
    };
    let system = own.or_else(|| line.as_ref().map(|line| text(&line.source)));
    let system = system.ok_or_else(|| Error::other("nothing tells which file system it is on"))?;
    let served_as = line.map(|line| line.served_as(path)).unwrap_or_default();
    Ok(Place { identity: format!("inode {} of {system}", stat.ino()), served_as })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_line_gives_the_path_on_the_server() {
        let table = b"41 1 8:1 / / rw - ext4 /dev/sda1 rw\n4 41 0:9 / /my\\040mnt rw shared:1 - nfs4 nas:/home/a rw\n";
        let served_as = |id| Line::find(table, id).unwrap().served_as(b"/my mnt/b").join(&b' ');
        assert_eq!((served_as("4"), served_as("41")), (b"nas: home a b".to_vec(), Vec::new()));
        assert_eq!(Line::find(table, "1"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn escapes_are_undone(name: Vec<u8>) {
            let escape = |byte: &u8| match b" \t\n\\".contains(byte) {
                true => format!("\\{byte:03o}").into_bytes(),
                false => vec![*byte],
            };
            prop_assert_eq!(unescape(&name.iter().flat_map(escape).collect::<Vec<_>>()), name);
        }
    }
}
