//! The cluster map, leases and store roots, by compare-and-swap. Knows nothing of user data.
//!
//! [`State`] is a small transactional key-value store with the shape of etcd's. [`Records`] gives
//! its keys their types. It is written once for a checkpoint or a batch of journal segments, and
//! never for a client's read or write.

mod embedded;
mod ids;
mod lease;
mod map;
mod memory;
mod pool;
mod rate;
mod records;
mod release;
mod schedule;
mod state;
mod tenant;

pub use embedded::Embedded;
pub use ids::{DriveId, Epoch, NodeId, PoolId, StoreId};
pub use lease::{Holder, LEASE_TIME, Lease, LeaseRecord};
pub use map::{AddressRecord, DriveClass, DriveRecord, FailureDomain, Map, NodeRecord, Recovery};
pub use memory::{Memory, Mishap};
pub use pool::{CephRecord, ColdRecord, Flash, PoolRecord, Protection};
pub use rate::{Rate, changed};
pub use records::{
    ControllerRecord, FORMAT, NameRecord, Record, Records, ScrubRecord, StoreRecord, Versioned, change,
    decode, encode, encode_record,
};
pub use release::{ARRAYS_FORMAT, COPIES_FORMAT, MONITORING_FORMAT, NEWEST_FORMAT, ReleaseRecord};
pub use schedule::{Retention, ScheduleRecord, period};
pub use state::{Change, Entry, Revision, State};
pub use tenant::{Compression, DEFAULT_TENANT, KeyRecord, Role, TenantRecord, TokenRecord, VaultRecord};
