//! Keeps copies of datasets on other clusters, which are *peers*.
//!
//! The node that owns a primary sends its snapshots in rounds. The peer only answers: it cannot read anything,
//! and can change only the replicas that it has made. All that lasts is kept by the datasets themselves, so any
//! node can take a mirror up at any point.

mod answer;
mod control;
mod driver;
mod keys;
mod line;
mod pairing;
mod round;

pub use answer::{SERVER_SUFFIX, serve};
pub use control::{NewMirror, create, promote, rejoin, switch, sync};
pub use driver::drive;
pub use pairing::{accept_invitation, invite};

fn now_unix() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random<const N: usize>() -> varve_io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|cause| varve_io::error!(Unavailable, "no random numbers: {cause}"))
}
