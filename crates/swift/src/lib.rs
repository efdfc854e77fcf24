//! OpenStack Swift's API over buckets. An account is a tenant, and a container is a bucket.
//!
//! Invariant: a container is reached only through `Call::open` or `Call::gate`, which authorise the
//! caller. `docs/swift.md` says what clients see.

mod access;
mod account;
mod auth;
mod bulk;
mod container;
mod info;
mod listing;
mod metadata;
mod object;
#[cfg(test)]
mod properties;
mod reply;
mod target;
mod text;
mod unsupported;

use std::cell::Cell;

use http::{Method, StatusCode};
use tokio::sync::Semaphore;
use varve_bucket::Buckets;
use varve_web::{Request, RequestBody, Response};

use access::Call;
pub use auth::{Keystone, KeystoneConfig};
use reply::{Answer, Reply, refuse};
use target::{ACCOUNTS, Query, Target};

/// Manifests and bulk deletes are held whole. Each core takes so many at once, and others wait.
const MAX_BULKY_REQUESTS: usize = 4;

/// Make one, and clone it for each core.
#[derive(Clone, Default)]
pub struct Config {
    /// Without it, only TempAuth's tokens are taken.
    pub keystone: Option<Keystone>,
}

/// One core's gateway.
pub struct Swift {
    buckets: Buckets,
    config: Config,
    bulky: Semaphore,
    /// Of the latest request. It starts at random.
    transaction: Cell<u64>,
}

/// Whether a request on the shared port is Swift's. None is that bears an S3 signature. The
/// caller must rule out those whose host names a bucket.
pub fn claims(request: &Request) -> bool {
    let (headers, query) = (request.headers(), request.uri().query());
    let is_swifts = match request.uri().path() {
        "/auth/v1.0" | "/auth/v1.0/" => auth::tempauth::user(headers).is_some(),
        "/info" => query.is_none() && matches!(*request.method(), Method::GET | Method::HEAD),
        path => path.starts_with(ACCOUNTS),
    };
    let signs = |pair: &str| pair.starts_with("X-Amz-Signature=") || pair.starts_with("AWSAccessKeyId=");
    is_swifts
        && !headers.get(http::header::AUTHORIZATION).is_some_and(|value| value.as_bytes().starts_with(b"AWS"))
        && !query.is_some_and(|query| query.split('&').any(signs))
}

impl Swift {
    pub fn new(buckets: Buckets, config: Config) -> Self {
        let bulky = Semaphore::new(MAX_BULKY_REQUESTS);
        Self { buckets, config, bulky, transaction: Cell::new(varve_io::entropy()) }
    }

    /// Answers a request that [`claims`] has claimed.
    pub async fn handle(&self, request: Request) -> Response {
        let mut response = self.answer(request).await.unwrap_or_else(Response::from);
        self.transaction.set(self.transaction.get().wrapping_add(1));
        let id = format!("tx{:016x}", self.transaction.get());
        response.set("x-trans-id", &id);
        response.set("x-openstack-request-id", &id);
        response
    }

    /// Boxed, so that it is compiled in this crate and adds nothing to the size of S3's futures.
    fn answer(&self, request: Request) -> varve_io::LocalFuture<'_, Answer> {
        Box::pin(async move {
            let (head, body) = request.into_parts();
            match head.uri.path() {
                "/info" => return Ok(info::describe()),
                path if path.starts_with("/auth/") => return auth::tempauth::log_in(&self.buckets, &head),
                _ => {}
            }
            let (target, query) = (Target::parse(head.uri.path())?, Query::parse(head.uri.query())?);
            unsupported::check(&head, &query)?;
            if head.method == Method::OPTIONS {
                return Ok(Response::bare(StatusCode::OK).with("allow", target.methods()));
            }
            let caller = auth::identify(self, &head, &target, &query).await?;
            route(&Call::new(self, head, &target, query, caller), &target, body).await
        })
    }
}

async fn route(call: &Call<'_>, target: &Target, body: RequestBody) -> Answer {
    match (call.head.method.as_str(), &target.container, &target.object) {
        ("POST" | "DELETE", ..) if call.query.has("bulk-delete") => bulk::delete_listed(call, body).await,
        ("GET" | "HEAD", None, _) => account::get(call).await,
        ("POST", None, _) => account::post(call).await,
        ("GET" | "HEAD", Some(name), None) => container::get(call, name).await,
        ("PUT", Some(name), None) => container::put(call, name).await,
        ("POST", Some(name), None) => container::post(call, name).await,
        ("DELETE", Some(name), None) => container::delete(call, name).await,
        ("GET" | "HEAD", Some(container), Some(name)) => object::get(call, container, name).await,
        ("PUT", Some(container), Some(name)) => object::put(call, container, name, body).await,
        ("COPY", Some(container), Some(name)) => object::copy_to(call, container, name, &body).await,
        ("POST", Some(container), Some(name)) => object::post(call, container, name).await,
        ("DELETE", Some(container), Some(name)) => object::delete(call, container, name).await,
        _ => {
            let refusal = refuse(StatusCode::METHOD_NOT_ALLOWED, "The method is not allowed here.");
            Ok(Response::from(refusal).with("allow", target.methods()))
        }
    }
}
