//! One connection to the admin API of the node in a directory, or of the one that `VARVE_API` names.
//!
//! It goes straight to the node's address. Proxy settings in the environment are never read, so the
//! token goes nowhere else. It is never reopened, so a command that waits notices a restart.

use crate::directory::{Directory, Endpoints, Waiting};
use crate::error::{Context, Error, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;
use varve_admin::{Token, wire};

/// For questions, so that monitoring learns of a node that hangs. A change takes as long as it takes.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

/// Text made safe to stand as one segment of a URL's path.
pub fn segment(text: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'@');
    utf8_percent_encode(text, RESERVED)
}

const API_VARIABLE: &str = "VARVE_API";
const TOKEN_VARIABLE: &str = "VARVE_TOKEN";
const DEFAULT_PORT: u16 = 9400;

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|text| text.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

fn given_token() -> Result<Option<Token>> {
    let wrong = || Error::invalid(format!("{TOKEN_VARIABLE} is not a token; `varve token create` makes one"));
    variable(TOKEN_VARIABLE).map(|text| Token::parse(&text).ok_or_else(wrong)).transpose()
}

/// `[http://]HOST[:PORT]`.
async fn resolve(api: &str) -> Result<SocketAddr> {
    let host = api.strip_prefix("http://").unwrap_or(api).trim_end_matches('/');
    let has_port = host.parse::<std::net::IpAddr>().is_err() && host.contains(':') && !host.ends_with(']');
    let found = match has_port {
        true => tokio::net::lookup_host(host).await.ok().and_then(|mut all| all.next()),
        false => tokio::net::lookup_host((host.trim_matches(['[', ']']), DEFAULT_PORT))
            .await
            .ok()
            .and_then(|mut all| all.next()),
    };
    found.ok_or_else(|| {
        Error::invalid(format!("{API_VARIABLE} names no host; write one such as 192.0.2.11:{DEFAULT_PORT}"))
    })
}

pub struct Client {
    address: SocketAddr,
    token: Token,
    sender: http1::SendRequest<Full<Bytes>>,
}

impl Client {
    pub async fn connect(directory: &Directory) -> Result<Client> {
        let (path, given) = (directory.path().display(), given_token()?);
        if let Some(api) = variable(API_VARIABLE) {
            // The directory's token must go to no other place.
            let token =
                given.ok_or_else(|| Error::invalid(format!("{API_VARIABLE} needs a {TOKEN_VARIABLE}")))?;
            return Client::open(resolve(&api).await?, token).await;
        }
        if !directory.is_locked()? {
            let advice = "start one with `varve up`, or name another directory with --dir";
            return Err(Error::unavailable(format!("no node is running in {path}; {advice}")));
        }
        let Some(endpoints) = directory.read::<Endpoints>()? else {
            return Err(Error::unavailable(match directory.read::<Waiting>()? {
                Some(Waiting { reason }) => format!("the node in {path} does not serve yet. {reason}"),
                None => format!("the node in {path} is starting or stopping; wait for its `ready` line"),
            }));
        };
        let address = endpoints.admin.ok_or_else(|| {
            Error::unavailable(format!(
                "the node in {path} has its admin API off; restart it with --admin-port 9400"
            ))
        })?;
        let token = given.map_or_else(|| directory.token(), |token| Ok(Some(token)))?.ok_or_else(|| {
            Error::unavailable(format!("{path} has no admin.token; restart the node to get a new one"))
        })?;
        Client::open(address, token).await
    }

    /// A second connection, to ask for progress while this one waits for an answer.
    pub async fn another(&self) -> Result<Client> {
        Client::open(self.address, self.token.clone()).await
    }

    async fn open(address: SocketAddr, token: Token) -> Result<Client> {
        let unreachable =
            |error: &dyn Display| Error::unavailable(format!("cannot reach the node at {address}: {error}"));
        let stream = TcpStream::connect(address).await.map_err(|error| unreachable(&error))?;
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|error| unreachable(&error))?;
        tokio::spawn(connection);
        Ok(Client { address, token, sender })
    }

    pub async fn get<T: DeserializeOwned>(&mut self, route: &str) -> Result<T> {
        let answer = tokio::time::timeout(QUERY_TIMEOUT, self.send(Method::GET, route, Vec::new())).await;
        let seconds = QUERY_TIMEOUT.as_secs();
        answer.map_err(|_| {
            Error::unavailable(format!("the node gave no answer in {seconds} s; read its log"))
        })?
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// For a question whose answer takes as long as it takes.
    pub async fn get_slowly<T: DeserializeOwned>(&mut self, route: &str) -> Result<T> {
        self.send(Method::GET, route, Vec::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&mut self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, route, serde_json::to_vec(body).context("cannot write the request")?).await
    }

    pub async fn put<T: DeserializeOwned>(&mut self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::PUT, route, serde_json::to_vec(body).context("cannot write the request")?).await
    }

    pub async fn patch<T: DeserializeOwned>(&mut self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::PATCH, route, serde_json::to_vec(body).context("cannot write the request")?).await
    }

    pub async fn delete<T: DeserializeOwned>(&mut self, route: &str) -> Result<T> {
        self.send(Method::DELETE, route, Vec::new()).await
    }

    async fn send<T: DeserializeOwned>(&mut self, method: Method, route: &str, body: Vec<u8>) -> Result<T> {
        let doubt = if method == Method::GET { "" } else { "; the change may or may not have been made" };
        let address = self.address;
        let lost =
            |error| Error::unavailable(format!("lost contact with the node at {address} ({error}){doubt}"));
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{route}", wire::PREFIX))
            .header(HOST, address.to_string())
            .header(AUTHORIZATION, format!("Bearer {}", self.token.secret()))
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body))
            .map_err(|error| Error::invalid(format!("cannot write the request: {error}")))?;

        self.sender.ready().await.map_err(lost)?;
        let response = self.sender.send_request(request).await.map_err(lost)?;
        let status = response.status();
        let body = response.into_body().collect().await.map_err(lost)?.to_bytes();
        if status.is_success() {
            return serde_json::from_slice(&body)
                .context("cannot read the node's answer; is it another release?");
        }
        match serde_json::from_slice::<wire::Failure>(&body) {
            Ok(failure) => Err(failure.error.into()),
            Err(_) => Err(Error::invalid(format!("the node refused the request: {status}"))),
        }
    }
}
