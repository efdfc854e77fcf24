//! Floating addresses on this machine's interfaces, and the DNS responder that hands them out.
//!
//! Knows nothing of who should hold which.

mod announce;
pub mod dns;
mod forward;
mod holder;
mod interface;

pub use forward::forward;
pub use holder::{Floating, Holder};
