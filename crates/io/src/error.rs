//! The error that every layer passes up to the operator or the client.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error. Gateways map these to their protocol's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The request makes no sense; repeating it will not help.
    Invalid,
    NotFound,
    /// The name is taken, the thing is in use, or someone else owns it now.
    Conflict,
    NoSpace,
    ReadOnly,
    /// Too little works just now. A write that fails this way may or may not have taken effect.
    Unavailable,
    /// Stored bytes are bad on every copy that could be read.
    Damaged,
    /// The tenant has used up its quota.
    OverQuota,
}

/// The message names the object, the cause and, where there is one, the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Puts `context` in front of the message.
    pub fn about(self, context: impl std::fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{context}: {}", self.message) }
    }
}

/// Builds an [`Error`] from a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with [`error!`].
#[macro_export]
macro_rules! fail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}
