//! File attributes on the wire. No I/O.

use varve_io::mix;
use varve_share::{
    Attr, Changed, Edit, FileId, FileKind, MAX_FILE_BYTES, MAX_IO_BYTES, MAX_LINKS, MAX_NAME_BYTES, ROOT,
    SetTime, Space, Time,
};

use super::leases::LEASE;
use super::status::{Done, Status};
use crate::xdr::{Parsed, Reader, Writer};

const SUPPORTED_ATTRS: u32 = 0;
const TYPE: u32 = 1;
const FH_EXPIRE_TYPE: u32 = 2;
const CHANGE: u32 = 3;
const SIZE: u32 = 4;
const LINK_SUPPORT: u32 = 5;
const SYMLINK_SUPPORT: u32 = 6;
const NAMED_ATTR: u32 = 7;
const FSID: u32 = 8;
const UNIQUE_HANDLES: u32 = 9;
const LEASE_TIME: u32 = 10;
const RDATTR_ERROR: u32 = 11;
const ACLSUPPORT: u32 = 13;
const CANSETTIME: u32 = 15;
const CASE_INSENSITIVE: u32 = 16;
const CASE_PRESERVING: u32 = 17;
const CHOWN_RESTRICTED: u32 = 18;
const FILEHANDLE: u32 = 19;
const FILEID: u32 = 20;
const FILES_AVAIL: u32 = 21;
const FILES_FREE: u32 = 22;
const FILES_TOTAL: u32 = 23;
const HOMOGENEOUS: u32 = 26;
const MAXFILESIZE: u32 = 27;
const MAXLINK: u32 = 28;
const MAXNAME: u32 = 29;
const MAXREAD: u32 = 30;
const MAXWRITE: u32 = 31;
const MODE: u32 = 33;
const NO_TRUNC: u32 = 34;
const NUMLINKS: u32 = 35;
const OWNER: u32 = 36;
const OWNER_GROUP: u32 = 37;
const RAWDEV: u32 = 41;
const SPACE_AVAIL: u32 = 42;
const SPACE_FREE: u32 = 43;
const SPACE_TOTAL: u32 = 44;
const SPACE_USED: u32 = 45;
const TIME_ACCESS: u32 = 47;
const TIME_ACCESS_SET: u32 = 48;
const TIME_CREATE: u32 = 50;
const TIME_DELTA: u32 = 51;
const TIME_METADATA: u32 = 52;
const TIME_MODIFY: u32 = 53;
const TIME_MODIFY_SET: u32 = 54;
const MOUNTED_ON_FILEID: u32 = 55;
const SUPPATTR_EXCLCREAT: u32 = 75;
const CHANGE_ATTR_TYPE: u32 = 79;
const XATTR_SUPPORT: u32 = 82;

const MAX_MASK_WORDS: usize = 8;
const MAX_VALUES_BYTES: usize = 64 << 10;

/// A set of attributes. The highest bit stands for all from there on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mask(u128);

impl Mask {
    pub const SIZE: Self = Self::of(&[SIZE]);
    pub const SPACE: Self =
        Self::of(&[FILES_AVAIL, FILES_FREE, FILES_TOTAL, SPACE_AVAIL, SPACE_FREE, SPACE_TOTAL]);
    /// What a directory's entry says by itself.
    pub const OF_ENTRY: Self = Self::of(&[TYPE, FSID, RDATTR_ERROR, FILEID, MOUNTED_ON_FILEID]);
    const WRITE_ONLY: Self = Self::of(&[TIME_ACCESS_SET, TIME_MODIFY_SET]);
    const WRITABLE: Self = Self(Self::of(&[SIZE, MODE, OWNER, OWNER_GROUP]).0 | Self::WRITE_ONLY.0);
    const SUPPORTED: Self = Self(
        Self::spans(&[
            (SUPPORTED_ATTRS, RDATTR_ERROR),
            (CANSETTIME, FILES_TOTAL),
            (HOMOGENEOUS, MAXWRITE),
            (MODE, OWNER_GROUP),
            (RAWDEV, SPACE_USED),
            (TIME_ACCESS, TIME_ACCESS_SET),
            (TIME_CREATE, MOUNTED_ON_FILEID),
        ]) | Self::of(&[ACLSUPPORT, SUPPATTR_EXCLCREAT]).0,
    );

