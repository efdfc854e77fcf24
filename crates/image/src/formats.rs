//! Tells the files that hold a disk in some format from a disk's own bytes. No I/O.

use Format::{Archive, Container, Own};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// By the name that QEMU has for it.
    Container(&'static str),
    Archive(&'static str),
    Own(&'static str),
}

/// What stands at which offset from the start.
const HEADS: &[(usize, &[u8], Format)] = &[
    (0, b"QFI\xfb\0\0\0\x01", Container("qcow")),
    (0, b"QFI\xfb", Container("qcow2")),
    (0, b"QED\0", Container("qed")),
    (0, b"KDMV", Container("vmdk")),
    (0, b"COWD", Container("vmdk")),
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", Container("vmdk")),
    (0, b"# Disk DescriptorFile", Container("vmdk")),
    (0, b"\xef\xbb\xbf# Disk DescriptorFile", Container("vmdk")),
    (0x40, b"\x7f\x10\xda\xbe", Container("vdi")),
    (0, b"conectix", Container("vpc")),
    (0, b"vhdxfile", Container("vhdx")),
    (0, b"WithoutFreeSpace", Container("parallels")),
    (0, b"WithouFreSpacExt", Container("parallels")),
    (0, b"Bochs Virtual HD Image", Container("bochs")),
    (0, b"#!/bin/sh\n#V2.0 Format", Container("cloop")),
    (0, b"\x1f\x8b\x08", Archive("gzip")),
    (0, b"\xfd7zXZ\0", Archive("xz")),
    (0, b"\x28\xb5\x2f\xfd", Archive("zstd")),
    (0, b"\x04\x22\x4d\x18", Archive("lz4")),
    (4, b"1AY&SY", Archive("bzip2")),
    (0, b"PK\x03\x04", Archive("zip")),
    (0, b"7z\xbc\xaf\x27\x1c", Archive("7z")),
    (257, b"ustar", Archive("tar or OVA")),
    (0, b"VMA\0", Archive("VMA")),
    (0, b"\x3a\xff\x26\xed", Archive("Android sparse")),
    (0, b"rbd image v2\n", Archive("RBD export")),
    (0, b"rbd diff v", Archive("RBD export")),
    (0, b"VARVEST", Own("a stream from `varve send`; give it to `varve receive`")),
];

/// And which starts the last 512 bytes.
const TAILS: &[(&[u8], Format)] = &[(b"conectix", Container("vpc")), (b"koly\0\0\0\x04", Container("dmg"))];

pub fn recognise(head: &[u8], tail: &[u8]) -> Option<Format> {
    let at_head =
        HEADS.iter().find(|(at, magic, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic)));
    let at_tail = || {
        TAILS.iter().find(|(magic, _)| tail.last_chunk::<512>().is_some_and(|last| last.starts_with(magic)))
    };
    let text = String::from_utf8_lossy(&head[..head.len().min(2048)]);
    let is_descriptor = text.contains("parentCID=") && text.contains("createType=") && !text.contains('\0');
    at_head
        .map(|(.., format)| *format)
        .or_else(|| at_tail().map(|(_, format)| *format))
        .or(is_descriptor.then_some(Container("vmdk")))
}

impl Format {
    pub fn refusal(self) -> String {
        let what = match self {
            Container(name) => format!(
                "is a {name} image, not a raw one; serve it with `qemu-nbd --read-only --persistent --format {name} \
                 --bind 127.0.0.1 --port 10810 FILE`, and import nbd://127.0.0.1:10810"
            ),
            Archive(name) => format!("is packed as {name}, and no raw image; unpack it first"),
            Own(what) => format!("is {what}"),
        };
        format!("{what}. If the disk really holds these very bytes, add --raw")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_raw_whatever_file_system_it_holds() {
        let mut disk = vec![0; 4096];
        assert_eq!([recognise(&disk, &disk), recognise(&[], &[]), recognise(b"QF", b"QF")], [None; 3]);
        for start in [&b"\xeb\x63\x90"[..], b"XFSB", b"LUKS\xba\xbe", b"\xeb\x52\x90NTFS"] {
            disk[..start.len()].copy_from_slice(start);
            assert_eq!(recognise(&disk, &disk), None);
        }
        disk[4096 - 512..][..8].copy_from_slice(b"conectix");
        assert_eq!(recognise(&disk, &disk), Some(Container("vpc")));
    }
}
