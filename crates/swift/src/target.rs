//! What a request's URL names.

use http::StatusCode;

use crate::reply::{Result, bad, refuse};
use crate::text::{is_true, unquote};

/// What every account's path starts with.
pub const ACCOUNTS: &str = "/v1/AUTH_";

#[derive(Debug, PartialEq)]
pub struct Target {
    /// Without `AUTH_`.
    pub account: String,
    pub container: Option<String>,
    pub object: Option<String>,
}

impl Target {
    /// As in Swift, the path is decoded before it is split.
    pub fn parse(path: &str) -> Result<Self> {
        let path = unquote(path)?;
        let mut parts = path.strip_prefix(ACCOUNTS).unwrap_or_default().splitn(3, '/');
        let mut next = || parts.next().filter(|part| !part.is_empty()).map(str::to_owned);
        match (next(), next(), next()) {
            (Some(account), container, object) if container.is_some() || object.is_none() => {
                Ok(Self { account, container, object })
            }
            _ => Err(bad("A path is /v1/AUTH_TENANT[/CONTAINER[/OBJECT]].")),
        }
    }

    pub fn methods(&self) -> &'static str {
        match (&self.container, &self.object) {
            (None, _) => "GET, HEAD, POST, OPTIONS",
            (_, None) => "GET, HEAD, PUT, POST, DELETE, OPTIONS",
            _ => "GET, HEAD, PUT, POST, COPY, DELETE, OPTIONS",
        }
    }
}

/// Splits `[/]CONTAINER/OBJECT`.
pub fn split_path(path: &str) -> Option<(&str, &str)> {
    path.trim_start_matches('/').split_once('/').filter(|(_, object)| !object.is_empty())
}

/// The container and object that a copy's header names.
pub fn copy_path(header: &str) -> Result<(String, String)> {
    let malformed = || refuse(StatusCode::PRECONDITION_FAILED, "A copy names an object as CONTAINER/OBJECT.");
    let path = unquote(header)?;
    split_path(&path)
        .map(|(container, object)| (container.to_owned(), object.to_owned()))
        .ok_or_else(malformed)
}

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(query: Option<&str>) -> Result<Self> {
        let decode = |text: &str| unquote(&text.replace('+', " ")).map_err(|refusal| bad(refusal.message));
        let pairs = query.unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is_on(&self, name: &str) -> bool {
        is_true(self.get(name))
    }

    /// Whether it asks for `action` on a large object's manifest, not on its content.
    pub fn manifest(&self, action: &str) -> bool {
        self.get("multipart-manifest") == Some(action)
    }
}