    fn supported(minor_version: u32) -> Self {
        Self(
            Self::SUPPORTED.0
                | if minor_version > 1 { Self::of(&[CHANGE_ATTR_TYPE, XATTR_SUPPORT]).0 } else { 0 },
        )
    }

    const fn of(attributes: &[u32]) -> Self {
        match attributes {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first | Self::of(rest).0),
        }
    }

    const fn spans(spans: &[(u32, u32)]) -> u128 {
        match spans {
            [] => 0,
            [(first, last), rest @ ..] => ((2 << *last) - (1 << *first)) | Self::spans(rest),
        }
    }

    pub fn read(args: &mut Reader) -> Parsed<Self> {
        let mut bits = 0;
        for index in 0..args.count(MAX_MASK_WORDS)? {
            let word = u128::from(args.u32()?);
            bits |= if index < 4 { word << (32 * index) } else { u128::from(word != 0) << 127 };
        }
        Ok(Self(bits))
    }

    /// The attributes that a client asks to see.
    pub fn read_wanted(args: &mut Reader, minor_version: u32) -> Done<Self> {
        let mask = Self::read(args)?;
        Status::INVAL.unless(!mask.meets(Self::WRITE_ONLY))?;
        Ok(Self(mask.0 & Self::supported(minor_version).0))
    }

    pub fn write(self, out: &mut Writer) {
        let words = (128 - self.0.leading_zeros()).div_ceil(32);
        out.u32(words);
        for index in 0..words {
            out.u32((self.0 >> (32 * index)) as u32);
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    fn members(mut self) -> impl Iterator<Item = u32> {
        std::iter::from_fn(move || {
            let lowest = (self.0 != 0).then(|| self.0.trailing_zeros())?;
            self.0 &= self.0 - 1;
            Some(lowest)
        })
    }
}

/// Attributes that a client sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub mask: Mask,
    pub edit: Edit,
}

impl Settings {
    pub fn read(args: &mut Reader) -> Done<Self> {
        let (mask, mut values) = read_values(args)?;
        let (mut edit, values) = (Edit::default(), &mut values);
        for attribute in mask.members() {
            match attribute {
                SIZE => edit.size_bytes = Some(values.u64()?),
                MODE => edit.mode = Some(values.u32()? & 0o7777),
                OWNER => edit.uid = Some(read_id(values)?),
                OWNER_GROUP => edit.gid = Some(read_id(values)?),
                TIME_ACCESS_SET => edit.accessed = Some(read_time(values)?),
                TIME_MODIFY_SET => edit.modified = Some(read_time(values)?),
                _ => return Err(Status::INVAL),
            }
        }
        Status::BADXDR.unless(values.rest().is_empty())?;
        Ok(Self { mask, edit })
    }
}

/// Attributes that a client compares.
pub fn read_expected(args: &mut Reader) -> Done<(Mask, Reader)> {
    let (mask, values) = read_values(args)?;
    Status::INVAL.unless(!mask.meets(Mask::WRITE_ONLY) && !mask.meets(Mask::of(&[RDATTR_ERROR])))?;
    Ok((mask, values))
}

fn read_values(args: &mut Reader) -> Done<(Mask, Reader)> {
    let (mask, values) = (Mask::read(args)?, args.opaque(MAX_VALUES_BYTES)?);
    Status::ATTRNOTSUPP.unless(mask.is_within(Mask::SUPPORTED))?;
    Ok((mask, Reader::new(values)))
}

fn read_id(values: &mut Reader) -> Done<u32> {
    let digits = values.slice(MAX_VALUES_BYTES)?;
    Status::INVAL.unless(!digits.is_empty())?;
    let id = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    id.filter(|&id| id != u32::MAX).ok_or(Status::BADOWNER)
}

fn read_time(values: &mut Reader) -> Done<SetTime> {
    if !values.bool()? {
        return Ok(SetTime::Now);
    }
    let time = Time { seconds: values.u64()? as i64, nanos: values.u32()? };
    Status::INVAL.unless(time.nanos < 1_000_000_000)?;
    Ok(SetTime::To(time))
}

/// What the attributes of a file say about more than that file.
pub struct System {
    pub space: Space,
    pub minor_version: u32,
}

