//! What a share can hold of a file's extended attributes and access control lists. No I/O.
//!
//! Linux gives no attribute over 64 KiB, which bounds what is parsed here.

use super::source::Original;
use varve_share::is_users_xattr;

const POSIX_ACCESS: &[u8] = b"system.posix_acl_access";
const POSIX_DEFAULT: &[u8] = b"system.posix_acl_default";
const NFS4: &[u8] = b"system.nfs4_acl";
/// Other views of the same list.
const NFS4_PARTS: [&[u8]; 2] = [b"system.nfs4_dacl", b"system.nfs4_sacl"];
const POSIX_VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNING_GROUP: u16 = 0x04;
/// Entries for a named user and for a named group.
const NAMED: [u16; 2] = [0x02, 0x08];
const NFS4_INHERITED_BY_ANY: u32 = 0x3;

/// What had to go.
#[derive(Debug, Default, PartialEq)]
pub struct Losses {
    pub acl: bool,
    pub xattrs: Vec<Vec<u8>>,
}

/// Leaves in `original` only what a share holds.
pub fn reduce(original: &mut Original) -> Losses {
    let mut losses = Losses::default();
    for (name, value) in original.xattrs.extract_if(.., |name, _| !is_users_xattr(name)) {
        match &name[..] {
            // With such a list the mode's group bits are its mask, which may grant more than the group has.
            POSIX_ACCESS => {
                let entries = posix_entries(&value);
                let group = entries.iter().flatten().find(|(tag, _)| *tag == OWNING_GROUP);
                original.stat.mode &= !0o070 | (group.map_or(0, |(_, rights)| u32::from(rights & 7)) << 3);
                losses.acl |= entries.is_none_or(|all| all.iter().any(|(tag, _)| NAMED.contains(tag)));
            }
            POSIX_DEFAULT => losses.acl = true,
            NFS4 => losses.acl |= only_restates_mode(&value) != Some(true),
            name if NFS4_PARTS.contains(&name) => {}
            _ => losses.xattrs.push(name),
        }
    }
    losses
}

/// Tags and rights.
fn posix_entries(value: &[u8]) -> Option<Vec<(u16, u16)>> {
    let (entries, []) = value.strip_prefix(&POSIX_VERSION)?.as_chunks::<8>() else { return None };
    let half = |entry: &[u8; 8], at: usize| u16::from_le_bytes([entry[at], entry[at + 1]]);
    Some(entries.iter().map(|entry| (half(entry, 0), half(entry, 2))).collect())
}

/// Over NFS 4 every file has a list, which the server makes up from the mode if there is no other.
fn only_restates_mode(mut value: &[u8]) -> Option<bool> {
    let word = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    for _ in 0..word(&mut value)? {
        let (_kind, flags, _rights) = (word(&mut value)?, word(&mut value)?, word(&mut value)?);
        let length = word(&mut value)? as usize;
        let who = &value.split_off(..length.checked_next_multiple_of(4)?)?[..length];
        if flags & NFS4_INHERITED_BY_ANY != 0 || !matches!(who, b"OWNER@" | b"GROUP@" | b"EVERYONE@") {
            return Some(false);
        }
    }
    Some(true)
}

#[cfg(test)]
mod tests {
    use super::super::source::Stat;
    use super::*;
    use proptest::prelude::*;
    use varve_share::{FileKind, Time};

    fn reduced(mode: u32, name: &[u8], value: Vec<u8>) -> (u32, Losses) {
        let time = Time::default();
        let stat = Stat {
            id: (1, 1),
            kind: FileKind::File,
            mode,
            uid: 0,
            gid: 0,
            links: 1,
            size_bytes: 0,
            device: (0, 0),
            accessed: time,
            modified: time,
            changed: time,
        };
        let xattrs = [(name.to_vec(), value), (b"user.kept".to_vec(), vec![])].into();
        let mut original = Original { stat, xattrs, target: vec![] };
        let losses = reduce(&mut original);
        assert!(original.xattrs.keys().eq([b"user.kept"]));
        (original.stat.mode, losses)
    }

    fn nfs4(entries: &[(u32, &str)]) -> Vec<u8> {
        let mut value = (entries.len() as u32).to_be_bytes().to_vec();
        for (flags, who) in entries {
            value.extend([0, *flags, 1, who.len() as u32].map(u32::to_be_bytes).concat());
            value.extend(who.bytes());
            value.resize(value.len().next_multiple_of(4), 0);
        }
        value
    }

    #[test]
    fn only_lists_that_say_more_than_the_mode_are_losses() {
        let is_loss = |entries: &[(u32, &str)]| reduced(0o644, NFS4, nfs4(entries)).1.acl;
        assert!(!is_loss(&[(0, "OWNER@"), (0x40, "GROUP@"), (0, "EVERYONE@")]));
        assert!(is_loss(&[(0, "OWNER@"), (0, "ann@example.com")]));
        assert!(is_loss(&[(1, "OWNER@")]));
        assert_eq!(reduced(0o644, b"btrfs.compression", vec![]).1.xattrs, [b"btrfs.compression"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_list_widens_a_mode(mode in 0..0o10000_u32, noise in prop::collection::vec(0..9_u8, 0..64)) {
            let (left, _) = reduced(mode, POSIX_ACCESS, [&POSIX_VERSION[..], &noise].concat());
            prop_assert_eq!((left & !mode, left | 0o070), (0, mode | 0o070));
            prop_assert_eq!(reduced(mode, NFS4, noise).0, mode);
        }

        #[test]
        fn a_list_that_is_cut_short_is_a_loss(cut in 0..44_usize) {
            let value = nfs4(&[(0, "OWNER@"), (0, "GROUP@")]);
            prop_assert!(reduced(0o644, NFS4, value[..cut].to_vec()).1.acl);
        }
    }
}
