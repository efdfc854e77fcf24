//! What version 4.2 adds: holes and copying (RFC 7862), and extended attributes (RFC 8276).
//!
//! `CLONE` is not offered, as it would have to be atomic. `COPY` shares blocks just the same.

use bytes::Bytes;
use varve_share::{MAX_NAME_BYTES, MAX_XATTR_BYTES, XattrMode};

use super::attrs;
use super::compound::Compound;
use super::data::{FILE_SYNC, WRITE_VERIFIER};
use super::states::{READ, Stateid, WRITE};
use super::status::{Done, Status};
use crate::rpc::MAX_RECORD_BYTES;
use crate::xdr::{Reader, Writer, padded};

pub const ALLOCATE: u32 = 59;
pub const COPY: u32 = 60;
pub const DEALLOCATE: u32 = 62;
pub const SEEK: u32 = 69;
const GETXATTR: u32 = 72;
pub const SETXATTR: u32 = 73;
pub const LISTXATTRS: u32 = 74;
pub const REMOVEXATTR: u32 = 75;

/// The only namespace that the protocol carries. Names travel without it.
const USER: &[u8] = b"user.";
/// The cookie, the count and the end of a list of names.
const EMPTY_LIST_BYTES: usize = 16;

pub enum Extra {
    Allocate { stateid: Stateid, range: (u64, u64), is_hole: bool },
    Copy { stateids: [Stateid; 2], offsets: [u64; 2], length: u64 },
    Seek { stateid: Stateid, offset: u64, is_hole: bool },
    GetXattr(Vec<u8>),
    SetXattr { mode: XattrMode, name: Vec<u8>, value: Option<Bytes> },
    ListXattrs { cookie: u64, most_bytes: u32 },
}

impl Extra {
    pub fn read(code: u32, args: &mut Reader) -> Done<Self> {
        Ok(match code {
            ALLOCATE | DEALLOCATE => Self::Allocate {
                stateid: Stateid::read(args)?,
                range: (args.u64()?, args.u64()?),
                is_hole: code == DEALLOCATE,
            },
            COPY => {
                let stateids = [Stateid::read(args)?, Stateid::read(args)?];
                let (offsets, length) = ([args.u64()?, args.u64()?], args.u64()?);
                let (_in_order, _at_once, other_servers) = (args.bool()?, args.bool()?, args.u32()?);
                Status::NOTSUPP.unless(other_servers == 0)?;
                Self::Copy { stateids, offsets, length }
            }
            SEEK => Self::Seek { stateid: Stateid::read(args)?, offset: args.u64()?, is_hole: args.bool()? },
            GETXATTR => Self::GetXattr(read_name(args)?),
            SETXATTR => {
                let mode = [XattrMode::Any, XattrMode::Create, XattrMode::Replace][args.count(2)?];
                let (name, value) = (read_name(args)?, args.opaque(MAX_RECORD_BYTES)?);
                Status::XATTR2BIG.unless(value.len() <= MAX_XATTR_BYTES)?;
                Self::SetXattr { mode, name, value: Some(value) }
            }
            LISTXATTRS => Self::ListXattrs { cookie: args.u64()?, most_bytes: args.u32()? },
            REMOVEXATTR => Self::SetXattr { mode: XattrMode::Replace, name: read_name(args)?, value: None },
            _ => return Err(Status::NOTSUPP),
        })
    }

    pub fn most_result_bytes(&self) -> usize {
        match self {
            Self::GetXattr(_) => MAX_XATTR_BYTES,
            Self::ListXattrs { most_bytes, .. } => *most_bytes as usize,
            _ => 0,
        }
    }
}

fn read_name(args: &mut Reader) -> Done<Vec<u8>> {
    let name = args.slice(MAX_RECORD_BYTES)?;
    Status::INVAL.unless(!name.is_empty() && !name.contains(&0))?;
    Status::NAMETOOLONG.unless(USER.len() + name.len() <= MAX_NAME_BYTES)?;
    Ok([USER, name].concat())
}

impl Compound<'_> {
    pub async fn extra(&mut self, extra: &Extra, out: &mut Writer) -> Done {
        let files = &self.server.files;
        match *extra {
            Extra::Allocate { stateid, range, is_hole } => {
                let file = self.admit(self.current, stateid, WRITE).await?;
                self.learn(files.allocate(&self.changer(), file, range, is_hole, !is_hole).await?.after);
            }
            Extra::Copy { stateids, offsets, length } => self.copy(stateids, offsets, length, out).await?,
            Extra::Seek { stateid, offset, is_hole } => {
                let file = self.admit(self.current, stateid, READ).await?;
                let found = files.seek(&self.caller, file, offset, is_hole).await?.ok_or(Status::NXIO)?;
                out.bool(is_hole && found >= self.stat().await?.size_bytes).u64(found);
            }
            Extra::GetXattr(ref name) => {
                out.opaque(&files.get_xattr(&self.caller, self.real_file(Status::NOXATTR)?, name).await?);
            }
            Extra::SetXattr { mode, ref name, ref value } => {
                let (file, value) = (self.real_file(Status::ROFS)?, value.as_deref().map(Vec::from));
                let changed = files.set_xattr(&self.changer(), file, name, value, mode).await?;
                attrs::write_change(&changed, out);
                self.learn(changed.after);
            }
            Extra::ListXattrs { cookie, most_bytes } => self.list_xattrs(cookie, most_bytes, out).await?,
        }
        Ok(())
    }

    /// It may copy only a first part, and the client then asks for the rest.
    async fn copy(
        &mut self,
        stateids: [Stateid; 2],
        offsets: [u64; 2],
        length: u64,
        out: &mut Writer,
    ) -> Done {
        let from = self.admit(self.saved, stateids[0], READ).await?;
        let to = self.admit(self.current, stateids[1], WRITE).await?;
        let files = &self.server.files;
        let length = match length {
            0 => files
                .stat(&self.caller, from)
                .await?
                .size_bytes
                .checked_sub(offsets[0])
                .ok_or(Status::INVAL)?,
            length => length,
        };
        let (changed, copied) =
            files.copy(&self.changer(), (from, offsets[0]), (to, offsets[1]), length).await?;
        self.learn(changed.after);
        out.u32(0).u64(copied).u32(FILE_SYNC).u64(WRITE_VERIFIER).bool(true).bool(true);
        Ok(())
    }

    /// A cookie is how many names have been listed.
    async fn list_xattrs(&mut self, cookie: u64, most_bytes: u32, out: &mut Writer) -> Done {
        let file = self.stat().await?;
        let all = match file.has_xattrs {
            true => self.server.files.list_xattrs(&self.caller, file.id).await?,
            false => Vec::new(),
        };
        let left: Vec<_> =
            all.iter().filter_map(|name| name.strip_prefix(USER)).skip(cookie as usize).collect();
        let mut bytes = EMPTY_LIST_BYTES;
        let fit = left.iter().take_while(|name| {
            bytes += 4 + padded(name.len());
            bytes <= most_bytes as usize
        });
        let count = fit.count();
        Status::TOOSMALL.unless(most_bytes as usize >= EMPTY_LIST_BYTES && (count > 0 || left.is_empty()))?;
        out.u64(cookie + count as u64).u32(count as u32);
        left[..count].iter().for_each(|name| _ = out.opaque(name));
        out.bool(count == left.len());
        Ok(())
    }
}
