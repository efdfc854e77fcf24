//! Makes machines into a cluster: founding, joining, and the etcd that keeps the cluster state.
//! Knows nothing of user data.
//!
//! A node's [`Charter`] is on its own disk. From it the node finds the others, runs an etcd
//! member if it has a seat, and gives `varve_node` a state, a network and a quorum to report on.
//! All of this runs on one thread beside the cores.

mod charter;
mod cluster;
mod external;
mod found;
mod gossip;
mod join;
mod plan;
mod process;
mod relay;
mod seat;
mod shared;
mod site;
mod survey;
mod talk;
mod thread;
mod upkeep;
mod view;
mod voters;

pub use charter::{Charter, Terms};
pub use cluster::{Cluster, Standing};
pub use external::External;
pub use found::{Draft, found};
pub use join::{Claim, Invitation, join, make_token};
pub use site::Site;
pub use varve_trust::Token;
