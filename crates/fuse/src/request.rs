//! Requests from the kernel, as `linux/fuse.h` lays them out. No I/O.
//!
//! Invariant: nothing is allocated but copies of bytes that have arrived.

use bytes::Bytes;
use varve_share::{Edit, SetTime, Time};

pub const HEADER_BYTES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    /// Of the calling thread. Zero if it is outside this process's namespace.
    pub thread: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub handle: u64,
    pub offset: u64,
    pub length: u32,
    /// `FUSE_WRITE_*`.
    pub kind: u32,
    /// `O_*`.
    pub flags: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub handle: u64,
    pub owner: u64,
    pub first: u64,
    pub last: u64,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: i32,
    pub pid: u32,
    pub is_flock: bool,
}

#[derive(Debug, PartialEq)]
pub enum Operation {
    Init {
        major: u32,
        minor: u32,
        read_ahead_bytes: u32,
        flags: u32,
    },
    /// Nodes, and how many look-ups of each.
    Forget(Vec<(u64, u64)>),
    Interrupt {
        unique: u64,
    },
    LookUp {
        name: Vec<u8>,
    },
    Stat {
        only_size: bool,
    },
    Edit {
        edit: Edit,
        handle: Option<u64>,
        drops_privileges: bool,
    },
    ReadLink,
    Make {
        name: Vec<u8>,
        mode: u32,
        device: u32,
        target: Vec<u8>,
    },
    Create {
        name: Vec<u8>,
        mode: u32,
        flags: i32,
    },
    Link {
        node: u64,
        name: Vec<u8>,
    },
    Remove {
        name: Vec<u8>,
        is_directory: bool,
    },
    Rename {
        name: Vec<u8>,
        to: u64,
        to_name: Vec<u8>,
        flags: u32,
    },
    Open {
        flags: i32,
    },
    Read(Transfer),
    Write(Transfer, Bytes),
    Flush {
        handle: u64,
        owner: u64,
    },
    Sync {
        handle: u64,
    },
    Release {
        handle: u64,
    },
    OpenDirectory,
    List {
        part: Transfer,
        with_attrs: bool,
    },
    ReleaseDirectory {
        handle: u64,
    },
    Space,
    GetXattr {
        name: Vec<u8>,
        room_bytes: u32,
    },
    ListXattrs {
        room_bytes: u32,
    },
    SetXattr {
        name: Vec<u8>,
        value: Option<Vec<u8>>,
        flags: i32,
    },
    TestLock(Range),
    Lock {
        range: Range,
        wait: bool,
    },
    Allocate {
        handle: u64,
        offset: u64,
        length: u64,
        mode: i32,
    },
    Seek {
        handle: u64,
        offset: u64,
        whence: i32,
    },
    Copy {
        from: (u64, u64),
        to: (u64, u64),
        length: u64,
    },
    Control,
    /// The kernel does without it from then on.
    Unknown,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.take(length).and(Some(self))
    }

    fn u32(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    fn i32(&mut self) -> Option<i32> {
        self.u32().map(u32::cast_signed)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take(8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    fn name(&mut self) -> Option<Vec<u8>> {
        let name = self.take(self.0.iter().position(|byte| *byte == 0)?)?;
        self.skip(1).map(|_| name.to_vec())
    }

    fn transfer(&mut self) -> Option<Transfer> {
        let (handle, offset, length, kind) = (self.u64()?, self.u64()?, self.u32()?, self.u32()?);
        let flags = self.skip(8)?.i32()?;
        self.skip(4)?;
        (offset <= i64::MAX as u64).then_some(Transfer { handle, offset, length, kind, flags })
    }

    fn range(&mut self) -> Option<Range> {
        let (handle, owner, first, last) = (self.u64()?, self.u64()?, self.u64()?, self.u64()?);
        let (kind, pid, is_flock) = (self.i32()?, self.u32()?, self.u32()? & 1 != 0);
        Some(Range { handle, owner, first, last, kind, pid, is_flock })
    }

    fn edit(&mut self) -> Option<Operation> {
        let valid = self.u32()?;
        let has = |bit: u32| valid >> bit & 1 != 0;
        let (handle, size_bytes) = (self.skip(4)?.u64()?, self.u64()?);
        let (accessed, modified) = (self.skip(8)?.u64()?, self.u64()?);
        let (accessed_nanos, modified_nanos) = (self.skip(8)?.u32()?, self.u32()?);
        let (mode, uid, gid) = (self.skip(4)?.u32()?, self.skip(4)?.u32()?, self.u32()?);
        let time = |is_now, seconds: u64, nanos| match is_now {
            true => SetTime::Now,
            false => SetTime::To(Time { seconds: seconds.cast_signed(), nanos }),
        };
        let edit = Edit {
            mode: has(0).then_some(mode & 0o7777),
            uid: has(1).then_some(uid),
            gid: has(2).then_some(gid),
            size_bytes: has(3).then_some(size_bytes),
            accessed: has(4).then_some(time(has(7), accessed, accessed_nanos)),
            modified: has(5).then_some(time(has(8), modified, modified_nanos)),
            if_changed_at: None,
        };
        // An empty one stands for `chown(-1, -1)`, or comes before a change to a set-id file.
        Some(Operation::Edit {
            edit,
            handle: has(6).then_some(handle),
            drops_privileges: has(11) || edit == Edit::default(),
        })
    }
}

pub fn header(message: &[u8]) -> Option<Header> {
    let mut at = Reader(message);
    if message.len() < HEADER_BYTES || at.u32()? as usize != message.len() {
        return None;
    }
    let (opcode, unique, node) = (at.u32()?, at.u64()?, at.u64()?);
    Some(Header { opcode, unique, node, uid: at.u32()?, gid: at.u32()?, thread: at.u32()? })
}

/// A write's data stays in `message`.
pub fn operation(opcode: u32, node: u64, message: &Bytes) -> Option<Operation> {
    use Operation::*;
    let at = &mut Reader(message.get(HEADER_BYTES..)?);
    Some(match opcode {
        1 => LookUp { name: at.name()? },
        2 => Forget(vec![(node, at.u64()?)]),
        // The kernel names a handle only for a read at the end, or a seek from there.
        3 => Stat { only_size: at.u32()? & 1 != 0 },
        4 => at.edit()?,
        5 => ReadLink,
        6 => Make { name: at.name()?, target: at.name()?, mode: libc::S_IFLNK | 0o777, device: 0 },
        8 => Make { mode: at.u32()?, device: at.u32()?, name: at.skip(8)?.name()?, target: Vec::new() },
        9 => {
            let mode = libc::S_IFDIR | at.u32()? & 0o7777;
            Make { mode, name: at.skip(4)?.name()?, device: 0, target: Vec::new() }
        }
        10 | 11 => Remove { name: at.name()?, is_directory: opcode == 11 },
        12 => Rename { to: at.u64()?, name: at.name()?, to_name: at.name()?, flags: 0 },
        13 => Link { node: at.u64()?, name: at.name()? },
        14 => Open { flags: at.i32()? },
        15 => Read(at.transfer()?),
        16 => {
            let part = at.transfer()?;
            Write(part, message.slice_ref(at.take(part.length as usize)?))
        }
        17 => Space,
        18 => Release { handle: at.u64()? },
        20 => Sync { handle: at.u64()? },
        21 => {
            let (length, flags, name) = (at.u32()?, at.i32()?, at.name()?);
            SetXattr { name, value: Some(at.take(length as usize)?.to_vec()), flags }
        }
        22 => GetXattr { room_bytes: at.u32()?, name: at.skip(4)?.name()? },
        23 => ListXattrs { room_bytes: at.u32()? },
        24 => SetXattr { name: at.name()?, value: None, flags: 0 },
        25 => Flush { handle: at.u64()?, owner: at.skip(8)?.u64()? },
        26 => Init { major: at.u32()?, minor: at.u32()?, read_ahead_bytes: at.u32()?, flags: at.u32()? },
        27 => OpenDirectory,
        28 | 44 => List { part: at.transfer()?, with_attrs: opcode == 44 },
        29 => ReleaseDirectory { handle: at.u64()? },
        31 => TestLock(at.range()?),
        32 | 33 => Lock { range: at.range()?, wait: opcode == 33 },
        35 => Create { flags: at.i32()?, mode: at.u32()?, name: at.skip(8)?.name()? },
        36 => Interrupt { unique: at.u64()? },
        39 => Control,
        42 => {
            let (count, mut all) = (at.u32()?, Vec::new());
            at.skip(4)?;
            for _ in 0..count {
                all.push((at.u64()?, at.u64()?));
            }
            Forget(all)
        }
        43 => Allocate { handle: at.u64()?, offset: at.u64()?, length: at.u64()?, mode: at.i32()? },
        45 => Rename { to: at.u64()?, flags: at.u32()?, name: at.skip(4)?.name()?, to_name: at.name()? },
        46 => Seek { handle: at.u64()?, offset: at.u64()?, whence: at.i32()? },
        47 => Copy { from: (at.u64()?, at.u64()?), to: (at.skip(8)?.u64()?, at.u64()?), length: at.u64()? },
        _ => Unknown,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn message(opcode: u32, parts: &[&[u8]]) -> Bytes {
        let body = parts.concat();
        let length = (HEADER_BYTES + body.len()) as u32;
        [&length.to_ne_bytes()[..], &opcode.to_ne_bytes(), &[7; 32], &body].concat().into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_give_no_more_than_arrived(body in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..120)) {
            for opcode in 0..60 {
                let message = message(opcode, &[&body]);
                prop_assert_eq!(header(&message).map(|header| header.opcode), Some(opcode));
                prop_assert_eq!(header(&message[..message.len() - 1]), None);
                let bytes = match operation(opcode, 1, &message) {
                    Some(Operation::Forget(all)) => 8 * all.len(),
                    Some(Operation::Write(_, data)) => data.len(),
                    Some(Operation::SetXattr { name, value, .. }) => name.len() + value.map_or(0, |value| value.len()),
                    _ => 0,
                };
                prop_assert!(bytes <= body.len());
            }
        }

        #[test]
        fn a_write_is_whole_or_refused(offset in 0..1u64 << 62, data in prop::collection::vec(any::<u8>(), 1..50), cut in 1..40usize) {
            let part = Transfer { handle: 9, offset, length: data.len() as u32, kind: 4, flags: libc::O_APPEND };
            let (length, flags) = (part.length.to_ne_bytes(), part.flags.to_ne_bytes());
            let whole = message(16, &[&9u64.to_ne_bytes(), &offset.to_ne_bytes(), &length, &4u32.to_ne_bytes(), &[1; 8], &flags, &[0; 4], &data]);
            prop_assert_eq!(operation(16, 1, &whole), Some(Operation::Write(part, data.into())));
            prop_assert_eq!(operation(16, 1, &whole.slice(..whole.len() - cut)), None);
        }

        #[test]
        fn names_are_any_bytes(name in prop::collection::vec(1..=255u8, 1..300), to_name in prop::collection::vec(1..=255u8, 1..300)) {
            let whole = message(45, &[&5u64.to_ne_bytes(), &2u32.to_ne_bytes(), &[0; 4], &name, &[0], &to_name, &[0]]);
            prop_assert_eq!(operation(45, 1, &whole.slice(..whole.len() - 1)), None);
            prop_assert_eq!(operation(45, 1, &whole), Some(Operation::Rename { name, to: 5, to_name, flags: 2 }));
        }
    }
}
