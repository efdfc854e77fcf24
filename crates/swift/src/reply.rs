//! Responses and refusals.

use std::borrow::Cow;

use http::{HeaderName, HeaderValue, StatusCode};
use varve_bucket::Fault;
use varve_io::ErrorKind;
use varve_web::{Body, BodyError, Response};

pub const PLAIN: &str = "text/plain; charset=utf-8";
pub const JSON: &str = "application/json; charset=utf-8";

pub type Result<T> = std::result::Result<T, Refusal>;
pub type Answer = Result<Response>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: Cow<'static, str>,
}

pub fn refuse(status: StatusCode, message: impl Into<Cow<'static, str>>) -> Refusal {
    Refusal { status, message: message.into() }
}

pub fn bad(message: impl Into<Cow<'static, str>>) -> Refusal {
    refuse(StatusCode::BAD_REQUEST, message)
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        let status = match &fault {
            Fault::NoBucket | Fault::NoObject | Fault::NoVersion | Fault::NoUpload | Fault::Marker { .. } => {
                StatusCode::NOT_FOUND
            }
            Fault::NameTaken | Fault::NotEmpty | Fault::BadPart | Fault::Changed => StatusCode::CONFLICT,
            Fault::Precondition => StatusCode::PRECONDITION_FAILED,
            Fault::Locked => StatusCode::FORBIDDEN,
            Fault::Storage(error) => match error.kind {
                ErrorKind::Invalid => StatusCode::BAD_REQUEST,
                ErrorKind::ReadOnly => StatusCode::FORBIDDEN,
                ErrorKind::OverQuota => StatusCode::PAYLOAD_TOO_LARGE,
                ErrorKind::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
                ErrorKind::Damaged => StatusCode::INTERNAL_SERVER_ERROR,
                ErrorKind::Unavailable | ErrorKind::Conflict | ErrorKind::NotFound => {
                    StatusCode::SERVICE_UNAVAILABLE
                }
            },
        };
        refuse(status, fault.to_string())
    }
}

impl From<BodyError> for Refusal {
    fn from(error: BodyError) -> Self {
        let status = match error {
            BodyError::Stalled => StatusCode::REQUEST_TIMEOUT,
            BodyError::Incomplete => StatusCode::BAD_REQUEST,
            BodyError::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        };
        refuse(status, error.to_string())
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { status, message }: Refusal) -> Self {
        let mut response = Response::text(status, PLAIN, format!("{message}\n"));
        if status == StatusCode::UNAUTHORIZED {
            response.set("www-authenticate", "Swift realm=\"varve\"");
        }
        response
    }
}

pub trait Reply: Sized {
    fn bare(status: StatusCode) -> Self;

    /// For what the gateway itself writes. It may quote names, so browsers must not guess its type.
    fn text(status: StatusCode, content_type: &str, text: String) -> Self;

    /// Leaves out a name or a value that a header cannot carry.
    fn set_bytes(&mut self, name: &str, value: &[u8]);

    fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.set_bytes(name, value.as_ref());
    }

    fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.set(name, value);
        self
    }
}

impl Reply for Response {
    fn bare(status: StatusCode) -> Self {
        let mut response = Self::new(Body::empty());
        *response.status_mut() = status;
        response
    }

    fn text(status: StatusCode, content_type: &str, text: String) -> Self {
        let response = Self::bare(status).map(|_| text.into());
        response.with("content-type", content_type).with("x-content-type-options", "nosniff")
    }

    fn set_bytes(&mut self, name: &str, value: &[u8]) {
        if let (Ok(name), Ok(value)) =
            (HeaderName::from_bytes(name.as_bytes()), HeaderValue::from_bytes(value))
        {
            self.headers_mut().insert(name, value);
        }
    }
}
