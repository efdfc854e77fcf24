//! Changes to directories whose outcome the client has not learned. No I/O.
//!
//! After a restart a client first sends an unanswered request as it was, is told that the session
//! is gone, and then sends the same change on a new one. The first sending yields the key under
//! which the share may already have made the change, and the second is given that key. The same
//! goes for a change that was answered with `DELAY`.
//!
//! Invariant: a key is handed on once, soon, and not after its client has made another change to
//! that directory. Otherwise a later request that merely looks the same could be skipped.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;
use varve_share::FileId;

use crate::rpc::Call;

/// When there are more, the oldest is forgotten.
const MAX_DOUBTS: usize = 1024;
const DOUBT_LIFE: Duration = Duration::from_secs(60);

/// What a request asks for, whatever session carries it.
#[derive(Clone, Copy)]
pub struct Intent {
    /// Of the operation.
    pub index: usize,
    pub directory: Option<FileId>,
    pub digest: u128,
}

struct Doubt {
    peer: std::net::IpAddr,
    uid: u32,
    intent: Intent,
    key: u128,
    since: Instant,
}

#[derive(Default)]
pub struct Repeats(VecDeque<Doubt>);

impl Repeats {
    pub fn note(&mut self, call: &Call, intent: Intent, key: u128) {
        self.0.retain(|doubt| doubt.key != key);
        if self.0.len() == MAX_DOUBTS {
            self.0.pop_front();
        }
        self.0.push_back(Doubt {
            peer: call.peer,
            uid: call.credentials.uid,
            intent,
            key,
            since: Instant::now(),
        });
    }

    /// The key of the earlier sending, if this is a repeat.
    pub fn take(&mut self, call: &Call, intent: Intent) -> Option<u128> {
        self.0.retain(|doubt| doubt.since.elapsed() < DOUBT_LIFE);
        let sought = (call.peer, call.credentials.uid, intent.digest);
        match self.0.iter().position(|doubt| (doubt.peer, doubt.uid, doubt.intent.digest) == sought) {
            Some(at) => self.0.remove(at).map(|doubt| doubt.key),
            None => {
                self.0.retain(|doubt| (doubt.peer, doubt.intent.directory) != (call.peer, intent.directory));
                None
            }
        }
    }
}
