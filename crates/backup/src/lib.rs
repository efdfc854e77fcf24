//! Encrypted, incremental backups in a directory or an S3 bucket. It knows nothing of clusters.
//!
//! A *point* is one snapshot of one dataset, kept as a stream: a full one, or an increment on an earlier
//! point. Its *packs* of frames are written first, and its record last.
//!
//! Invariant: a point that has a record has all of its packs, and all the points beneath it. So records are
//! removed before their packs, and the newest first.

mod lock;
mod points;
mod repository;
mod shelf;

pub use lock::Lock;
pub use points::{Point, Points};
pub use repository::{Reader, Repository};
pub use shelf::Shelf;

fn now_unix() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn random<const N: usize>() -> varve_io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|cause| varve_io::error!(Unavailable, "no random numbers: {cause}"))
}

fn digest(parts: &[&[u8]]) -> u64 {
    let digest = blake3::hash(&parts.join(&0));
    u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest is longer"))
}
