//! Shares: a POSIX file system in a dataset. Knows nothing of sockets or drives.
//!
//! A gateway works through [`Files`], over any [`Route`] to the owners. On a node that is [`Shares`].
//! All that must be atomic is decided in `owner`, where the store is. Any future here may be
//! dropped; a change that has been sent then still runs to its end.

mod call;
mod fault;
mod file;
mod files;
mod locks;
pub mod manage;
mod owner;
mod rows;
mod settings;
mod shares;

pub use call::{Answer, Call, Caller, Credentials, Once, Request, Via};
pub use fault::{Fault, Outcome};
pub use file::{
    Attr, Changed, Created, Data, Edit, Entry, FileId, FileKind, Found, IfExists, Listing, MAX_FILE_BYTES,
    MAX_IO_BYTES, MAX_LINKS, MAX_NAME_BYTES, MAX_TARGET_BYTES, MAX_XATTR_BYTES, New, ROOT, Rename, Renamed,
    SNAPSHOT_TIMES, SNAPSHOTS, SetTime, ShareId, Space, Time, XattrMode, is_users_xattr, may,
};
pub use files::{Files, Route};
pub use locks::{HolderId, Lock, LockMode, Renewal, Standing};
pub use owner::{place_of, serve, tend};
pub use settings::{Join, MountKey, Settings, ShareInfo, SmbUser};
pub use shares::{Clock, Shares, system_clock};
