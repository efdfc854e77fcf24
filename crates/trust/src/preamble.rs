//! The first bytes of a connection to a node. They say which thread should do the handshake.
//!
//! Invariant: nothing here is trusted. The node that it names counts once a certificate bears it out.

use std::io;
use varve_cluster::NodeId;

/// The magic, the version, the purpose, and then a node and a core in little-endian order.
pub const BYTES: usize = 16;
const MAGIC: &[u8; 6] = b"varve\0";
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preamble {
    Data {
        from: NodeId,
        core: u32,
    },
    /// For the service that keeps the quorum.
    Talk {
        from: NodeId,
    },
    /// The same, from a machine that has only a token.
    Guest,
}

impl Preamble {
    pub fn encode(self) -> [u8; BYTES] {
        let (purpose, NodeId(from), core) = match self {
            Preamble::Data { from, core } => (1, from, core),
            Preamble::Talk { from } => (2, from, 0),
            Preamble::Guest => (3, NodeId(0), 0),
        };
        let parts = [&MAGIC[..], &[VERSION, purpose], &from.to_le_bytes(), &core.to_le_bytes()];
        parts.concat().try_into().expect("the parts add up")
    }

    pub fn decode(bytes: [u8; BYTES]) -> io::Result<Preamble> {
        let number = |at: usize| u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
        if !bytes.starts_with(MAGIC) {
            return Err(io::Error::other("it is not a Varve node"));
        }
        match (bytes[6], bytes[7], number(8), number(12)) {
            (VERSION, 1, from @ 1.., core) => Ok(Preamble::Data { from: NodeId(from), core }),
            (VERSION, 2, from @ 1.., 0) => Ok(Preamble::Talk { from: NodeId(from) }),
            (VERSION, 3, 0, 0) => Ok(Preamble::Guest),
            (VERSION, ..) => Err(io::Error::other("its preamble is malformed")),
            (other, ..) => {
                Err(io::Error::other(format!("it speaks version {other}, and this node {VERSION}")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_preamble_has_one_spelling(from in 1u32.., core: u32, at in 0..BYTES, byte: u8) {
            let from = NodeId(from);
            for preamble in [Preamble::Data { from, core }, Preamble::Talk { from }, Preamble::Guest] {
                let mut bytes = preamble.encode();
                prop_assert_eq!(Preamble::decode(bytes).unwrap(), preamble);
                bytes[at] = byte;
                prop_assert!(Preamble::decode(bytes).map_or(true, |read| read.encode() == bytes));
            }
        }
    }
}