/// `mask` comes from [`Mask::read_wanted`].
pub fn write(mask: Mask, file: &Attr, system: &System, out: &mut Writer) {
    mask.write(out);
    let length = out.blank();
    write_values(mask, file, system, out);
    out.patch(length, out.len_since(length) as u32 - 4);
}

pub fn write_values(mask: Mask, file: &Attr, system: &System, out: &mut Writer) {
    for attribute in mask.members() {
        match attribute {
            SUPPORTED_ATTRS => Mask::supported(system.minor_version).write(out),
            SUPPATTR_EXCLCREAT => Mask::WRITABLE.write(out),
            _ => _ = write_value(attribute, file, &system.space, out),
        }
    }
}

fn write_value<'a>(attribute: u32, file: &Attr, space: &Space, out: &'a mut Writer) -> &'a mut Writer {
    let time = |out: &'a mut Writer, time: Time| out.u64(time.seconds as u64).u32(time.nanos);
    match attribute {
        TYPE => out.u32(type_number(file.kind)),
        FH_EXPIRE_TYPE | RDATTR_ERROR | ACLSUPPORT => out.u32(0),
        // The version only ever rises.
        CHANGE_ATTR_TYPE => out.u32(0),
        CHANGE => out.u64(file.version),
        SIZE => out.u64(file.size_bytes),
        LINK_SUPPORT | SYMLINK_SUPPORT | UNIQUE_HANDLES | CANSETTIME | CASE_PRESERVING | CHOWN_RESTRICTED
        | HOMOGENEOUS | NO_TRUNC | XATTR_SUPPORT => out.bool(true),
        NAMED_ATTR | CASE_INSENSITIVE => out.bool(false),
        FSID => out.u64(file.id.share.0).u64(file.id.view),
        LEASE_TIME => out.u32(LEASE.as_secs() as u32),
        FILEHANDLE => out.opaque(&file.id.handle()),
        FILEID => out.u64(file.id.inode),
        FILES_AVAIL | FILES_FREE => out.u64(space.free_files),
        FILES_TOTAL => out.u64(space.files.saturating_add(space.free_files)),
        MAXFILESIZE => out.u64(MAX_FILE_BYTES),
        MAXLINK => out.u32(MAX_LINKS),
        MAXNAME => out.u32(MAX_NAME_BYTES as u32),
        MAXREAD | MAXWRITE => out.u64(MAX_IO_BYTES.into()),
        MODE => out.u32(file.mode),
        NUMLINKS => out.u32(file.links),
        OWNER => out.opaque(file.uid.to_string().as_bytes()),
        OWNER_GROUP => out.opaque(file.gid.to_string().as_bytes()),
        RAWDEV => out.u32(file.device.0).u32(file.device.1),
        SPACE_AVAIL | SPACE_FREE => out.u64(space.free_bytes),
        SPACE_TOTAL => out.u64(space.used_bytes.saturating_add(space.free_bytes)),
        SPACE_USED => out.u64(file.used_bytes),
        TIME_ACCESS => time(out, file.accessed),
        TIME_CREATE => time(out, file.born),
        TIME_DELTA => time(out, Time { seconds: 0, nanos: 1 }),
        TIME_METADATA => time(out, file.changed),
        TIME_MODIFY => time(out, file.modified),
        MOUNTED_ON_FILEID => out.u64(mounted_on(file.id)),
        _ => unreachable!("attribute {attribute} cannot be read"),
    }
}

/// The top of a file system covers no one inode, so it gets a number above all of theirs.
fn mounted_on(file: FileId) -> u64 {
    match file.inode == ROOT || file.view == FileId::SNAPSHOT_LIST {
        true => mix(mix(file.share.0, file.view), file.inode) >> 2 | 1 << 62,
        false => file.inode,
    }
}

/// In the order of their numbers, from one.
pub const KINDS: [FileKind; 7] = [
    FileKind::File,
    FileKind::Directory,
    FileKind::BlockDevice,
    FileKind::CharacterDevice,
    FileKind::Symlink,
    FileKind::Socket,
    FileKind::Fifo,
];

fn type_number(kind: FileKind) -> u32 {
    KINDS.iter().take_while(|&&other| other != kind).count() as u32 + 1
}

pub fn write_change(directory: &Changed, out: &mut Writer) {
    let before = directory.before.map(|before| before.version);
    out.bool(before.is_some()).u64(before.unwrap_or(0)).u64(directory.after.version);
}
