//! The mount protocol, version 3 (RFC 1813, appendix I): from a path to its first handle.
//!
//! Invariant: a mount grants nothing. Each later call is checked by itself, and the list of mounts is
//! only for show.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::IpAddr;

use varve_share::{Fault, FileId, FileKind, Files, Outcome};

use crate::rpc::{AUTH_NONE, AUTH_SYS, Call, MAX_RECORD_BYTES, Refusal};
use crate::status;
use crate::xdr::{Reader, Writer};

const MNT: u32 = 1;
const DUMP: u32 = 2;
const UMNT: u32 = 3;
const UMNTALL: u32 = 4;
const EXPORT: u32 = 5;
const MAX_PATH_BYTES: usize = 1024;
/// Of one core. The oldest are forgotten.
const MAX_MOUNTS: usize = 512;

pub struct Mounts {
    files: Files,
    mounted: RefCell<VecDeque<(IpAddr, Vec<u8>)>>,
}

impl Mounts {
    pub fn new(files: Files) -> Self {
        Self { files, mounted: RefCell::default() }
    }

    pub async fn answer(&self, call: &Call, mut args: Reader, out: &mut Writer) -> Result<(), Refusal> {
        match call.procedure {
            MNT => self.mount(call, args.slice(MAX_PATH_BYTES)?, out).await,
            DUMP => self.dump(call, out).await,
            UMNT => self.forget(call.peer, Some(args.slice(MAX_PATH_BYTES)?)),
            UMNTALL => self.forget(call.peer, None),
            EXPORT => self.export(call, out).await?,
            _ => return Err(Refusal::NoProcedure),
        }
        Ok(())
    }

    async fn mount(&self, call: &Call, path: &[u8], out: &mut Writer) {
        match self.resolve(call, path).await {
            Ok(directory) => {
                out.u32(status::OK).opaque(&directory.handle()).u32(2).u32(AUTH_SYS).u32(AUTH_NONE);
                self.forget(call.peer, Some(path));
                let mut mounted = self.mounted.borrow_mut();
                if mounted.len() == MAX_MOUNTS {
                    mounted.pop_front();
                }
                mounted.push_back((call.peer, path.to_vec()));
            }
            Err(fault) => {
                use status::{ACCES, INVAL, IO, NAMETOOLONG, NOENT, NOTDIR, STALE};
                out.u32(match status::of(&fault) {
                    known @ (NOENT | ACCES | NOTDIR | INVAL | NAMETOOLONG) => known,
                    STALE => NOENT,
                    _ => IO,
                });
            }
        }
    }

    /// It follows joins, but not symbolic links.
    async fn resolve(&self, call: &Call, path: &[u8]) -> Outcome<FileId> {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let share = names.next().and_then(|name| str::from_utf8(name).ok()).ok_or(Fault::NoEntry)?;
        let caller = call.caller();
        let mut file = self.files.stat(&caller, FileId::root(self.files.share(share).await?.id)).await?;
        for name in names {
            file = self.files.look_up(&caller, file.id, name).await?.file.ok_or(Fault::NoEntry)?;
        }
        (file.kind == FileKind::Directory).then_some(file.id).ok_or(Fault::NotDirectory)
    }

    fn forget(&self, client: IpAddr, path: Option<&[u8]>) {
        self.mounted.borrow_mut().retain(|(by, at)| *by != client || path.is_some_and(|path| path != at));
    }

    /// A client sees only its own mounts.
    async fn dump(&self, call: &Call, out: &mut Writer) {
        call.room.reserve(MAX_RECORD_BYTES).await;
        let host = call.peer.to_string();
        for (_, path) in self.mounted.borrow().iter().filter(|(by, _)| *by == call.peer) {
            out.bool(true).opaque(host.as_bytes()).opaque(path);
        }
        out.bool(false);
    }

    /// As many of the shares that the client may use as fit in a reply.
    async fn export(&self, call: &Call, out: &mut Writer) -> Result<(), Refusal> {
        call.room.reserve(MAX_RECORD_BYTES).await;
        let shares = self.files.shares().await.map_err(|_| Refusal::SystemError)?;
        for share in shares.iter().filter(|share| varve_dataset::allows(&share.allow, call.peer)) {
            let start = out.mark();
            out.bool(true).opaque(format!("/{}", share.name).as_bytes());
            for network in &share.allow {
                out.bool(true).opaque(network.as_bytes());
            }
            if out.bool(false).len() + 4 > MAX_RECORD_BYTES {
                out.truncate(start);
                break;
            }
        }
        out.bool(false);
        Ok(())
    }
}
