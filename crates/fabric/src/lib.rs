//! What the iSCSI and NVMe/TCP gateways share: connections, memory, names, and a session on a volume.
//!
//! Knows neither protocol's messages.

mod budget;
mod inbox;
mod link;
pub mod names;
mod outbox;
mod server;
mod site;
mod unit;

use std::time::Duration;

pub use budget::{Charge, Use};
pub use inbox::Inbox;
pub use link::{Link, Parked, Wire};
pub use outbox::{Head, Outbox, slices};
pub use server::Fabric;
pub use site::{Portal, Site};
pub use unit::{Unit, Visitor};

/// Of one command.
pub const MAX_TRANSFER_BYTES: u32 = 8 << 20;
/// How long a login, a message that has begun, data that was asked for, or a reply may be held up.
pub const STALL_TIME: Duration = Duration::from_secs(30);

/// A peer's mistake, which ends its connection.
pub fn breach(what: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what.into())
}

pub async fn in_time<T>(step: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
    let late = |_| Err(breach(format!("it stalled for {} s", STALL_TIME.as_secs())));
    tokio::time::timeout(STALL_TIME, step).await.unwrap_or_else(late)
}
