//! A client of one S3 bucket, addressed by path. Its requests block, so they run beside the cores.
//!
//! Once a request has failed, all fail at once until a probe gets an answer. So an outage ties up no
//! threads.

use crate::{credentials, lock, set_trouble};
use base64::Engine;
use bytes::Bytes;
use md5::{Digest, Md5};
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use std::io::Read;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use tokio::sync::Semaphore;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use varve_cluster::ColdRecord;
use varve_pool::{Bucket, Objects, Outcome, PoolError, Standing};

pub const COLD_TIER: &str = "cold tier";
const CONNECT_TIME: Duration = Duration::from_secs(5);
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// For a whole request. An object of 4 MiB then needs a link of 70 KiB/s.
const REQUEST_TIME: Duration = Duration::from_secs(60);
const SIGNED_FOR: Duration = Duration::from_secs(900);
const PROBE_PAUSE: Duration = Duration::from_secs(1);
const ATTEMPTS: u32 = 3;
const REQUESTS_AT_ONCE: usize = 16;
/// A page of a listing has at most 1,000 names.
const MOST_XML_BYTES: usize = 8 << 20;

pub struct Client(Arc<Shared>);

struct Shared {
    record: ColdRecord,
    /// What the bucket is to its user, such as `cold tier`.
    role: &'static str,
    /// The bucket, and what all keys start with.
    target: Result<(rusty_s3::Bucket, String), String>,
    agent: OnceLock<ureq::Agent>,
    trouble: Mutex<Option<String>>,
    turns: Arc<Semaphore>,
}

enum Failure {
    NoSuchKey,
    /// It may work if it is sent again.
    Passing(String),
    Lasting(String),
}

fn target_of(record: &ColdRecord) -> Result<(rusty_s3::Bucket, String), String> {
    let wrong =
        || "a bucket is named as http[s]://HOST[:PORT]/BUCKET[/PREFIX], in ASCII and with no keys".to_owned();
    let mut url = url::Url::parse(&record.url).map_err(|_| wrong())?;
    let path = url.path().trim_matches('/').to_owned();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    let has_more = url.query().is_some() || url.fragment().is_some() || url.authority().contains('@');
    if path.is_empty() || path.len() > 512 || !path.chars().all(is_plain) || has_more {
        return Err(wrong());
    }
    let (name, prefix) =
        path.split_once('/').map_or((&*path, String::new()), |(name, rest)| (name, format!("{rest}/")));
    url.set_path("/");
    let region = record.region.clone().unwrap_or("us-east-1".to_owned());
    Ok((rusty_s3::Bucket::new(url, UrlStyle::Path, name.to_owned(), region).map_err(|_| wrong())?, prefix))
}

/// It trusts the system's authorities, and follows neither proxies nor redirects.
pub fn new_agent() -> ureq::Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .max_idle_connections(REQUESTS_AT_ONCE)
        .max_idle_connections_per_host(REQUESTS_AT_ONCE)
        .timeout_connect(Some(CONNECT_TIME))
        .timeout_recv_response(Some(ANSWER_TIME))
        .timeout_global(Some(REQUEST_TIME));
    config.build().into()
}

/// The status and up to `most_bytes` of the body, unless the request has failed.
fn answer(
    sent: Result<ureq::http::Response<ureq::Body>, ureq::Error>,
    most_bytes: usize,
) -> Result<(u16, Vec<u8>), Failure> {
    let response = sent.map_err(|cause| Failure::Passing(cause.to_string()))?;
    let (status, mut body) = (response.status().as_u16(), Vec::new());
    let most_bytes = if (200..300).contains(&status) { most_bytes } else { 1 << 16 };
    // One byte more, so that the end is seen and the connection can be used again.
    let read = response.into_body().into_reader().take(most_bytes as u64 + 1).read_to_end(&mut body);
    read.map_err(|cause| Failure::Passing(cause.to_string()))?;
    body.truncate(most_bytes);
    if (200..300).contains(&status) || status == 416 {
        return Ok((status, body));
    }
    let text = String::from_utf8_lossy(&body);
    let after = text.split_once("<Code>").map_or("", |(_, after)| after);
    let code: String = after.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
    let complaint = format!("it answers {status} {code}");
    Err(match status {
        404 if code == "NoSuchKey" => Failure::NoSuchKey,
        408 | 429 | 500.. => Failure::Passing(complaint),
        _ => Failure::Lasting(format!("{complaint}; check the bucket's name and region, and the keys")),
    })
}

