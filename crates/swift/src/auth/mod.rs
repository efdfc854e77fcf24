//! Who a request comes from.

pub mod acl;
pub mod credential;
mod keystone;
pub mod tempauth;
pub mod tempurl;

use http::StatusCode;
use http::request::Parts;
use varve_cluster::KeyRecord;

use crate::Swift;
use crate::reply::{Result, refuse};
use crate::target::{Query, Target};
use crate::text::header;
use keystone::Member;
pub use keystone::{Keystone, KeystoneConfig};

pub enum Caller {
    Anonymous,
    Key(KeyRecord),
    /// Of a Keystone project, with an accepted role.
    Member(Member),
    /// The holder of a temporary URL that fits the request.
    Link(tempurl::Link),
}

impl Caller {
    /// The tenant whose user it is.
    pub fn tenant(&self) -> Option<&str> {
        match self {
            Self::Key(key) => Some(&key.tenant),
            Self::Member(member) => Some(&member.tenant),
            Self::Anonymous | Self::Link(_) => None,
        }
    }

    /// The tenant that an account's name stands for. Keystone's catalog can name one only by its
    /// project's id.
    pub fn resolve<'a>(&'a self, account: &'a str) -> &'a str {
        match self {
            Self::Member(member) if member.project_id == account => &member.tenant,
            _ => account,
        }
    }

    pub fn is_narrowed(&self) -> bool {
        matches!(self, Self::Key(key) if key.read_only || !key.buckets.is_empty())
    }

    pub fn reaches(&self, bucket: &str, writes: bool) -> bool {
        !matches!(self, Self::Key(key) if !key.reaches(bucket, writes))
    }
}

pub async fn identify(swift: &Swift, head: &Parts, target: &Target, query: &Query) -> Result<Caller> {
    if query.has("temp_url_sig") || query.has("temp_url_expires") {
        return tempurl::verify(&swift.buckets, head, target, query).await.map(Caller::Link);
    }
    let token = header(&head.headers, "x-auth-token").or_else(|| header(&head.headers, "x-storage-token"));
    let Some(token) = token.filter(|token| !token.is_empty()) else { return Ok(Caller::Anonymous) };
    let (map, now_unix) = (swift.buckets.map(), swift.buckets.now_ms() / 1000);
    match &swift.config.keystone {
        Some(keystone) if !token.starts_with(tempauth::TOKEN_START) => {
            let member = keystone.validate(token, now_unix).await?;
            if !map.has_tenant(&member.tenant) {
                return Err(refuse(StatusCode::FORBIDDEN, "No tenant has the name of the token's project."));
            }
            Ok(Caller::Member(member))
        }
        _ => tempauth::verify(&map, token, now_unix).cloned().map(Caller::Key).ok_or_else(invalid_token),
    }
}

fn invalid_token() -> crate::reply::Refusal {
    refuse(StatusCode::UNAUTHORIZED, "The token is not valid, or has expired.")
}
