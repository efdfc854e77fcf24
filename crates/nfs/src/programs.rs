//! The RPC programs on the port, as one core serves them.

use std::net::SocketAddr;
use std::rc::Rc;

use varve_io::LocalFuture;
use varve_share::Files;

use crate::mount::Mounts;
use crate::rpc::{Call, Refusal};
use crate::v3;
use crate::v4::V4;
use crate::xdr::{Reader, Writer};

pub const NFS: u32 = 100_003;
pub const MOUNT: u32 = 100_005;
/// Each program and version.
pub const ALL: [(u32, u32); 3] = [(NFS, 3), (NFS, 4), (MOUNT, 3)];

/// What a connection asks.
pub trait Service {
    /// Appends the results to `out`.
    fn answer<'a>(
        &'a self,
        call: &'a Call,
        args: Reader,
        out: &'a mut Writer,
    ) -> LocalFuture<'a, Result<(), Refusal>>;
}

pub struct Programs {
    files: Files,
    mounts: Mounts,
    v4: Rc<V4>,
}

impl Programs {
    pub fn new(files: Files, seed: u64, address: SocketAddr) -> Self {
        Self { mounts: Mounts::new(files.clone()), v4: V4::new(files.clone(), seed, address), files }
    }
}

impl Service for Programs {
    fn answer<'a>(
        &'a self,
        call: &'a Call,
        args: Reader,
        out: &'a mut Writer,
    ) -> LocalFuture<'a, Result<(), Refusal>> {
        let at_once = match (call.program, call.version, call.procedure) {
            (NFS, 3 | 4, 0) | (MOUNT, 3, 0) => Ok(()),
            (NFS, 3, _) => return Box::pin(v3::answer(&self.files, call, args, out)),
            (NFS, 4, 1) => return Box::pin(async move { Ok(self.v4.compound(call, args, out).await?) }),
            (MOUNT, 3, _) => return Box::pin(self.mounts.answer(call, args, out)),
            (NFS, 4, _) => Err(Refusal::NoProcedure),
            (NFS, ..) => Err(Refusal::ProgramVersion { lowest: 3, highest: 4 }),
            (MOUNT, ..) => Err(Refusal::ProgramVersion { lowest: 3, highest: 3 }),
            _ => Err(Refusal::NoProgram),
        };
        Box::pin(std::future::ready(at_once))
    }
}
