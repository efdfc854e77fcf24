//! What each role may ask, and the record of each change that is asked for.
//!
//! Invariant: a token of one tenant reaches only the routes that are listed here. To it, another
//! tenant's dataset does not exist.

use crate::error::ApiError;
use crate::routes::Api;
use crate::wire::PREFIX;
use axum::body::{Body, to_bytes};
use axum::extract::{MatchedPath, OriginalUri, RawPathParams, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use std::net::SocketAddr;
use std::sync::Arc;
use varve_node::{Kind, Role, TokenInfo};

const MOST_RECORDED_CHARACTERS: usize = 1024;

/// Who asks. A node's own token has no record, and may do anything.
#[derive(Clone)]
pub(crate) struct Principal(pub Option<TokenInfo>);

#[derive(Clone, Copy)]
pub(crate) struct Peer(pub SocketAddr);

/// Whose a route's subject is.
#[derive(Debug, PartialEq)]
enum Subject {
    Cluster,
    /// Its handler asks [`Principal::narrow`].
    Listing,
    Tenant,
    Dataset(Option<Kind>),
}

fn subject(method: &Method, route: &str) -> Subject {
    let parts: Vec<_> = route.split('/').skip(1).collect();
    match parts[..] {
        ["volumes" | "shares" | "buckets"] => Subject::Listing,
        ["whoami" | "openapi.json" | "top" | "keys" | "snapshots" | "audit" | "tenants"]
            if method == Method::GET =>
        {
            Subject::Listing
        }
        [_, "{name}", "move" | "flash"] => Subject::Cluster,
        ["volumes", "{name}", ..] => Subject::Dataset(Some(Kind::Volume)),
        ["shares", "{name}", ..] => Subject::Dataset(Some(Kind::Share)),
        ["buckets", "{name}", ..] => Subject::Dataset(Some(Kind::Bucket)),
        ["datasets", "{name}", ..] => Subject::Dataset(None),
        ["tenants", "{name}"] | ["tenants", "{name}", "usage"] if method == Method::GET => Subject::Tenant,
        ["tenants", "{name}", "keys", ..] => Subject::Tenant,
        _ => Subject::Cluster,
    }
}

fn forbidden(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "forbidden", message)
}

impl Principal {
    pub fn tenant(&self) -> Option<&str> {
        self.0.as_ref()?.tenant.as_deref()
    }

    /// The tenant that a request is about, given the one that it names.
    pub fn narrow(&self, named: Option<String>) -> Result<Option<String>, ApiError> {
        match self.tenant() {
            Some(own) if named.as_ref().is_some_and(|named| named != own) => {
                Err(forbidden(format!("this token reaches only the tenant {own}")))
            }
            own => Ok(own.map(str::to_owned).or(named)),
        }
    }

    pub fn check_is_clusters(&self, what: &str) -> Result<(), ApiError> {
        self.tenant().map_or(Ok(()), |own| {
            Err(forbidden(format!("{what} takes a cluster-admin, and this token is of the tenant {own}")))
        })
    }

    /// Fails as if another tenant's dataset were not there.
    pub async fn check_owns(&self, api: &Api, kind: Option<Kind>, name: &str) -> Result<(), ApiError> {
        match self.tenant() {
            Some(own) if api.node.tenant_of(kind, name).await? != own => {
                Err(varve_node::no_dataset(kind, name).into())
            }
            _ => Ok(()),
        }
    }

    /// A read-only token sees how things stand, but neither changes them nor reads a dataset's contents.
    pub fn check_may_change(&self) -> Result<(), ApiError> {
        if self.0.as_ref().is_some_and(|token| token.role == Role::ReadOnly) {
            return Err(forbidden("this token is read-only"));
        }
        Ok(())
    }

    async fn check(&self, api: &Api, method: &Method, subject: &Subject, name: &str) -> Result<(), ApiError> {
        if method != Method::GET {
            self.check_may_change()?;
        }
        match subject {
            Subject::Cluster => self.check_is_clusters("that"),
            Subject::Tenant => self.narrow(Some(name.to_owned())).map(drop),
            Subject::Dataset(kind) => self.check_owns(api, *kind, name).await,
            Subject::Listing => Ok(()),
        }
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(MOST_RECORDED_CHARACTERS).collect()
}

/// Only an object is kept, as anything else may be a password in the wrong place.
fn recorded(body: &[u8]) -> serde_json::Map<String, Value> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(body).unwrap_or_default();
    strip(&mut fields);
    fields
}

