//! Transactions, snapshots and space, for one writer. Knows nothing of what keys mean.
//!
//! A [`Store`] maps keys to 4 KiB blocks. Changes go to the `journal`, which is also where small
//! writes stay. The `index` maps keys to addresses, and the address `table` maps those to places.
//! Beside blocks it keeps `rows`: small values in the order of their keys.
//! `upkeep` takes checkpoints, merges, cleans and repairs. All of its state lies in segments, so
//! whoever can reach them can take it over.

mod admission;
mod bulk;
mod cache;
mod catalog;
mod cell;
mod changes;
mod commit;
mod compress;
mod counts;
mod dedupe;
mod extras;
mod grant;
mod groups;
mod health;
mod hot;
mod index;
mod journal;
mod key;
mod lock;
mod manifest;
mod media;
mod owner;
mod quota;
mod recorder;
mod references;
mod requests;
mod resources;
mod rows;
mod scrub;
mod session;
mod sizing;
mod span;
mod store;
mod striped;
mod table;
mod takeover;
mod terms;
mod transaction;
mod transfer;
mod tree;
mod upkeep;
mod usage;
mod view;

pub use bulk::{Found, Located, NEAR_BLOCKS, Packer, Suspicion};
pub use cache::CacheUsage;
pub use catalog::{Action, Catalog, Dataset, Moment, Parent, Snapshot};
pub use commit::Admitted;
pub use counts::Count;
pub use grant::{Claim, Grant, Placed};
pub use health::{Health, TierUse};
pub use hot::HotUse;
pub use key::{BLOCK_BYTES, DatasetId, Key, MAX_BLOCKS};
pub use lock::{Access, RangeGuard};
pub use quota::Allowance;
pub use references::References;
pub use requests::{REQUEST_WINDOW, RequestId, RequestRecords};
pub use resources::{Resources, Tuning};
pub use rows::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Scanned, just_after};
pub use scrub::Scrubbed;
pub use session::{Identity, STALLED_AFTER, Session, SessionId, Sessions, ended, interrupted};
pub use sizing::bulk_blocks;
pub use span::{touched, trim_to};
pub use store::{Store, Stretch};
pub use takeover::Opening;
pub use terms::Terms;
pub use transaction::Transaction;
pub use transfer::{Changed, Survey, Transfer, Transfers};
pub use usage::{Space, Usage};
