//! Pieces of segments on one device or file. Knows nothing of other drives.
//!
//! A drive holds a label, extents of pieces, and a log of its table: which extents each piece has,
//! each store's fence, and a few notes from which the cluster state can be rebuilt.

mod drive;
mod envelope;
mod free;
mod health;
mod label;
mod log;
mod table;

pub use drive::{Drive, DriveError, STALL_AFTER, Usage};
pub use health::Health;
pub use label::{Contents, Label, inspect};
pub use table::{Note, PieceId};
