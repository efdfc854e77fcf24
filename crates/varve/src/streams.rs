//! The requests by which a command sends and receives streams. Each opens the connection anew if it has to.

use crate::client::{Client, read_answer, segment};
use crate::error::{Error, Result};
use bytes::Bytes;
use hyper::{HeaderMap, Method};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;
use varve_admin::wire::{self, StreamEnd};
use varve_stream::Position;

/// Even a pool that is short of room answers sooner.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Streams {
    client: Client,
    /// Tells this command from another that has since taken its stream over.
    attempt: u64,
}

/// A stream that is to be sent, by its snapshots' stamps as the API writes them.
pub struct Span<'a> {
    pub dataset: &'a str,
    pub stamp: &'a str,
    pub base: Option<&'a str>,
}

/// Where a stream's dataset is made, if it is new.
#[derive(Clone, Default, clap::Args)]
pub struct Landing {
    /// The pool of a new dataset [default: default]
    #[arg(long, value_parser = crate::args::name)]
    pub pool: Option<String>,
    /// Its tenant
    #[arg(long, value_parser = crate::args::name)]
    pub tenant: Option<String>,
}

fn option(name: &str, value: Option<&str>) -> String {
    value.map(|value| format!("&{name}={}", segment(value))).unwrap_or_default()
}

pub fn stamp_of<'a>(end: &'a StreamEnd, snapshot: &str) -> Result<&'a str> {
    let absent = || {
        Error::new(
            "not_found",
            format!("there is no snapshot {}@{snapshot}; see `varve snapshot list`", end.name),
        )
    };
    end.snapshots
        .iter()
        .find(|found| found.name == snapshot)
        .map(|found| found.stamp.as_str())
        .ok_or_else(absent)
}

impl Streams {
    pub fn new(client: Client) -> Self {
        Self { client, attempt: RandomState::new().hash_one(()) }
    }

    /// For other requests.
    pub async fn client(&mut self) -> Result<&mut Client> {
        self.client.reconnect_if_stale().await.map(|()| &mut self.client)
    }

    /// A request that was broken off may have left the connection unusable.
    pub async fn start_afresh(&mut self) {
        if let Ok(client) = self.client.another().await {
            self.client = client;
        }
    }

    async fn ask(
        &mut self,
        method: Method,
        name: &str,
        rest: &str,
        body: Bytes,
    ) -> Result<(HeaderMap, Bytes)> {
        let route = format!("/streams/{}{rest}", segment(name));
        let asked = self.client().await?.exchange(method, &route, "application/octet-stream", body);
        tokio::time::timeout(PATIENCE, asked)
            .await
            .map_err(|_| Error::unavailable("the node has stopped answering"))?
    }

    pub async fn look(&mut self, name: &str) -> Result<StreamEnd> {
        read_answer(&self.ask(Method::GET, name, "", Bytes::new()).await?.1)
    }

    async fn frames(
        &mut self,
        Span { dataset, stamp, base }: &Span<'_>,
        position: Option<&str>,
    ) -> Result<(HeaderMap, Bytes)> {
        let rest = format!("/frames?stamp={stamp}{}{}", option("base", *base), option("position", position));
        self.ask(Method::GET, dataset, &rest, Bytes::new()).await
    }

    pub async fn header(&mut self, span: &Span<'_>) -> Result<Bytes> {
        Ok(self.frames(span, None).await?.1)
    }

    /// The frames at `position`, which it moves past them. `None` at the end.
    pub async fn pack(&mut self, span: &Span<'_>, position: &mut Position) -> Result<Option<Bytes>> {
        if *position == Position::End {
            return Ok(None);
        }
        let (headers, pack) = self.frames(span, Some(&position.to_string())).await?;
        *position = headers
            .get(wire::NEXT_POSITION)
            .and_then(|next| next.to_str().ok())
            .unwrap_or_default()
            .parse()?;
        Ok(Some(pack))
    }

    pub async fn begin(
        &mut self,
        name: &str,
        header: Bytes,
        Landing { pool, tenant }: &Landing,
        force: bool,
    ) -> Result<StreamEnd> {
        let rest = format!(
            "/begin?force={force}&attempt={}{}{}",
            self.attempt,
            option("pool", pool.as_deref()),
            option("tenant", tenant.as_deref())
        );
        read_answer(&self.ask(Method::POST, name, &rest, header).await?.1)
    }

    pub async fn load(&mut self, name: &str, pack: Bytes) -> Result<()> {
        self.ask(Method::PUT, name, "/frames", pack).await.map(drop)
    }

    pub async fn finish(&mut self, name: &str, header: Bytes, hold: bool) -> Result<StreamEnd> {
        read_answer(&self.ask(Method::POST, name, &format!("/finish?hold={hold}"), header).await?.1)
    }

    pub async fn abort(&mut self, name: &str, only_own: bool) -> Result<StreamEnd> {
        let rest = if only_own { format!("?attempt={}", self.attempt) } else { String::new() };
        read_answer(&self.ask(Method::DELETE, name, &rest, Bytes::new()).await?.1)
    }

    /// Undoes a stream that has failed, and adds to its error what has become of the dataset.
    pub async fn undo(&mut self, name: &str, mut failure: Error) -> Error {
        self.start_afresh().await;
        failure.message += &match self.abort(name, true).await {
            Err(error) if error.code == "conflict" => format!(". {}", error.message),
            Ok(_) => ". Nothing has been changed".to_owned(),
            Err(_) => {
                format!(". Run that again, or undo what has arrived with `varve receive {name} --abort`")
            }
        };
        failure
    }
}

/// Ends with an error when the command is told to stop.
pub async fn interruption() -> Error {
    match crate::process::StopSignals::catch() {
        Ok(mut stop) => stop.next().await,
        Err(_) => std::future::pending().await,
    }
    Error::unavailable("the command was interrupted")
}
