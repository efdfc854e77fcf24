//! The outcomes of operations.

use varve_share::Fault;

use crate::xdr::Malformed;

pub type Done<T = ()> = Result<T, Status>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const PERM: Self = Self(1);
    pub const NOENT: Self = Self(2);
    pub const NXIO: Self = Self(6);
    pub const ACCESS: Self = Self(13);
    pub const ISDIR: Self = Self(21);
    pub const INVAL: Self = Self(22);
    pub const NOSPC: Self = Self(28);
    pub const ROFS: Self = Self(30);
    pub const NAMETOOLONG: Self = Self(63);
    pub const STALE: Self = Self(70);
    pub const BADHANDLE: Self = Self(10001);
    pub const BAD_COOKIE: Self = Self(10003);
    pub const NOTSUPP: Self = Self(10004);
    pub const TOOSMALL: Self = Self(10005);
    pub const BADTYPE: Self = Self(10007);
    pub const DELAY: Self = Self(10008);
    pub const SAME: Self = Self(10009);
    pub const DENIED: Self = Self(10010);
    pub const EXPIRED: Self = Self(10011);
    pub const LOCKED: Self = Self(10012);
    pub const GRACE: Self = Self(10013);
    pub const SHARE_DENIED: Self = Self(10015);
    pub const CLID_INUSE: Self = Self(10017);
    pub const NOFILEHANDLE: Self = Self(10020);
    pub const MINOR_VERS_MISMATCH: Self = Self(10021);
    pub const STALE_CLIENTID: Self = Self(10022);
    pub const OLD_STATEID: Self = Self(10024);
    pub const BAD_STATEID: Self = Self(10025);
    pub const NOT_SAME: Self = Self(10027);
    pub const SYMLINK: Self = Self(10029);
    pub const ATTRNOTSUPP: Self = Self(10032);
    pub const NO_GRACE: Self = Self(10033);
    pub const RECLAIM_BAD: Self = Self(10034);
    pub const RECLAIM_CONFLICT: Self = Self(10035);
    pub const BADXDR: Self = Self(10036);
    pub const LOCKS_HELD: Self = Self(10037);
    pub const OPENMODE: Self = Self(10038);
    pub const BADOWNER: Self = Self(10039);
    pub const BADCHAR: Self = Self(10040);
    pub const BADNAME: Self = Self(10041);
    pub const OP_ILLEGAL: Self = Self(10044);
    pub const BADSESSION: Self = Self(10052);
    pub const BADSLOT: Self = Self(10053);
    pub const COMPLETE_ALREADY: Self = Self(10054);
    pub const SEQ_MISORDERED: Self = Self(10063);
    pub const SEQUENCE_POS: Self = Self(10064);
    pub const REQ_TOO_BIG: Self = Self(10065);
    pub const REP_TOO_BIG: Self = Self(10066);
    pub const REP_TOO_BIG_TO_CACHE: Self = Self(10067);
    pub const RETRY_UNCACHED_REP: Self = Self(10068);
    pub const TOO_MANY_OPS: Self = Self(10070);
    pub const OP_NOT_IN_SESSION: Self = Self(10071);
    pub const CLIENTID_BUSY: Self = Self(10074);
    pub const SEQ_FALSE_RETRY: Self = Self(10076);
    pub const ENCR_ALG_UNSUPP: Self = Self(10079);
    pub const NOT_ONLY_OP: Self = Self(10081);
    pub const WRONG_TYPE: Self = Self(10083);
    pub const NOXATTR: Self = Self(10095);
    pub const XATTR2BIG: Self = Self(10096);

    pub fn unless(self, is_well: bool) -> Done {
        if is_well { Ok(()) } else { Err(self) }
    }
}

impl From<Malformed> for Status {
    fn from(Malformed: Malformed) -> Self {
        Self::BADXDR
    }
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::NoHolder => Self::DELAY,
            Fault::TooManyLocks => Self::NOSPC,
            Fault::NoAttribute => Self::NOXATTR,
            Fault::NotSame => Self::NOT_SAME,
            _ if fault.may_pass() => Self::DELAY,
            // Version 4 has kept the other numbers of version 3.
            _ => Self(crate::status::of(&fault)),
        }
    }
}