/// What a request is made with.
struct Call<'a> {
    agent: &'a ureq::Agent,
    bucket: &'a rusty_s3::Bucket,
    keys: Credentials,
}

impl Call<'_> {
    fn list(&self, prefix: &str, most: usize) -> Result<Vec<String>, Failure> {
        let (mut found, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut action = self.bucket.list_objects_v2(Some(&self.keys));
            action.query_mut().remove("encoding-type");
            action.with_prefix(prefix);
            action.with_max_keys(most.min(1000));
            token.into_iter().for_each(|token| action.with_continuation_token(token));
            let (_, body) = answer(self.agent.get(action.sign(SIGNED_FOR).as_str()).call(), MOST_XML_BYTES)?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&body));
            let page = page.map_err(|_| Failure::Lasting("its answer is not an S3 listing".to_owned()))?;
            found.extend(page.contents.into_iter().map(|object| object.key));
            token = page.next_continuation_token.filter(|token| !token.is_empty() && found.len() < most);
            if token.is_none() {
                return Ok(found);
            }
        }
    }
}

impl Shared {
    fn attempt<T>(&self, request: impl Fn(&Call) -> Result<T, Failure>) -> Result<Option<T>, String> {
        let (bucket, _) = self.target.as_ref().map_err(String::clone)?;
        let keys = credentials::load(self.record.credentials.as_deref())?;
        let (call, mut attempts) =
            (Call { agent: self.agent.get_or_init(new_agent), bucket, keys }, 1..ATTEMPTS);
        loop {
            match request(&call) {
                Ok(value) => return Ok(Some(value)),
                Err(Failure::NoSuchKey) => return Ok(None),
                Err(Failure::Passing(_)) if lock(&self.trouble).is_none() && attempts.next().is_some() => {
                    std::thread::sleep(PROBE_PAUSE / 10 * attempts.start)
                }
                Err(Failure::Passing(cause) | Failure::Lasting(cause)) => {
                    return Err(format!("the {} at {} fails: {cause}", self.role, self.record.url));
                }
            }
        }
    }

    fn key(&self, space: &str, name: &str) -> String {
        format!("{}{space}/{name}", self.target.as_ref().map_or("", |(_, prefix)| prefix))
    }
}

/// Ends when the bucket answers, or with the client.
fn probe(client: Weak<Shared>) {
    loop {
        std::thread::sleep(PROBE_PAUSE);
        let Some(shared) = client.upgrade() else { return };
        let trouble = shared.attempt(|call| call.list(&shared.key("varve-probe", ""), 1)).err();
        let cured = trouble.is_none();
        set_trouble(&mut lock(&shared.trouble), trouble, &format!("the {}", shared.role));
        if cured {
            return;
        }
    }
}

impl Client {
    pub fn new(record: ColdRecord, role: &'static str) -> Self {
        let (target, turns) = (target_of(&record), Arc::new(Semaphore::new(REQUESTS_AT_ONCE)));
        Self(Arc::new(Shared {
            record,
            role,
            target,
            agent: OnceLock::new(),
            trouble: Mutex::default(),
            turns,
        }))
    }

    /// `None` if there is no such object.
    fn request<T: Send + 'static>(
        &self,
        request: impl Fn(&Call) -> Result<T, Failure> + Send + 'static,
    ) -> Outcome<'static, Option<T>> {
        let shared = self.0.clone();
        let running = tokio::task::spawn_local(async move {
            let turn = shared.turns.clone().acquire_owned().await;
            if lock(&shared.trouble).is_some() {
                return Ok(Err(PoolError::Stalled));
            }
            let run = move || {
                let _turn = turn;
                shared.attempt(request).map_err(|trouble| {
                    let (client, mut slot) = (Arc::downgrade(&shared), lock(&shared.trouble));
                    // Without a probe nothing would clear it.
                    if slot.is_none() && std::thread::Builder::new().spawn(|| probe(client)).is_ok() {
                        set_trouble(&mut slot, Some(trouble), shared.role);
                    }
                    PoolError::Stalled
                })
            };
            tokio::task::spawn_blocking(run).await
        });
        Box::pin(async { running.await.flatten().unwrap_or(Err(PoolError::Down)) })
    }
}

