//! The error codes of NFS 3. The mount protocol and NFS 4 use the same numbers where they have them.

use varve_io::ErrorKind;
use varve_share::Fault;

pub const OK: u32 = 0;
pub const PERM: u32 = 1;
pub const NOENT: u32 = 2;
pub const IO: u32 = 5;
pub const ACCES: u32 = 13;
pub const EXIST: u32 = 17;
pub const XDEV: u32 = 18;
pub const NOTDIR: u32 = 20;
pub const ISDIR: u32 = 21;
pub const INVAL: u32 = 22;
pub const FBIG: u32 = 27;
pub const NOSPC: u32 = 28;
pub const ROFS: u32 = 30;
pub const MLINK: u32 = 31;
pub const NAMETOOLONG: u32 = 63;
pub const NOTEMPTY: u32 = 66;
pub const DQUOT: u32 = 69;
pub const STALE: u32 = 70;
pub const BADHANDLE: u32 = 10001;
pub const NOT_SYNC: u32 = 10002;
pub const TOOSMALL: u32 = 10005;
pub const SERVERFAULT: u32 = 10006;
pub const BADTYPE: u32 = 10007;
pub const JUKEBOX: u32 = 10008;

pub fn of(fault: &Fault) -> u32 {
    match fault {
        Fault::Stale => STALE,
        Fault::NoEntry => NOENT,
        Fault::Exists => EXIST,
        Fault::NotDirectory => NOTDIR,
        Fault::IsDirectory => ISDIR,
        Fault::NotEmpty => NOTEMPTY,
        // The protocol has no word for a directory that is in use.
        Fault::Access | Fault::Refused | Fault::Busy => ACCES,
        Fault::NotPermitted => PERM,
        Fault::ReadOnly => ROFS,
        Fault::NameTooLong => NAMETOOLONG,
        Fault::Invalid => INVAL,
        Fault::CrossDevice => XDEV,
        Fault::TooManyLinks => MLINK,
        Fault::TooLarge => FBIG,
        Fault::OverLimit => DQUOT,
        Fault::NotSame => NOT_SYNC,
        Fault::NoAttribute | Fault::TooManyLocks | Fault::NoHolder => SERVERFAULT,
        Fault::Storage(_) if fault.may_pass() => JUKEBOX,
        Fault::Storage(error) if error.kind == ErrorKind::OverQuota => DQUOT,
        Fault::Storage(error) if error.kind == ErrorKind::NoSpace => NOSPC,
        Fault::Storage(error) if error.kind == ErrorKind::ReadOnly => ROFS,
        Fault::Storage(error) => {
            tracing::warn!("an NFS request has failed: {error}");
            IO
        }
    }
}
