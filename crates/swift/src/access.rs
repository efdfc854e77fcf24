//! What a caller may do.
//!
//! Invariants: nothing widens a narrowed key, and no container is served whose S3 policy has a
//! `Deny`. Only an account's own users learn whether a container exists.

use std::rc::Rc;

use http::StatusCode;
use http::request::Parts;
use varve_bucket::{Bucket, Fault, Gate};

use crate::Swift;
use crate::auth::{Caller, acl};
use crate::container::{READ_ACL, WRITE_ACL};
use crate::reply::{Refusal, Result, refuse};
use crate::target::{Query, Target};
use crate::text::header;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Read,
    List,
    Write,
    /// To change or delete the container itself, which no ACL grants.
    Manage,
}

/// A request whose caller is known.
pub struct Call<'a> {
    pub swift: &'a Swift,
    pub head: Parts,
    pub query: Query,
    pub caller: Rc<Caller>,
    /// The tenant that the path names.
    pub account: String,
}

impl<'a> Call<'a> {
    pub fn new(swift: &'a Swift, head: Parts, target: &Target, query: Query, caller: Caller) -> Self {
        let account = caller.resolve(&target.account).to_owned();
        Self { swift, head, query, caller: Rc::new(caller), account }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head.headers, name)
    }

    pub fn now_unix(&self) -> u64 {
        self.swift.buckets.now_ms() / 1000
    }

    pub fn is_owner(&self) -> bool {
        self.caller.tenant() == Some(&self.account)
    }

    /// Whether it may see and set what gives others access: ACLs, and keys for temporary URLs.
    pub fn is_trusted(&self) -> bool {
        self.is_owner() && !self.caller.is_narrowed()
    }

    pub fn denial(&self) -> Refusal {
        match self.caller.tenant() {
            Some(_) => refuse(StatusCode::FORBIDDEN, "Access was denied to this resource."),
            None => refuse(StatusCode::UNAUTHORIZED, "This resource needs a token."),
        }
    }

    pub async fn open(&self, container: &str, need: Need) -> Result<Bucket> {
        self.open_in(&self.account, container, need).await
    }

    pub async fn open_in(&self, account: &str, container: &str, need: Need) -> Result<Bucket> {
        let name = container.split_once('@').map_or(container, |(name, _)| name);
        // What is granted on a container is not granted on its snapshots.
        let is_owner = self.caller.tenant() == Some(account);
        if !self.caller.reaches(name, need.writes()) || (name != container && !is_owner) {
            return Err(self.denial());
        }
        let bucket = match self.swift.buckets.get(container).await {
            Ok(bucket) if bucket.tenant() == account => bucket,
            Ok(_) | Err(Fault::NoBucket) if is_inside(&self.caller, account, name) => {
                return Err(Fault::NoBucket.into());
            }
            Ok(_) | Err(Fault::NoBucket) => return Err(self.denial()),
            Err(fault) => return Err(fault.into()),
        };
        if is_owner && bucket.settings().policy_denies {
            let why = "The bucket's S3 policy has a Deny, so it is served only over S3.";
            return Err(refuse(StatusCode::FORBIDDEN, why));
        }
        if !allows(&self.caller, self.header("referer"), &bucket, need) {
            return Err(self.denial());
        }
        Ok(bucket)
    }

    /// Decides which containers a large object's segments may come from.
    pub fn gate(&self) -> Gate {
        let (caller, referrer) = (self.caller.clone(), self.header("referer").map(str::to_owned));
        Rc::new(move |bucket, lists| {
            allows(&caller, referrer.as_deref(), bucket, if lists { Need::List } else { Need::Read })
        })
    }
}

impl Need {
    fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Manage)
    }
}

/// Whether the caller needs no ACL.
fn is_inside(caller: &Caller, account: &str, container: &str) -> bool {
    match caller {
        Caller::Link(link) => {
            link.account == account && link.container.as_ref().is_none_or(|own| own == container)
        }
        _ => caller.tenant() == Some(account),
    }
}

fn allows(caller: &Caller, referrer: Option<&str>, bucket: &Bucket, need: Need) -> bool {
    let settings = bucket.settings();
    if settings.policy_denies || !caller.reaches(bucket.name(), need.writes()) {
        return false;
    }
    if is_inside(caller, bucket.tenant(), bucket.name()) {
        return true;
    }
    let list =
        |name| settings.documents.get(name).and_then(|list| str::from_utf8(list).ok()).unwrap_or_default();
    let public_too = !settings.blocks_public_acls;
    match need {
        Need::Manage => false,
        Need::Write => acl::names(list(WRITE_ACL), caller, public_too),
        Need::Read | Need::List => {
            acl::names(list(READ_ACL), caller, public_too)
                || (public_too && acl::admits_referrer(list(READ_ACL), referrer, need == Need::List))
        }
    }
}
