//! Batched calls between nodes. Knows nothing of storage.
//!
//! Each core has [`Links`] of its own to the cores of other nodes, and answers calls with its
//! [`Server`]. All that a turn of the event loop sends on one link shares a system call. A call is
//! sent once and runs at most once; whether to repeat one that got no answer is the caller's choice.

mod frame;
mod life;
mod link;
mod message;
mod network;
mod server;

pub use life::Lives;
pub use link::{Links, NoAnswer, Peer};
pub use message::{Attached, Lane, Request};
pub use network::{Accept, Duplex, Incoming, Network, Stream};
pub use server::Server;

use serde::{Deserialize, Serialize};
use std::time::Duration;
use varve_cluster::NodeId;

/// The version of the messages. A method's encoding never changes: a new one gets a new number.
pub const PROTOCOL: u32 = 1;

/// How often a link with calls under way looks for signs of life.
const TICK: Duration = Duration::from_millis(500);

/// Who the other nodes are.
pub trait Directory: Send + Sync {
    /// The cluster's id and generation.
    fn cluster(&self) -> (u64, u64);

    /// `None` unless the node is a member.
    fn address(&self, node: NodeId) -> Option<String>;

    /// A node that is not known has called, so the directory may be out of date.
    fn wonder(&self);

    /// A link to the node has failed, or the node has started anew.
    fn lose(&self, node: NodeId);

    fn lives(&self) -> &Lives;
}

/// The first message on a link. The answer is the other end's `life`.
#[derive(Serialize, Deserialize)]
struct Hello {
    protocol: u32,
    cluster: (u64, u64),
    lane: Lane,
    /// Names the calling process.
    life: u64,
}
