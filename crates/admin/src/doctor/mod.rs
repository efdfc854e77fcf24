//! Checks of each host and of the cluster, each with what mends it.

mod cluster;
mod host;

use crate::wire::Finding;

pub(crate) use cluster::examine;
pub use host::examine_host;
pub(crate) use host::examine_node;

/// It has passed unless there is a `fix`.
fn finding(check: &str, message: impl Into<String>, fix: Option<String>) -> Finding {
    Finding { node: None, check: check.to_owned(), passed: fix.is_none(), message: message.into(), fix }
}
