//! Load from several nodes. Each node is the [`Host`] of an *agent*: a child process that runs jobs.
//!
//! A process of its own keeps the generator's CPU apart from the server's, its memory out of the
//! node's budget, and its faults away from the data. The two exchange lines of JSON.

mod agent;
mod host;

pub use crate::load::Seat;
pub use agent::serve;
pub use host::{Host, LAPSE, Request};

use crate::{Job, Machine, Outcome, Run};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// What an agent finds on its node.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Site {
    pub machine: Machine,
    /// The node's `--memory`.
    pub memory_bytes: u64,
    /// `None` on a single machine.
    pub encrypts_wire: Option<bool>,
    /// These three are `None` if the port is off, or takes only TLS that the agent cannot offer.
    pub nbd: Option<SocketAddr>,
    pub mount: Option<SocketAddr>,
    pub s3: Option<SocketAddr>,
    pub s3_region: String,
}

/// All that is known of a node's agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    /// `None` until it is ready.
    pub site: Option<Site>,
    /// Where it takes the load of a network benchmark.
    pub sink: Option<SocketAddr>,
    /// The last step that it has begun, counted from 1.
    pub step: u32,
    /// Of a step that is not timed.
    pub operations: u64,
    /// Once that step is over, it has one of these two.
    pub outcome: Option<Outcome>,
    pub trouble: Option<String>,
}

/// The first line that an agent gets.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Opening {
    pub run: Run,
    pub sink: Option<SocketAddr>,
}

/// Each further line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub step: u32,
    pub job: Job,
    pub seat: Option<Seat>,
    /// The next node's sink.
    pub peer: Option<SocketAddr>,
}
