//! Varve's own overheads. Each is a constant of the product, or a figure of `docs/performance.md`.

use crate::spec::{Design, Software};

pub const KIB: f64 = 1024.0;
pub const MIB: f64 = KIB * KIB;
pub const GIB: f64 = KIB * MIB;
pub const TIB: f64 = KIB * GIB;

pub const BLOCK_BYTES: f64 = 4096.0;
/// A block is stored with a header of 16 bytes.
pub const CELL_OVERHEAD: f64 = 4112.0 / BLOCK_BYTES;
/// A write of this size goes from its gateway straight to the capacity tier; to a code, of the next.
pub const BULK_WRITE_BYTES: f64 = 256.0 * KIB;
pub const CODED_BULK_WRITE_BYTES: f64 = MIB;
/// A gateway fetches a longer read from the drives itself.
pub const OWNER_READ_BYTES: f64 = 64.0 * KIB;
/// Longer reads are not cached.
pub const CACHED_READ_BYTES: f64 = 128.0 * KIB;
/// The cache grows while 35% of the flash is free.
pub const CACHE_SHARE: f64 = 0.65;
/// The flash cache's index has a sixteenth of `--memory`, and takes 48 bytes a block.
pub const CACHE_PER_MEMORY: f64 = BLOCK_BYTES / 48.0 / 16.0;
/// Small writes stay in the log for this long, and a fifth of the flash is kept free.
pub const LOG_SECONDS: f64 = 20.0;
pub const LOG_SHARE: f64 = 0.8;
pub const INDEX_ENTRY_BYTES: f64 = 7.0;
pub const INDEX_CACHE_SHARE: f64 = 3.0 / 8.0;
pub const CORE_MEMORY_BYTES: f64 = 128.0 * MIB;
/// The lists of segments and pieces, which are outside `--memory`.
pub const LIST_MEMORY_PER_BYTE: f64 = 20.0 * MIB / TIB;
/// The rest is left to the system and to etcd.
pub const MEMORY_SHARE: f64 = 0.75;
pub const DATASET_BYTES: f64 = 100.0 * TIB;
/// Commits to etcd for each byte, and the rate that it takes, as in `docs/scale.md`.
pub const BULK_COMMITS: f64 = 47.0 / GIB;
pub const LOG_COMMITS: f64 = 23.0 / GIB;
pub const COMMITS_PER_SECOND: f64 = 30_000.0;
/// One core encodes at least this fast.
pub const ENCODED_BYTES_PER_SECOND: f64 = 4.2e9;
/// Each drive keeps 5% in reserve, and the fullest is some 3% above the mean.
pub const MOST_FILL: f64 = 0.9;

/// Bytes written to each copy for a byte that is overwritten at random. Its inverse, as measured at
/// 50, 70 and 80% full, lies on a line that reaches zero where the reserve begins.
pub fn write_amplification(fill: f64) -> f64 {
    (0.69 / (0.945 - fill.min(MOST_FILL))).max(1.0)
}

impl Software {
    /// `docs/sizing.md` says where each figure comes from.
    pub const VARVE: Self = Self {
        design: Design::Varve,
        read: 13e-6,
        write: 18e-6,
        copy: 0.0,
        hop: 18e-6,
        read_mib: 455e-6,
        copy_mib: 525e-6,
        hop_mib: 1780e-6,
    };
}
