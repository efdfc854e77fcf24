//! One connection to the admin API of the node in a directory, or of the one that `VARVE_API` names.
//!
//! It goes straight to the node's address. Proxy settings in the environment are never read, so the
//! token goes nowhere else. It is never reopened, so a command that waits notices a restart.

use crate::directory::{Directory, Endpoints, Waiting};
use crate::error::{Context, Error, Result};
use crate::remote::{self, CA_VARIABLE, Endpoint};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{HeaderMap, Method, Request};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use varve_admin::wire;

/// For questions, so that monitoring learns of a node that hangs. A change takes as long as it takes.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);
/// Well before the node closes a connection that is idle.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// Text made safe to stand as one segment of a URL's path.
pub fn segment(text: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'@');
    utf8_percent_encode(text, RESERVED)
}

pub fn read_answer<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("cannot read the node's answer; is it another release?")
}

pub struct Client {
    endpoint: Endpoint,
    used: Instant,
    sender: http1::SendRequest<Full<Bytes>>,
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> hyper::Result<http1::SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Client {
    pub async fn connect(directory: &Directory) -> Result<Client> {
        let (path, given) = (directory.path().display(), remote::given_token()?);
        if let Some(endpoint) = remote::named().await? {
            return Client::open(endpoint).await;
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
        Client::open(Endpoint { address, token, tls: None }).await
    }

    /// A second connection, to ask for progress while this one waits for an answer.
    pub async fn another(&self) -> Result<Client> {
        Client::open(self.endpoint.clone()).await
    }

    async fn open(endpoint: Endpoint) -> Result<Client> {
        let address = endpoint.address;
        let unreachable =
            |error: &dyn Display| Error::unavailable(format!("cannot reach the node at {address}: {error}"));
        let stream = TcpStream::connect(address).await.map_err(|error| unreachable(&error))?;
        stream.set_nodelay(true).map_err(|error| unreachable(&error))?;
        let distrusted =
            |error| unreachable(&format!("{error}; {CA_VARIABLE} can name a copy of its admin.pem"));
        let sender = match &endpoint.tls {
            Some((connector, name)) => {
                shake_hands(connector.connect(name.clone(), stream).await.map_err(distrusted)?).await
            }
            None => shake_hands(stream).await,
        };
        Ok(Client { sender: sender.map_err(|error| unreachable(&error))?, endpoint, used: Instant::now() })
    }

    pub async fn get<T: DeserializeOwned>(&mut self, route: &str) -> Result<T> {
        let answer = tokio::time::timeout(QUERY_TIMEOUT, self.send(Method::GET, route, Vec::new())).await;
        let seconds = QUERY_TIMEOUT.as_secs();
        answer.map_err(|_| {
            Error::unavailable(format!("the node gave no answer in {seconds} s; read its log"))
        })?
    }

    pub fn address(&self) -> SocketAddr {
        self.endpoint.address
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
        read_answer(&self.exchange(method, route, "application/json", body.into()).await?.1)
    }

    /// A command may wait for its input or output for so long that the node closes the connection.
    pub async fn reconnect_if_stale(&mut self) -> Result<()> {
        if self.used.elapsed() >= STALE_AFTER || self.sender.is_closed() {
            *self = self.another().await?;
        }
        Ok(())
    }

    /// The headers and the body of an answer that is no failure.
    pub async fn exchange(
        &mut self,
        method: Method,
        route: &str,
        content_type: &str,
        body: Bytes,
    ) -> Result<(HeaderMap, Bytes)> {
        let doubt = if method == Method::GET { "" } else { "; the change may or may not have been made" };
        let address = self.address();
        let lost =
            |error| Error::unavailable(format!("lost contact with the node at {address} ({error}){doubt}"));
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{route}", wire::PREFIX))
            .header(HOST, address.to_string())
            .header(AUTHORIZATION, format!("Bearer {}", self.endpoint.token.secret()))
            .header(CONTENT_TYPE, content_type)
            .body(Full::from(body))
            .map_err(|error| Error::invalid(format!("cannot write the request: {error}")))?;

        self.sender.ready().await.map_err(lost)?;
        let (head, body) = self.sender.send_request(request).await.map_err(lost)?.into_parts();
        let (status, body) = (head.status, body.collect().await.map_err(lost)?.to_bytes());
        self.used = Instant::now();
        if status.is_success() {
            return Ok((head.headers, body));
        }
        match serde_json::from_slice::<wire::Failure>(&body) {
            Ok(failure) => Err(failure.error.into()),
            Err(_) => Err(Error::invalid(format!("the node refused the request: {status}"))),
        }
    }
}
