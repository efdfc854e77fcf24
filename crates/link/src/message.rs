//! What a mount asks and a node replies. No I/O.
//!
//! These, and the types of `varve_share` in them, change only with [`crate::handshake::VERSION`].

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use varve_cluster::NodeId;
use varve_share::{Answer, Attr, Call, Caller, Changed, FileId, MAX_IO_BYTES, Outcome, ShareId, ShareInfo};

/// [`Told::Holders`] has an entry for each unit of a window of a file.
pub const UNIT_BYTES: u64 = 1 << 20;
pub const WINDOW_UNITS: u64 = 64;

/// Each lane has connections and memory of its own, so none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Renewals and hints.
    Control,
    /// Metadata, and small reads and writes.
    Quick,
    Bulk,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Control, Self::Quick, Self::Bulk];
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    Share(String),
    Shares,
    /// `nodes_sum` is [`Survey::nodes_sum`] as the mount last heard it.
    Survey {
        share: ShareId,
        nodes_sum: Option<u32>,
    },
    Holders {
        file: FileId,
        window: u64,
    },
    Call {
        caller: Caller,
        file: FileId,
        call: Call,
    },
    Read {
        caller: Caller,
        file: FileId,
        offset: u64,
        length: u32,
    },
    /// The data travels beside it.
    Write {
        caller: Caller,
        file: FileId,
        offset: u64,
    },
}

impl Ask {
    /// Every share that it reads or changes.
    pub fn shares(&self) -> [Option<ShareId>; 2] {
        match self {
            Self::Share(_) | Self::Shares => [None, None],
            Self::Survey { share, .. } => [Some(*share), None],
            Self::Call { file, call: Call::Copy { from, .. }, .. } => [Some(file.share), Some(from.share)],
            Self::Holders { file, .. }
            | Self::Call { file, .. }
            | Self::Read { file, .. }
            | Self::Write { file, .. } => [Some(file.share), None],
        }
    }

    /// The caller, if the request must take effect once.
    pub fn changer(&mut self) -> Option<&mut Caller> {
        match self {
            Self::Call { caller, call, .. } if call.is_change() => Some(caller),
            Self::Write { caller, .. } => Some(caller),
            _ => None,
        }
    }

    /// About the most that its reply holds, beyond a few attributes.
    pub fn reply_bytes(&self) -> u32 {
        match self {
            Self::Read { length, .. } => (*length).min(MAX_IO_BYTES),
            Self::Call { call: Call::List { most, .. }, .. } => (*most).min(1024) * 512,
            Self::Call { call: Call::GetXattr { .. } | Call::ListXattrs, .. } | Self::Shares => 64 << 10,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    pub node: NodeId,
    pub core: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Survey {
    /// The core that owns the share's store.
    pub home: Option<Home>,
    pub nodes_sum: u32,
    /// Each node's mount port, unless the mount knows them.
    pub nodes: Option<Vec<(NodeId, SocketAddr)>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Told {
    Share(ShareInfo),
    Shares(Vec<ShareInfo>),
    Survey(Survey),
    /// The nodes with a copy or a shard of each unit's first block.
    Holders(Vec<Vec<NodeId>>),
    Answer(Answer),
    /// The data travels beside it.
    Read(Box<Attr>),
    Written(Box<Changed>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    /// How many changes the node knows the request's share to have had.
    pub changes: u64,
    pub outcome: Outcome<Told>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(256)).expect("every message has an encoding")
}

/// Nothing may be left over.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().filter(|(_, rest)| rest.is_empty()).map(|(value, _)| value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;

    fn copy(to: u64, from: u64) -> Ask {
        let call = Call::Copy { offset: 0, from: FileId::root(ShareId(from)), from_offset: 1, length: 2 };
        Ask::Call { caller: Caller::administrator(), file: FileId::root(ShareId(to)), call }
    }

    #[test]
    fn a_copy_names_its_source() {
        assert_eq!(copy(1, 2).shares(), [Some(ShareId(1)), Some(ShareId(2))]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_is_decoded_is_small_and_stable(
            (to, from) in any::<(u64, u64)>(),
            edits in prop::collection::vec((any::<Index>(), prop_oneof![0..24u8, any::<u8>()]), 0..4),
            cut: Index,
        ) {
            let mut bytes = encode(&copy(to, from));
            prop_assert!(decode::<Ask>(&bytes[..cut.index(bytes.len())]).is_none());
            prop_assert!(decode::<Ask>(&[&bytes[..], &[0]].concat()).is_none());
            for (at, byte) in &edits {
                *at.get_mut(&mut bytes) = *byte;
            }
            let ask = decode::<Ask>(&bytes);
            prop_assert!(ask.is_some() || !edits.is_empty());
            if let Some(ask) = ask {
                let again = encode(&ask);
                prop_assert!(again.len() <= bytes.len() && ask.reply_bytes() <= MAX_IO_BYTES);
                prop_assert_eq!(encode(&decode::<Ask>(&again).unwrap()), again);
            }
            prop_assert!(decode::<Reply>(&bytes).is_none_or(|reply| encode(&reply).len() <= bytes.len()));
        }
    }
}
