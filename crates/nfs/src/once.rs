//! Telling a retransmission from a new request.
//!
//! Invariant: a key depends on nothing but the request and its sender's address, so it is the same on
//! every node and after a restart. It leaves out the port and the credentials' time stamp, which may
//! differ between sendings. It takes in the machine's name and all arguments, so that clients that
//! share an address, or use an xid again, collide only if they also ask for the very same change.

use std::net::IpAddr;

use crc_fast::CrcAlgorithm;
use ring::digest::{Context, SHA256};

use crate::rpc::Call;

/// For [`varve_share::Once`]. `parts` are the arguments.
pub fn key(call: &Call, parts: &[&[u8]]) -> u128 {
    let mut context = Context::new(&SHA256);
    let peer = match call.peer {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let who = &call.credentials;
    let words =
        [call.xid, call.version, call.procedure, call.machine, who.uid, who.gid, who.groups.len() as u32];
    context.update(&peer.octets());
    context.update(words.map(u32::to_be_bytes).as_flattened());
    for group in &who.groups {
        context.update(&group.to_be_bytes());
    }
    finish(context, parts)
}

pub fn hash(parts: &[&[u8]]) -> u128 {
    finish(Context::new(&SHA256), parts)
}

/// Stands for a write's data among the parts, at a fraction of the cost of hashing that.
pub fn checksum(data: &[u8]) -> [u8; 8] {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, data).to_be_bytes()
}

fn finish(mut context: Context, parts: &[&[u8]]) -> u128 {
    for part in parts {
        context.update(&(part.len() as u32).to_be_bytes());
        context.update(part);
    }
    u128::from_be_bytes(*context.finish().as_ref().first_chunk().expect("a digest has 32 bytes"))
}
