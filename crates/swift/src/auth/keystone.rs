//! Tokens of an outside Keystone, which is asked about each one.
//!
//! Invariant: no core waits for Keystone. Calls run on blocking threads, a few at a time, because
//! drives may need those threads too.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::sync::Semaphore;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use varve_io::{error, fail};

use super::{credential, invalid_token};
use crate::reply::{Result, refuse};
use crate::text::{header, parse_time};

const MAX_CALLS: usize = 8;
const MAX_CACHED: usize = 10_000;
const MAX_TOKEN_BYTES: usize = 8192;
const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// For a call, and for the wait before it.
const CALL_TIME: Duration = Duration::from_secs(10);
/// How long a verdict is kept, and so how long a revoked token may still work.
const CACHE_SECONDS: u64 = 60;

#[derive(Clone, Debug)]
pub struct KeystoneConfig {
    /// With or without `/v3`.
    pub url: String,
    /// Has the `OS_` variables of a user or an application credential that may validate tokens.
    pub credential_file: PathBuf,
    /// A token needs one of these on its project.
    pub roles: Vec<String>,
    /// The id of the one domain whose projects stand for tenants.
    pub domain: String,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// The project's name.
    pub tenant: String,
    pub project_id: String,
    pub user_id: String,
}

/// Its clones share one cache.
#[derive(Clone)]
pub struct Keystone(Arc<Shared>);

struct Shared {
    config: KeystoneConfig,
    tokens_url: String,
    login: String,
    agent: ureq::Agent,
    calls: Semaphore,
    own_token: Mutex<Option<String>>,
    /// By the token's digest.
    verdicts: Mutex<BTreeMap<Vec<u8>, Verdict>>,
}

struct Verdict {
    member: Result<Member>,
    until_unix: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Keystone {
    /// Checks `config` and reads its file. Keystone itself need not be up.
    pub fn new(config: KeystoneConfig) -> varve_io::Result<Self> {
        let tokens_url =
            format!("{}/v3/auth/tokens", config.url.trim_end_matches('/').trim_end_matches("/v3"));
        let is_sound = |url: http::Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.query().is_none()
                && url.authority().is_some_and(|host| !host.as_str().contains('@'))
        };
        if !tokens_url.parse().is_ok_and(is_sound) {
            fail!(Invalid, "Keystone's URL is http[s]://HOST[:PORT][/PATH], with no password in it");
        }
        if config.roles.is_empty() {
            fail!(Invalid, "no Keystone token would be accepted; name at least one role");
        }
        let login = std::fs::read_to_string(&config.credential_file)
            .map_err(|cause| cause.to_string())
            .and_then(|text| Ok(credential::parse(&text)?))
            .map_err(|cause| {
                error!(
                    Invalid,
                    "cannot use {} as the credential for Keystone: {cause}",
                    config.credential_file.display()
                )
            })?;
        Ok(Self(Arc::new(Shared {
            config,
            tokens_url,
            login: login.to_string(),
            agent: agent(),
            calls: Semaphore::new(MAX_CALLS),
            own_token: Mutex::default(),
            verdicts: Mutex::default(),
        })))
    }

    pub(crate) async fn validate(&self, token: &str, now_unix: u64) -> Result<Member> {
        if token.len() > MAX_TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid_token());
        }
        let id = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some(member) = self.0.recall(&id, now_unix) {
            return member;
        }
        let unavailable =
            || refuse(StatusCode::SERVICE_UNAVAILABLE, "Keystone cannot validate tokens just now.");
        let _turn =
            tokio::time::timeout(CALL_TIME, self.0.calls.acquire()).await.map_err(|_| unavailable())?;
        // A request ahead in the queue may have had the same token.
        if let Some(member) = self.0.recall(&id, now_unix) {
            return member;
        }
        let (shared, token) = (self.0.clone(), token.to_owned());
        let answer =
            tokio::task::spawn_blocking(move || shared.ask(&token)).await.map_err(|_| unavailable())?;
        let answer = answer.map_err(|cause| {
            tracing::warn!("cannot validate a token at {}: {cause}", self.0.tokens_url);
            unavailable()
        })?;
        let verdict = judge(&self.0.config, &answer["token"], now_unix);
        let member = verdict.member.clone();
        self.0.remember(id, verdict, now_unix);
        member
    }
}

