//! The gateway over real sockets, against exports in memory. The client spells the protocol's numbers
//! for itself, so a wrong constant in the gateway cannot agree with it.

mod bounds;
mod client;
mod handshake;
mod listening;
mod memory;
mod requests;
mod tls;
