//! The parts of NFS 3's results. No I/O.

use varve_share::{Attr, Changed, FileKind, Listing, Time};

use crate::xdr::{Writer, padded};

/// Of attributes that are present.
const ATTR_BYTES: usize = 88;
/// Of a listing without entries: the directory, a verifier, and two flags at the end.
const LISTING_BYTES: usize = ATTR_BYTES + 16;
/// Of an entry without its name: a flag, the inode, the name's length and the cookie.
const ENTRY_BYTES: usize = 24;
/// What attributes and a handle add to an entry.
const PLUS_BYTES: usize = ATTR_BYTES + 8 + varve_share::FileId::HANDLE_BYTES;
/// The share's own cookies start above these.
const DOT_COOKIE: u64 = 1;
pub const DOT_DOT_COOKIE: u64 = 2;

/// Times outside 1970 to 2106 show as the nearest that the protocol has.
fn time(out: &mut Writer, time: Time) {
    out.u32(time.seconds.clamp(0, u32::MAX.into()) as u32).u32(time.nanos);
}

pub fn attr(out: &mut Writer, attr: &Attr) {
    out.u32(match attr.kind {
        FileKind::File => 1,
        FileKind::Directory => 2,
        FileKind::BlockDevice => 3,
        FileKind::CharacterDevice => 4,
        FileKind::Symlink => 5,
        FileKind::Socket => 6,
        FileKind::Fifo => 7,
    });
    out.u32(attr.mode).u32(attr.links).u32(attr.uid).u32(attr.gid);
    out.u64(attr.size_bytes).u64(attr.used_bytes).u32(attr.device.0).u32(attr.device.1);
    // Inodes repeat between shares and snapshots, so each is a file system of its own.
    out.u64(varve_io::mix(attr.id.share.0, attr.id.view)).u64(attr.id.inode);
    for moment in [attr.accessed, attr.modified, attr.changed] {
        time(out, moment);
    }
}

/// A `post_op_attr`.
pub fn after(out: &mut Writer, file: &Attr) {
    attr(out.bool(true), file);
}

/// A `wcc_data`.
pub fn changed(out: &mut Writer, change: &Changed) {
    out.bool(change.before.is_some());
    if let Some(before) = &change.before {
        time(out.u64(before.size_bytes), before.modified);
        time(out, before.changed);
    }
    after(out, &change.after);
}

/// The most entries that `bytes` of results have room for.
pub fn entries_within(bytes: u32, with_attrs: bool) -> u32 {
    let least = ENTRY_BYTES + 4 + if with_attrs { PLUS_BYTES } else { 0 };
    bytes.saturating_sub(LISTING_BYTES as u32) / least as u32
}

/// The entries after `cookie` that fit in `most_bytes`. False if there are some, and none fits.
pub fn listing(
    out: &mut Writer,
    listing: &Listing,
    cookie: u64,
    most_bytes: usize,
    with_attrs: bool,
) -> bool {
    let directory = &listing.directory;
    let dots = [
        (&b"."[..], DOT_COOKIE, directory.id.inode, Some(directory)),
        (&b".."[..], DOT_DOT_COOKIE, listing.parent.inode, None),
    ];
    let named = listing
        .entries
        .iter()
        .map(|entry| (&entry.name[..], entry.cookie, entry.id.inode, entry.attr.as_ref()));
    let Some(mut left) = most_bytes.checked_sub(LISTING_BYTES) else { return false };
    out.reserve(
        most_bytes.min(LISTING_BYTES + (listing.entries.len() + 2) * (ENTRY_BYTES + 32 + PLUS_BYTES)),
    );
    after(out, directory);
    out.u64(0);
    let mut is_end = listing.is_end;
    for (count, (name, cookie, inode, attr)) in
        dots.into_iter().filter(|dot| dot.1 > cookie).chain(named).enumerate()
    {
        let plus_bytes = if with_attrs { attr.map_or(8, |_| PLUS_BYTES) } else { 0 };
        let Some(rest) = left.checked_sub(ENTRY_BYTES + padded(name.len()) + plus_bytes) else {
            if count == 0 {
                return false;
            }
            is_end = false;
            break;
        };
        left = rest;
        out.bool(true).u64(inode).opaque(name).u64(cookie);
        match attr {
            _ if !with_attrs => {}
            Some(attr) => {
                after(out, attr);
                out.bool(true).opaque(&attr.id.handle());
            }
            None => _ = out.bool(false).bool(false),
        }
    }
    out.bool(false).bool(is_end);
    true
}