fn strip(fields: &mut serde_json::Map<String, Value>) {
    fields.retain(|name, value| {
        let name = name.to_ascii_lowercase();
        value.as_object_mut().into_iter().for_each(strip);
        let is_secret = ["pass", "secret", "webhook"].iter().any(|word| name.contains(word))
            || name.ends_with("chap") && (value.is_string() || value.is_array());
        !value.is_null() && !is_secret
    });
}

pub(crate) async fn admit(
    State(api): State<Arc<Api>>,
    params: RawPathParams,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let principal: Principal = head.extensions.get().cloned().expect("the guard has said who asks");
    let route =
        head.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str).trim_start_matches(PREFIX);
    let name = params.iter().find(|(key, _)| *key == "name").map_or("", |(_, name)| name);
    let subject = subject(&head.method, route);
    let verdict = principal.check(&api, &head.method, &subject, name).await;
    // A stream's start is recorded, whichever way it goes, but not each of its frames.
    let is_quiet = match route {
        "/streams/{name}/frames" if head.method == Method::GET => head.uri.query().is_some_and(|query| {
            query.split('&').any(|pair| pair.starts_with("position=") && pair != "position=0.0")
        }),
        "/streams/{name}/frames" => true,
        _ => head.method == Method::GET,
    };
    if is_quiet && (verdict.is_ok() || !route.ends_with("/frames")) {
        return match verdict {
            Ok(()) => next.run(Request::from_parts(head, body)).await,
            Err(error) => error.into_response(),
        };
    }

    let body = to_bytes(body, usize::MAX).await.expect("the guard has read it whole");
    let (fields, mut entry) = (recorded(&body), api.node.audit_entry());
    let field = |name| fields.get(name).and_then(Value::as_str).map(shortened);
    entry.tenant = match (principal.tenant(), &subject) {
        (Some(own), _) => Some(own.to_owned()),
        (_, Subject::Listing) => field("tenant").or(Some(varve_node::DEFAULT_TENANT.to_owned())),
        _ if route.starts_with("/tenants") => {
            Some(shortened(name)).filter(|name| !name.is_empty()).or(field("name"))
        }
        (_, Subject::Dataset(kind)) => api.node.tenant_of(*kind, name).await.ok(),
        _ if route.ends_with("/move") || route.ends_with("/flash") => {
            api.node.tenant_of(None, name).await.ok()
        }
        _ => field("tenant"),
    };
    entry.token = principal.0.as_ref().map(|token| token.name.clone());
    entry.peer = head.extensions.get::<Peer>().map(|peer| peer.0.ip().to_string()).unwrap_or_default();
    entry.method = head.method.to_string();
    entry.path =
        head.extensions.get::<OriginalUri>().map(|uri| shortened(&uri.to_string())).unwrap_or_default();
    entry.request = if fields.is_empty() || verdict.is_err() {
        String::new()
    } else {
        shortened(&Value::Object(fields).to_string())
    };
    let begin = async {
        verdict?;
        match api.node.audit(&entry).await {
            // Whoever has the node's directory must be able to mend a full disk.
            Err(error) if principal.0.is_some() => Err(ApiError::from(error)),
            // The name may have changed hands while the log was written.
            _ => principal.check(&api, &head.method, &subject, name).await,
        }
    };
    let response = match begin.await {
        Ok(()) => next.run(Request::from_parts(head, Body::from(body))).await,
        Err(error) => error.into_response(),
    };
    entry.status = Some(response.status().as_u16());
    if let Err(error) = api.node.audit(&entry).await {
        tracing::warn!("{error}");
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_that_is_not_listed_is_the_clusters() {
        for route in [
            "",
            "/",
            "/status",
            "/tokens",
            "/pools/{name}",
            "/tenants/{name}/rotate-key",
            "/volumes/{name}/move",
        ] {
            assert_eq!(
                [&Method::GET, &Method::POST].map(|method| subject(method, route)),
                [Subject::Cluster, Subject::Cluster]
            );
        }
        assert_eq!(subject(&Method::PATCH, "/tenants/{name}"), Subject::Cluster);
    }

    #[test]
    fn no_password_is_recorded() {
        assert_eq!(
            Value::Object(recorded(br#"{"name": "a", "Password": "b", "uid": null}"#)).to_string(),
            r#"{"name":"a"}"#
        );
        assert!(recorded(br#""hunter2""#).is_empty());
    }
}
