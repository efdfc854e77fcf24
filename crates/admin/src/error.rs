//! Failures as HTTP answers.

use crate::wire::{Failure, FailureDetail};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use varve_node::ErrorKind;

#[derive(Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> ApiError {
        ApiError { status, code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub fn not_found(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn unavailable(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }
}

impl From<varve_node::Error> for ApiError {
    fn from(error: varve_node::Error) -> ApiError {
        let message = error.to_string();
        match error.kind {
            ErrorKind::Invalid => ApiError::invalid(message),
            ErrorKind::NotFound => ApiError::not_found(message),
            ErrorKind::Unavailable => ApiError::unavailable(message),
            ErrorKind::Conflict => ApiError::new(StatusCode::CONFLICT, "conflict", message),
            ErrorKind::ReadOnly => ApiError::new(StatusCode::CONFLICT, "read_only", message),
            ErrorKind::NoSpace => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, "no_space", message),
            ErrorKind::OverQuota => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, "over_quota", message),
            ErrorKind::Damaged => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "damaged", message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let error = FailureDetail { code: self.code.to_owned(), message: self.message };
        (self.status, Json(Failure { error })).into_response()
    }
}

/// For a command that calls the node without the API, and should still give the same codes.
impl From<varve_node::Error> for FailureDetail {
    fn from(error: varve_node::Error) -> FailureDetail {
        let ApiError { code, message, .. } = error.into();
        FailureDetail { code: code.to_owned(), message }
    }
}
