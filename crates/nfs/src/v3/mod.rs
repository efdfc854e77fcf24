//! NFS 3 (RFC 1813). It keeps no state at all.
//!
//! Invariants: every change carries a key that its retransmission has too. Every write is durable when
//! it is answered, so the write verifier never has to change.

pub mod reply;
pub mod request;

use bytes::Bytes;
use varve_share::{
    Caller, Edit, Fault, FileId, FileKind, Files, IfExists, MAX_FILE_BYTES, MAX_IO_BYTES, MAX_LINKS,
    MAX_NAME_BYTES, New, Once, Rename, may,
};

use crate::budget::BASE_BYTES;
use crate::rpc::{Call, Refusal};
use crate::xdr::{Reader, Writer};
use crate::{once, status};
use request::{Failure, Request};

const FILE_SYNC: u32 = 2;
const WRITE_VERIFIER: &[u8; 8] = b"varve\0\0\0";
/// Of a write's arguments before its data: the handle, offset, length, stability, and length again.
const WRITE_HEADER_BYTES: usize = 4 + FileId::HANDLE_BYTES + 20;
const BLOCK_BYTES: u32 = 4096;
const PREFERRED_LISTING_BYTES: u32 = 64 << 10;
/// Room for the most entries that a share lists at once.
const MAX_LISTING_BYTES: u32 = 512 << 10;
/// Hard links, symbolic links, the same limits for all files, and times that can be set.
const PROPERTIES: u32 = 0x1b;

mod access {
    pub const READ: u32 = 1;
    pub const LOOKUP: u32 = 2;
    pub const MODIFY: u32 = 4;
    pub const EXTEND: u32 = 8;
    pub const DELETE: u32 = 16;
    pub const EXECUTE: u32 = 32;
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Status(status::of(&fault))
    }
}

pub async fn answer(files: &Files, call: &Call, args: Reader, out: &mut Writer) -> Result<(), Refusal> {
    let start = out.mark();
    match carry_out(files, call, args, out).await {
        Ok(()) => {}
        Err(Failure::Rpc(refusal)) => return Err(refusal),
        Err(Failure::Status(status::JUKEBOX)) if request::is_change(call.procedure) => {
            return Err(Refusal::InDoubt);
        }
        Err(Failure::Status(status)) => {
            out.truncate(start);
            out.u32(status);
            for _ in 0..request::attributes_on_failure(call.procedure) {
                out.bool(false);
            }
        }
    }
    Ok(())
}

fn once(call: &Call, request: &Request, args: &[u8]) -> Option<Once> {
    request::is_change(call.procedure).then(|| {
        Once::new(match request {
            Request::Write { data, .. } => {
                once::key(call, &[&args[..WRITE_HEADER_BYTES], &once::checksum(data)])
            }
            _ => once::key(call, &[args]),
        })
    })
}