impl Shared {
    fn recall(&self, id: &[u8], now_unix: u64) -> Option<Result<Member>> {
        let verdicts = lock(&self.verdicts);
        verdicts.get(id).filter(|verdict| now_unix < verdict.until_unix).map(|verdict| verdict.member.clone())
    }

    fn remember(&self, id: Vec<u8>, verdict: Verdict, now_unix: u64) {
        let mut verdicts = lock(&self.verdicts);
        if verdicts.len() >= MAX_CACHED {
            // Refusals go first, so that a flood of false tokens does not push out the good ones.
            verdicts.retain(|_, kept| now_unix < kept.until_unix && kept.member.is_ok());
            while verdicts.len() > MAX_CACHED * 3 / 4 {
                verdicts.pop_first();
            }
        }
        verdicts.insert(id, verdict);
    }

    /// Keystone's description of a token, or null if it knows none such.
    fn ask(&self, token: &str) -> std::result::Result<Value, String> {
        let mut kept = lock(&self.own_token).clone();
        loop {
            let is_fresh = kept.is_none();
            let own_token = kept.take().map_or_else(|| self.log_in(), Ok)?;
            let request = self.agent.get(format!("{}?nocatalog", self.tokens_url));
            let response = request.header("x-auth-token", own_token).header("x-subject-token", token).call();
            let mut response = response.map_err(|cause| cause.to_string())?;
            let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
            let body = body.map_err(|cause| cause.to_string())?;
            match response.status().as_u16() {
                200 => return serde_json::from_slice(&body).map_err(|_| "its answer is not JSON".to_owned()),
                400 | 404 => return Ok(Value::Null),
                401 if !is_fresh => {}
                401 | 403 => {
                    return Err("the credential may not validate tokens; give it the role `service`".into());
                }
                status => return Err(format!("it answers {status}")),
            }
        }
    }

    fn log_in(&self) -> std::result::Result<String, String> {
        let request =
            self.agent.post(format!("{}?nocatalog", self.tokens_url)).content_type("application/json");
        let response = request.send(&self.login).map_err(|cause| cause.to_string())?;
        let status = response.status();
        let Some(token) = header(response.headers(), "x-subject-token").filter(|_| status.is_success())
        else {
            return Err(format!(
                "it answers {status} to the credential in {}",
                self.config.credential_file.display()
            ));
        };
        *lock(&self.own_token) = Some(token.to_owned());
        Ok(token.to_owned())
    }
}

fn judge(config: &KeystoneConfig, token: &Value, now_unix: u64) -> Verdict {
    let until_unix = now_unix + CACHE_SECONDS;
    let Some(expiry_unix) = token["expires_at"].as_str().and_then(parse_time).filter(|at| now_unix < *at)
    else {
        return Verdict { member: Err(invalid_token()), until_unix };
    };
    let forbidden = |why| Err(refuse(StatusCode::FORBIDDEN, why));
    let project = &token["project"];
    let mut roles = token["roles"].as_array().into_iter().flatten().filter_map(|role| role["name"].as_str());
    let has_role = roles.any(|role| config.roles.iter().any(|accepted| accepted.eq_ignore_ascii_case(role)));
    let member = match [&project["name"], &project["id"], &token["user"]["id"]].map(|text| text.as_str()) {
        _ if project["domain"]["id"] != *config.domain => {
            forbidden("The token is not for a project of the accepted domain.")
        }
        // Keystone sends these only to a service that promises to enforce them, but be sure.
        _ if token["application_credential"]["access_rules"].is_array() => {
            forbidden("Application credentials with access rules are not accepted.")
        }
        [Some(name), Some(id), Some(user)] if has_role => {
            Ok(Member { tenant: name.to_owned(), project_id: id.to_owned(), user_id: user.to_owned() })
        }
        _ => forbidden("The token has none of the accepted roles."),
    };
    Verdict { member, until_unix: until_unix.min(expiry_unix) }
}

fn agent() -> ureq::Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    // Tokens go to the configured host and nowhere else.
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    config.tls_config(tls.build()).http_status_as_error(false).timeout_global(Some(CALL_TIME)).build().into()
}
