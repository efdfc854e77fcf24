//! What the protocol needs from storage.
//!
//! Invariants that a [`Device`] must keep: a change is durable when its future returns, and is then
//! seen through every other session. That is why flush and FUA cost nothing, and why several
//! connections may share an export.

use std::net::IpAddr;

use bytes::Bytes;
use smallvec::SmallVec;

/// The bytes of a read, in order.
pub type Payload = SmallVec<[Bytes; 1]>;

/// The threads to serve from. Each runs a tokio `LocalSet`, with I/O and time enabled.
pub trait Backend {
    type Exports: Exports;

    fn core_count(&self) -> usize;

    /// Runs `job` as a task of `core`.
    fn run_on<F: Future<Output = ()> + 'static>(
        &self,
        core: usize,
        job: impl FnOnce(Self::Exports) -> F + Send + 'static,
    );
}

/// One core's way to the exports.
pub trait Exports: 'static {
    /// Names an export that was found, to any core.
    type Key: Send + 'static;
    type Device: Device;

    /// The names that `peer` may use.
    fn list(&self, peer: IpAddr) -> impl Future<Output = Result<Vec<String>, Failure>>;

    /// Fails with [`FailureKind::Denied`] if `peer` may not use the export.
    fn find(&self, name: &str, peer: IpAddr) -> impl Future<Output = Result<Export<Self::Key>, Failure>>;

    fn attach(&self, key: &Self::Key) -> impl Future<Output = Result<Self::Device, Failure>>;
}

/// An export, as found by name.
#[derive(Clone, Debug)]
pub struct Export<K> {
    pub size_bytes: u64,
    pub read_only: bool,
    /// The core that serves it fastest.
    pub core: usize,
    pub key: K,
}

/// One connection's session with an export.
///
/// Ranges lie inside the export and are never empty. Every future is polled to its end.
pub trait Device: 'static {
    fn read(&self, offset: u64, length: u32) -> impl Future<Output = Result<Payload, Failure>>;

    fn write(&self, offset: u64, data: Bytes) -> impl Future<Output = Result<(), Failure>>;

    fn zero(&self, offset: u64, length: u64) -> impl Future<Output = Result<(), Failure>>;

    /// Consecutive extents from `offset`. They may cover less than `length`.
    fn extents(&self, offset: u64, length: u64) -> impl Future<Output = Result<Vec<Extent>, Failure>>;

    /// The client is gone: changes that can still be held back must fail.
    fn fence(&self);

    /// The session is over through no fault of the client's, and a new one may work. A request that
    /// fails then ends the connection unanswered, so that the client reconnects and repeats it.
    fn has_ended(&self) -> bool {
        false
    }
}

/// A run of data, or a hole that reads as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub length_bytes: u64,
    pub hole: bool,
}

/// Why something was refused or failed. The message goes to the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

/// The failures that NBD tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Invalid,
    Denied,
    NoSpace,
    TooLarge,
    /// Anything else: a missing export, or an I/O error.
    Unavailable,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}