impl Objects for Client {
    fn standing(&self) -> Standing {
        Standing { trouble: lock(&self.0.trouble).clone(), ..Standing::default() }
    }

    fn read(
        &self,
        space: &str,
        name: &str,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'static, Bytes> {
        let (key, end_bytes) = (self.0.key(space, name), offset_bytes as usize + length_bytes);
        // One refused object must not stop a whole tier, but a backup must not take it for lost.
        let is_cold = self.0.role == COLD_TIER;
        let read = self.request(move |call| {
            let url = call.bucket.get_object(Some(&call.keys), &key).sign(SIGNED_FOR);
            let range = format!("bytes={offset_bytes}-{}", end_bytes - 1);
            let (status, body) =
                match answer(call.agent.get(url.as_str()).header("range", range).call(), end_bytes) {
                    // Only this object is refused, as an archived one is.
                    Err(Failure::Lasting(_)) if is_cold && call.list(&key, 1).is_ok() => {
                        Err(Failure::NoSuchKey)
                    }
                    outcome => outcome,
                }?;
            let (length, body) = (body.len(), Bytes::from(body));
            Ok(match status {
                206 => body.slice(..length.min(length_bytes)),
                416 => Bytes::new(),
                // A server may ignore the range.
                _ => body.slice(length.min(offset_bytes as usize)..),
            })
        });
        Box::pin(async { read.await?.ok_or(PoolError::BadPiece) })
    }

    fn remove(&self, space: &str, name: &str) -> Outcome<'static, ()> {
        let key = self.0.key(space, name);
        let removed = self.request(move |call| {
            let url = call.bucket.delete_object(Some(&call.keys), &key).sign(SIGNED_FOR);
            answer(call.agent.delete(url.as_str()).call(), 0)
        });
        Box::pin(async { removed.await.map(drop) })
    }

    fn list(&self, space: &str, prefix: &str) -> Outcome<'static, Vec<String>> {
        let (start, prefix) = (self.0.key(space, ""), self.0.key(space, prefix));
        let keys = self.request(move |call| call.list(&prefix, usize::MAX));
        Box::pin(async move {
            Ok(keys
                .await?
                .iter()
                .flatten()
                .filter_map(|key| Some(key.strip_prefix(&start)?.to_owned()))
                .collect())
        })
    }
}

impl Bucket for Client {
    /// The server checks the digest, so what it acknowledges has arrived whole.
    fn put(&self, space: &str, name: &str, data: Bytes) -> Outcome<'static, ()> {
        let key = self.0.key(space, name);
        let put = self.request(move |call| {
            let digest = base64::engine::general_purpose::STANDARD.encode(Md5::digest(&data));
            let mut action = call.bucket.put_object(Some(&call.keys), &key);
            action.headers_mut().insert("content-md5", &digest);
            let request = call.agent.put(action.sign(SIGNED_FOR).as_str()).header("content-md5", &digest);
            answer(request.send(&data[..]), 0)
        });
        Box::pin(async { put.await?.filter(|(status, _)| *status < 300).map(drop).ok_or(PoolError::Down) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(url: &str) -> Option<(String, String)> {
        let (bucket, prefix) =
            target_of(&ColdRecord { url: url.to_owned(), ..ColdRecord::default() }).ok()?;
        Some((bucket.base_url().to_string(), prefix))
    }

    #[test]
    fn a_url_names_a_bucket_and_perhaps_a_prefix() {
        assert_eq!(
            parts("http://127.0.0.1:9000/old/"),
            Some(("http://127.0.0.1:9000/old/".into(), "".into()))
        );
        assert_eq!(
            parts("https://s3.example.com/b/x/y"),
            Some(("https://s3.example.com/b/".into(), "x/y/".into()))
        );
        for url in [
            "",
            "old",
            "s3://old/x",
            "http://host",
            "http://k:s@host/b",
            "http://host/b?x",
            "http://host/a b",
        ] {
            assert_eq!(parts(url), None, "{url}");
        }
    }
}
