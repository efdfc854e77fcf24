//! What every request passes through: authentication, limits, and errors as JSON.
//!
//! Invariant: a handler that has started runs to its end. hyper drops a request's future when its
//! client disconnects, which would abandon a node operation between two steps; so each handler gets
//! its whole body first, and then a task of its own.

use crate::access::Principal;
use crate::error::ApiError;
use crate::token::{Token, bearer};
use crate::wire::PREFIX;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use varve_node::{MOST_PACK_BYTES, TokenInfo};

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds the memory that streams take. Further requests wait.
static FRAMES_AT_ONCE: Semaphore = Semaphore::const_new(4);
const FRAMES_TIMEOUT: Duration = Duration::from_secs(300);
/// Handlers running at once. Further requests are answered 503.
pub(crate) const MAX_OPERATIONS: u32 = 128;

/// Finds one of the cluster's tokens by its secret.
pub(crate) type Authenticate = Arc<dyn Fn(&str) -> Option<TokenInfo> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Guard {
    /// The node's own.
    pub token: Token,
    pub authenticate: Authenticate,
    pub operations: Arc<Semaphore>,
}

pub(crate) async fn admit(State(guard): State<Guard>, mut request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let identify = |header| match guard.token.authorizes(header) {
        true => Some(Principal(None)),
        false => (guard.authenticate)(bearer(header)?).map(|token| Principal(Some(token))),
    };
    let Some(principal) = header.and_then(identify) else {
        let message = "the admin token is missing or wrong; send `Authorization: Bearer TOKEN` \
                       with one from `varve token create`, or with admin.token from the node's directory";
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message);
        // Kept alive, the connections of peers without a token could fill every place for good.
        return ([(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")], error).into_response();
    };
    let has_frames =
        request.uri().path().strip_prefix(PREFIX).is_some_and(|path| path.starts_with("/streams/"))
            && principal.check_may_change().and(principal.check_is_clusters("that")).is_ok();
    let limits = if has_frames { (MOST_PACK_BYTES, FRAMES_TIMEOUT) } else { (MAX_BODY_BYTES, BODY_TIMEOUT) };
    let _turn = if has_frames { FRAMES_AT_ONCE.acquire().await.ok() } else { None };
    request.extensions_mut().insert(principal);
    match run_to_end(guard.operations, limits, request, next).await {
        Ok(response) => with_json_error(response).await,
        Err(error) => error.into_response(),
    }
}

async fn run_to_end(
    operations: Arc<Semaphore>,
    (most_bytes, patience): (usize, Duration),
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let body = tokio::time::timeout(patience, to_bytes(body, most_bytes))
        .await
        .map_err(|_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the request's body came too slowly")
        })?
        .map_err(|_| {
            let message = format!("the request's body is cut short, or longer than {most_bytes} bytes");
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
        })?;
    let permit = operations.try_acquire_owned().map_err(|_| {
        ApiError::unavailable("the node is stopping, or has too many requests in hand; try again")
    })?;
    let handler = tokio::spawn(async move {
        let _permit = permit;
        next.run(Request::from_parts(head, Body::from(body))).await
    });
    handler.await.map_err(|_| ApiError::unavailable("the node stopped before it finished the request"))
}

/// axum answers a bad path, method, query or body in plain text; clients get one shape of error.
async fn with_json_error(response: Response) -> Response {
    let is_json = response.headers().get(CONTENT_TYPE) == Some(&HeaderValue::from_static("application/json"));
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let status = response.status();
    let text = to_bytes(response.into_body(), 2 * MAX_BODY_BYTES).await.unwrap_or_default();
    let error = match status {
        StatusCode::NOT_FOUND => ApiError::not_found("no such route; docs/api.md lists them"),
        StatusCode::METHOD_NOT_ALLOWED => {
            ApiError::new(status, "invalid", "this route does not take that method")
        }
        _ => ApiError::invalid(String::from_utf8_lossy(&text)),
    };
    error.into_response()
}

#[cfg(test)]
mod tests {
    use super::*;
    use axum::routing::post;
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;
    use tokio::sync::Notify;

    #[tokio::test]
    async fn a_handler_outlives_its_request() {
        let [started, resume, finished] = [(); 3].map(|()| Arc::new(Notify::new()));
        let steps = (started.clone(), resume.clone(), finished.clone());
        let handler = async move || {
            steps.0.notify_one();
            steps.1.notified().await;
            steps.2.notify_one();
        };
        let guard = Guard {
            token: Token::generate().unwrap(),
            authenticate: Arc::new(|_| None),
            operations: Arc::new(Semaphore::new(1)),
        };
        let credential = format!("Bearer {}", guard.token.secret());
        let request = || Request::post("/").header(AUTHORIZATION, &credential).body(Body::empty()).unwrap();
        let router = axum::Router::new()
            .route("/", post(handler))
            .layer(axum::middleware::from_fn_with_state(guard, admit));
        let service = TowerToHyperService::new(router);

        tokio::select! {
            _ = service.call(request()) => panic!("the handler did not wait"),
            () = started.notified() => {}
        }
        let second = service.call(request()).await.unwrap();
        assert_eq!(second.status(), StatusCode::SERVICE_UNAVAILABLE, "the first still holds the only place");
        resume.notify_one();
        tokio::time::timeout(Duration::from_secs(60), finished.notified()).await.unwrap();
    }
}
