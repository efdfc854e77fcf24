//! The cluster map, leases and store roots, by compare-and-swap. Knows nothing of user data.
//!
//! [`State`] is a small transactional key-value store with the shape of etcd's. [`Records`] gives
//! its keys their types. It is written once for a checkpoint or a batch of journal segments, and
//! never for a client's read or write.

mod embedded;
mod ids;
mod map;
mod memory;
mod records;
mod state;

pub use embedded::Embedded;
pub use ids::{DriveId, Epoch, PoolId, StoreId};
pub use map::{DriveClass, DriveRecord, FailureDomain, Map, PoolRecord};
pub use memory::{Memory, Mishap};
pub use records::{FORMAT, NameRecord, Record, Records, ScrubRecord, StoreRecord, Versioned, decode, encode};
pub use state::{Change, Entry, Lease, Revision, State};
