//! Buckets: named objects with versions, and uploads in parts. Knows nothing of HTTP, or of who may
//! do what.
//!
//! A gateway has one [`Buckets`] on each core, and gets a [`Bucket`] from it for each request. What
//! must be atomic is decided in `owner`, where the store is: versions, conditions, locks and expiry.
//! Any future here may be dropped. A change that has been sent then still runs to its end.

mod bucket;
mod buckets;
mod budget;
mod composed;
mod fault;
mod lifecycle;
mod listing;
mod moving;
mod names;
mod object;
mod owner;
mod reader;
mod rows;
mod settings;
mod writer;

pub use bucket::{Bucket, Opened};
pub use buckets::{Buckets, Registry};
pub use composed::{Gate, MAX_DYNAMIC_SEGMENTS, MAX_NESTING, Segment};
pub use fault::{Fault, Outcome};
pub use lifecycle::Rule;
pub use listing::{Entry, Listing, Query, Scope};
pub use moving::{move_to_store, serve_moves};
pub use names::{MAX_NAME_BYTES, check_object_name, check_s3_name};
pub use object::{
    Checksum, Composed, Condition, Deleted, Description, MAX_PARTS, MAX_PUT_BYTES, Object, Part, Retention,
    Stored, Tag, UploadId, VersionId,
};
pub use owner::{create, delete_if_empty, serve, tend};
pub use reader::Reader;
pub use settings::{DefaultRetention, Settings, Versioning};
pub use writer::{Content, Writer};
