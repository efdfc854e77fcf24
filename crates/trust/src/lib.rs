//! Who belongs to a cluster: its authority, its nodes' certificates, join tokens, and the port on
//! which nodes meet. Knows nothing of what they say to each other.

mod authority;
mod identity;
mod port;
mod preamble;
mod token;

pub use authority::{Authority, Certificate, Founding, node_name};
pub use identity::Identity;
pub use port::{Caller, Line, Port, call_as_guest, dial, is_node_at};
pub use token::{Ticket, Token};
