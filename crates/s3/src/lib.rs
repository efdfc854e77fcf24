//! The S3 protocol over buckets: signatures, permissions, and the wire's XML and headers. What must
//! be atomic is left to `varve-bucket`.
//!
//! Invariants: a request that asks for something unsupported is refused, never served in part. A
//! body becomes visible only after its length, hashes and signatures have all been checked.

mod access;
mod acl;
mod at_rest;
mod auth;
mod body;
mod bucket;
mod checksum;
mod chunks;
mod cipher;
mod cors;
mod error;
mod form;
mod headers;
mod object;
mod policy;
mod reply;
mod route;
mod rules;
mod tags;
mod target;
mod text;
mod xml;

use auth::{Caller, Verifier};
use error::Result;
use headers::Headers;
use http::{HeaderMap, Method};
use reply::Reply;
use std::cell::Cell;
use std::time::Duration;
use target::{Query, Target};
use tokio::sync::Semaphore;
use varve_bucket::Buckets;
use varve_cluster::Map;
use varve_web::{Connection, Request, RequestBody, Response};

pub struct Config {
    /// A request for the host `BUCKET.DOMAIN` names that bucket.
    pub domains: Vec<String>,
    pub region: String,
    /// How long a day of a lifecycle rule lasts.
    pub lifecycle_day: Duration,
}

/// One core's gateway.
pub struct S3 {
    buckets: Buckets,
    config: Config,
    signing_keys: auth::v4::SigningKeys,
    /// For bodies that are held whole.
    document_bytes: Semaphore,
    next_id: Cell<u64>,
}

/// A request whose sender is known.
#[derive(Clone, Copy)]
struct Call<'a> {
    s3: &'a S3,
    map: &'a Map,
    method: &'a Method,
    /// As the request has it, with any snapshot.
    bucket_name: &'a str,
    key: &'a str,
    /// The request's path, still encoded.
    path: &'a str,
    query: &'a Query<'a>,
    headers: &'a HeaderMap,
    caller: &'a Caller<'a>,
    connection: Connection,
    now_ms: u64,
}

impl Call<'_> {
    fn verifier(&self) -> Verifier<'_> {
        Verifier { map: self.map, keys: &self.s3.signing_keys, now_unix: self.now_ms / 1000 }
    }

    /// The URL that the request was sent to, without its query.
    fn url(&self) -> String {
        let scheme = if self.is_secure() { "https" } else { "http" };
        format!("{scheme}://{}{}", self.headers.text("host").unwrap_or(""), self.path)
    }

    /// Whether it came over TLS, to this server or to a proxy on the same machine.
    fn is_secure(&self) -> bool {
        self.connection.secure || (self.is_local() && self.headers.text("x-forwarded-proto") == Some("https"))
    }

    fn is_local(&self) -> bool {
        self.connection.peer.ip().to_canonical().is_loopback()
    }
}

impl S3 {
    pub fn new(buckets: Buckets, config: Config) -> Self {
        Self {
            buckets,
            config,
            signing_keys: Default::default(),
            document_bytes: Semaphore::new(body::SHARED_BYTES),
            next_id: Cell::new(varve_io::entropy()),
        }
    }

    /// Whether the request's host names a bucket, so that its whole path is a key.
    pub fn hosts(&self, request: &Request) -> bool {
        let host = request.headers().text("host").unwrap_or_default();
        target::hosted_bucket(host, &self.config.domains).is_some()
    }

    pub async fn handle(&self, request: Request) -> Response {
        let (mut head, body) = request.into_parts();
        let id = text::hex(&self.next_id.replace(self.next_id.get().wrapping_add(1)).to_be_bytes());
        let mut cors = Vec::new();
        let outcome = self.serve(&mut head, body, &mut cors).await;
        let mut response = outcome.unwrap_or_else(|error| reply::failure(error, &head, &id));
        for (name, value) in cors {
            response.set(name, value);
        }
        response.set("x-amz-request-id", id);
        response
    }

    /// Leaves in `cors` the headers that a browser needs to see the answer, even if that is an error.
    async fn serve(
        &self,
        head: &mut http::request::Parts,
        body: RequestBody,
        cors: &mut Vec<(&'static str, String)>,
    ) -> Result<Response> {
        let http::request::Parts { method, uri, headers, extensions, .. } = head;
        let host = headers.get(http::header::HOST).cloned();
        let host = host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or("");
        let target = Target::parse(uri, host, &self.config.domains)?;
        if *method == Method::OPTIONS || headers.contains_key(http::header::ORIGIN) {
            *cors = Box::pin(cors::answer(&self.buckets, method, target.bucket(), headers)).await?;
            if *method == Method::OPTIONS {
                return Ok(reply::empty(200));
            }
        }
        let (map, now_ms) = (self.buckets.map(), self.buckets.now_ms());
        let verifier = Verifier { map: &map, keys: &self.signing_keys, now_unix: now_ms / 1000 };
        let caller = verifier.request(method, &target, headers)?;
        headers::refuse_unsupported(headers)?;
        let call = Call {
            s3: self,
            map: &map,
            method,
            bucket_name: target.bucket(),
            key: target.key(),
            path: target.path,
            query: &target.query,
            headers,
            caller: &caller,
            connection: *extensions.get().expect("the server says how a request came"),
            now_ms,
        };
        route::dispatch(&call, body).await
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
