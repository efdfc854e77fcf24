//! The one error type of the command line: a code for `--json`, and a message for people.

use std::fmt::Display;
use varve_admin::wire::FailureDetail;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    pub code: String,
    pub message: String,
    /// The command line could not be parsed.
    pub is_usage: bool,
}

impl Error {
    pub fn new(code: &str, message: impl Into<String>) -> Error {
        Error { code: code.to_owned(), message: message.into(), is_usage: false }
    }

    pub fn invalid(message: impl Into<String>) -> Error {
        Error::new("invalid", message)
    }

    pub fn usage(message: impl Into<String>) -> Error {
        Error { is_usage: true, ..Error::invalid(message) }
    }

    pub fn unavailable(message: impl Into<String>) -> Error {
        Error::new("unavailable", message)
    }
}

impl From<FailureDetail> for Error {
    fn from(FailureDetail { code, message }: FailureDetail) -> Error {
        Error::new(&code, message)
    }
}

impl From<varve_node::Error> for Error {
    fn from(error: varve_node::Error) -> Error {
        FailureDetail::from(error).into()
    }
}

pub trait Context<T> {
    /// Puts what was being done in front of an error from the system.
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| Error::new("system", format!("{what}: {error}")))
    }
}
