//! Signed requests to one bucket. They block.

use super::address::{Address, component};
use super::sign::{Headers, Keys, sha256, sign};
use super::xml::{self, Element};
use std::io::Read;
use std::time::Duration;
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, AsSendBody, Body, SendBody};

/// With pauses that double, the last comes some 6 s after the first.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A node waits up to 3 minutes for its cluster.
pub const REQUEST_TIME: Duration = Duration::from_secs(200);

#[derive(Debug)]
pub struct Refusal {
    /// Zero if there was no answer.
    pub status: u16,
    /// S3's word for the cause, if it gave one.
    pub code: String,
    pub message: String,
}

pub type Answered<T> = Result<T, Refusal>;

impl Refusal {
    fn may_pass(&self) -> bool {
        matches!(self.status, 0 | 408 | 429 | 500 | 502..=504) || self.code == "RequestTimeout"
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

#[derive(Default)]
pub struct Ask<'a> {
    pub method: &'a str,
    /// Without one it is about the bucket.
    pub key: Option<&'a str>,
    pub query: &'a [(&'a str, &'a str)],
    pub headers: Headers,
    pub body: &'a [u8],
}

impl<'a> Ask<'a> {
    pub fn new(method: &'a str, key: Option<&'a str>, query: &'a [(&'a str, &'a str)]) -> Self {
        Self { method, key, query, ..Self::default() }
    }
}

/// A body that is sent as it is read, its length, and how long the request may take.
pub type Stream<'a> = (&'a mut dyn Read, u64, Duration);

/// Repeats a request while it fails in a way that may pass.
pub fn persist<T>(mut attempt: impl FnMut() -> Answered<T>) -> Answered<T> {
    for round in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(refusal) if refusal.may_pass() => std::thread::sleep(FIRST_PAUSE * (1 << round)),
            outcome => return outcome,
        }
    }
    attempt()
}

pub struct Server {
    pub address: Address,
    keys: Keys,
    agent: Agent,
}

impl Server {
    pub fn new(address: Address, keys: Keys) -> Self {
        Self { address, keys, agent: varve_outside::new_agent() }
    }

    pub fn ask(&self, ask: &Ask) -> Answered<Answer> {
        persist(|| self.send(ask, None))
    }

    pub fn document(&self, ask: &Ask, root: &str) -> Answered<Element> {
        Element::parse(&self.ask(ask)?.body, root).ok_or_else(|| self.senseless(&format!("is no {root}")))
    }

    pub fn senseless(&self, what: &str) -> Refusal {
        let message = format!("the answer of {} {what}", self.address.origin());
        Refusal { status: 200, code: String::new(), message }
    }

    fn run(
        &self,
        request: Request<impl AsSendBody>,
        patience: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let request = self.agent.configure_request(request).timeout_recv_response(None);
        self.agent.run(request.timeout_global(Some(patience)).build())
    }

    /// One attempt. No answer has more than [`xml::MOST_BYTES`].
    pub fn send(&self, ask: &Ask, stream: Option<Stream>) -> Answered<Answer> {
        let origin = self.address.origin();
        let mut pairs: Vec<_> =
            ask.query.iter().map(|(name, value)| (component(name), component(value))).collect();
        pairs.sort_unstable();
        let query = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&");
        let (path, mut headers) = (self.address.path(ask.key), ask.headers.clone());
        let payload = if stream.is_some() { "UNSIGNED-PAYLOAD".to_owned() } else { sha256(ask.body) };
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        headers.insert("host".into(), self.address.host.clone().into());
        sign(&self.keys, [ask.method, &path, &query], &mut headers, &payload, &time);

        let mut own_body = ask.body;
        let (reader, length, patience): Stream = match stream {
            Some((reader, length, patience)) => (reader, length, patience),
            None => (&mut own_body, ask.body.len() as u64, REQUEST_TIME),
        };
        let has_body = matches!(ask.method, "PUT" | "POST");
        headers.extend(has_body.then(|| ("content-length".into(), length.to_string().into())));
        let mark = if query.is_empty() { "" } else { "?" };
        let head = Request::builder().method(ask.method).uri(format!("{origin}{path}{mark}{query}"));
        let head = headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
        let request = head.body(()).map_err(|cause| Refusal {
            status: 400,
            code: String::new(),
            message: format!("a request to {origin} cannot be made: {cause}"),
        })?;
        let sent = match has_body {
            true => self.run(request.map(|()| SendBody::from_reader(reader)), patience),
            false => self.run(request, patience),
        };

        let silence = |cause: &dyn std::fmt::Display| Refusal {
            status: 0,
            code: String::new(),
            message: format!("{origin} does not answer: {cause}"),
        };
        let (head, body) = sent.map_err(|cause| silence(&cause))?.into_parts();
        let mut answer = Answer { status: head.status.as_u16(), headers: head.headers, body: Vec::new() };
        let read = body.into_reader().take(xml::MOST_BYTES as u64 + 1).read_to_end(&mut answer.body);
        read.map_err(|cause| silence(&cause))?;
        if answer.status < 300 {
            return Ok(answer);
        }
        let error = Element::parse(&answer.body, "Error").unwrap_or_default();
        let said = |name| error.get(name).unwrap_or_default().chars().take(200).collect::<String>();
        let words = format!("{} {} {}", answer.status, said("Code"), said("Message"));
        let message = format!("{origin} answers {}", words.trim_end_matches([' ', '.']));
        Err(Refusal { status: answer.status, code: said("Code"), message })
    }
}