async fn carry_out(files: &Files, call: &Call, mut args: Reader, out: &mut Writer) -> Result<(), Failure> {
    let start = args.position();
    let (file, request) = request::parse(call.procedure, &mut args)?;
    let caller = &Caller { once: once(call, &request, args.since(start)), ..call.caller() };
    let status = out.mark();
    out.u32(status::OK);
    match request {
        Request::GetAttr => reply::attr(out, &files.stat(caller, file).await?),
        Request::SetAttr(edit) => reply::changed(out, &files.edit(caller, file, edit).await?),
        Request::LookUp { name } => {
            let found = files.look_up(caller, file, &name).await?;
            match &found.file {
                Some(file) => reply::after(out.opaque(&file.id.handle()), file),
                // With the directory's attributes, a client can remember that the name is missing.
                None => out.patch(status, status::NOENT),
            }
            reply::after(out, &found.directory);
        }
        Request::Access { wanted } => {
            let (attr, bits) = files.access(caller, file).await?;
            reply::after(out, &attr);
            out.u32(wanted & rights(attr.kind, bits));
        }
        Request::ReadLink => {
            let target = files.read_link(caller, file).await?;
            out.bool(false).opaque(&target);
        }
        Request::Read { offset, length } => {
            reserve(call, length).await;
            let data = files.read(caller, file, offset, length).await?;
            let length = data.bytes.iter().map(Bytes::len).sum::<usize>() as u32;
            reply::after(out, &data.file);
            out.u32(length)
                .bool(offset.saturating_add(length.into()) >= data.file.size_bytes)
                .payload(data.bytes);
        }
        Request::Write { offset, data } => {
            let length = data.len() as u32;
            reply::changed(out, &files.write(caller, file, offset, data).await?);
            out.u32(length).u32(FILE_SYNC).fixed(WRITE_VERIFIER);
        }
        Request::Create { name, new } => create(files, caller, file, &name, new, out).await?,
        Request::Remove { name, is_directory } => {
            reply::changed(out, &files.remove(caller, file, &name, Some(is_directory)).await?);
        }
        Request::Rename { name, to, to_name } => {
            let renamed = files.rename(caller, (file, &name), (to, &to_name), Rename::Replace).await?;
            reply::changed(out, &renamed.from);
            reply::changed(out, &renamed.to);
        }
        Request::Link { directory, name } => {
            let linked = files.link(caller, file, directory, &name).await?;
            reply::after(out, &linked.file);
            reply::changed(out, &linked.directory);
        }
        Request::List { cookie, most_bytes, with_attrs } => {
            let most_bytes = most_bytes.min(MAX_LISTING_BYTES);
            reserve(call, most_bytes).await;
            let after = if cookie <= reply::DOT_DOT_COOKIE { 0 } else { cookie };
            let most = reply::entries_within(most_bytes, with_attrs).max(1);
            let listing = files.list(caller, file, after, most, with_attrs).await?;
            if !reply::listing(out, &listing, cookie, most_bytes as usize, with_attrs) {
                return Err(Failure::Status(status::TOOSMALL));
            }
        }
        Request::FsStat => {
            let space = files.space(caller, file).await?;
            out.bool(false).u64(space.used_bytes.saturating_add(space.free_bytes));
            out.u64(space.free_bytes).u64(space.free_bytes);
            out.u64(space.files.saturating_add(space.free_files)).u64(space.free_files).u64(space.free_files);
            // For how many seconds this will hold.
            out.u32(0);
        }
        Request::FsInfo => {
            reply::after(out, &files.stat(caller, file).await?);
            for _reads_then_writes in 0..2 {
                out.u32(MAX_IO_BYTES).u32(MAX_IO_BYTES).u32(BLOCK_BYTES);
            }
            // Times are kept to the nanosecond.
            out.u32(PREFERRED_LISTING_BYTES).u64(MAX_FILE_BYTES).u32(0).u32(1).u32(PROPERTIES);
        }
        Request::PathConf => {
            reply::after(out, &files.stat(caller, file).await?);
            // Long names are refused, only root gives files away, and case matters and is kept.
            out.u32(MAX_LINKS).u32(MAX_NAME_BYTES as u32).bool(true).bool(true).bool(false).bool(true);
        }
        Request::Commit => {
            reply::after(out.bool(false), &files.stat(caller, file).await?);
            out.fixed(WRITE_VERIFIER);
        }
    }
    Ok(())
}

async fn reserve(call: &Call, bytes: u32) {
    if bytes as usize > BASE_BYTES / 2 {
        call.room.reserve(bytes as usize).await;
    }
}

async fn create(
    files: &Files,
    caller: &Caller,
    directory: FileId,
    name: &[u8],
    new: New,
    out: &mut Writer,
) -> Result<(), Fault> {
    let (if_exists, size_bytes) = (new.if_exists, new.edit.size_bytes);
    let mut created = files.create(caller, directory, name, new).await?;
    if if_exists == IfExists::Keep && !created.is_new {
        if created.file.kind != FileKind::File {
            return Err(Fault::Exists);
        }
        // As with `open`, a file that exists is at most truncated. That is a second change.
        if size_bytes.is_some() {
            let caller = Caller { once: caller.once.map(|once| Once::new(!once.key)), ..caller.clone() };
            let edit = Edit { size_bytes, ..Edit::default() };
            created.file = files.edit(&caller, created.file.id, edit).await?.after;
        }
    }
    reply::after(out.bool(true).opaque(&created.file.id.handle()), &created.file);
    reply::changed(out, &created.directory);
    Ok(())
}

/// From bits of [`may`] to those of [`access`].
fn rights(kind: FileKind, bits: u32) -> u32 {
    let given = |needed: u32, rights: u32| if bits & needed == needed { rights } else { 0 };
    let change = access::MODIFY | access::EXTEND;
    given(may::READ, access::READ)
        | match kind {
            FileKind::Directory => {
                given(may::EXECUTE, access::LOOKUP)
                    | given(may::WRITE | may::EXECUTE, change | access::DELETE)
            }
            _ => given(may::EXECUTE, access::EXECUTE) | given(may::WRITE, change),
        }
}
