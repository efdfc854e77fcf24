//! What S3 keeps among a bucket's settings, parsed once for each change to them.

use crate::acl::Acl;
use crate::cors::Cors;
use crate::error::{Code, Result};
use crate::policy::Policy;
use crate::xml::{Element, Xml};
use std::rc::Rc;
use varve_bucket::{Bucket, Description, Settings};

pub const ACL: &str = "s3.acl";
pub const CORS: &str = "s3.cors";
pub const LIFECYCLE: &str = "s3.lifecycle";
pub const OWNERSHIP: &str = "s3.ownership";
pub const POLICY: &str = "s3.policy";
pub const PUBLIC_ACCESS: &str = "s3.public-access";
pub const TAGS: &str = "s3.tags";

#[derive(Clone, Copy, Default)]
pub struct PublicAccess {
    pub block_acls: bool,
    pub ignore_acls: bool,
    pub block_policy: bool,
    pub restrict: bool,
}

impl PublicAccess {
    const ROOT: &str = "PublicAccessBlockConfiguration";
    const NAMES: [&str; 4] =
        ["BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"];

    pub fn parse(document: &[u8]) -> Result<Self> {
        let root = Element::parse(document, Self::ROOT)?;
        root.only(&Self::NAMES)?;
        let flag = |n: usize| root.flag(Self::NAMES[n]).map(|flag| flag == Some(true));
        Ok(Self { block_acls: flag(0)?, ignore_acls: flag(1)?, block_policy: flag(2)?, restrict: flag(3)? })
    }

    pub fn to_xml(self) -> String {
        let mut xml = Xml::new(Self::ROOT);
        for (name, flag) in
            Self::NAMES.into_iter().zip([self.block_acls, self.ignore_acls, self.block_policy, self.restrict])
        {
            xml.flag(name, flag);
        }
        xml.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    Writer,
    Preferred,
    /// The bucket's owner owns every object, and ACLs count for nothing.
    Enforced,
}

impl Ownership {
    pub fn parse(name: &[u8]) -> Option<Self> {
        match name {
            b"ObjectWriter" => Some(Self::Writer),
            b"BucketOwnerPreferred" => Some(Self::Preferred),
            b"BucketOwnerEnforced" => Some(Self::Enforced),
            _ => None,
        }
    }
}

pub struct Rules {
    pub acl: Acl,
    /// An error if it is stored but not understood. Its denials are then unknown.
    pub policy: Option<Result<Policy>>,
    pub cors: Option<Cors>,
    pub public_access: PublicAccess,
    pub ownership: Ownership,
}

impl Rules {
    pub fn of(bucket: &Bucket) -> Rc<Self> {
        bucket.parsed(|settings| Self::parse(settings, bucket.tenant()))
    }

    pub fn parse(settings: &Settings, tenant: &str) -> Self {
        let document = |name| settings.documents.get(name).map(Vec::as_slice);
        Self {
            acl: Acl::decode(document(ACL).unwrap_or_default(), tenant),
            policy: document(POLICY).map(Policy::parse),
            cors: document(CORS).and_then(|text| Cors::parse(text).ok()),
            public_access: document(PUBLIC_ACCESS)
                .and_then(|text| PublicAccess::parse(text).ok())
                .unwrap_or_default(),
            ownership: document(OWNERSHIP).and_then(Ownership::parse).unwrap_or(Ownership::Writer),
        }
    }

    pub fn has_public_policy(&self) -> bool {
        matches!(&self.policy, Some(Ok(policy)) if policy.is_public())
    }

    pub fn owner<'a>(&self, bucket: &'a Bucket, object: &'a Description) -> &'a str {
        if self.ownership == Ownership::Enforced || object.owner.is_empty() {
            bucket.tenant()
        } else {
            &object.owner
        }
    }

    /// Whether `acl` may be set on the bucket or on one of its objects.
    pub fn admit(&self, acl: &Acl) -> Result<()> {
        if self.ownership == Ownership::Enforced {
            return Code::AccessControlListNotSupported.fail("The bucket does not allow ACLs.");
        }
        if self.public_access.block_acls && acl.is_public() {
            return Code::AccessDenied.fail("The bucket blocks public ACLs.");
        }
        Ok(())
    }
}
