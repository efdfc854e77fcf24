//! Who may do what.
//!
//! A key's narrowing comes first, then a policy's denials. After those, ownership, a policy or an
//! ACL may each allow.

use crate::Call;
use crate::acl::{Acl, Permission};
use crate::error::{Result, denied};
use crate::headers::Headers;
use crate::policy::Verdict;
use crate::rules::{Ownership, Rules};
use crate::text;
use varve_bucket::{Bucket, Description, Retention, Tag, VersionId};

/// What an action does, as far as a narrowed key is concerned.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Writes,
    /// Changes who may do what, or how the bucket behaves.
    Governs,
}

/// Who may act without a policy's leave.
#[derive(Clone, Copy)]
pub enum Holder {
    BucketOwner,
    /// The bucket's owner, and that of the object or upload.
    EitherOwner,
    /// The bucket's owner, and those whom its ACL gives this.
    BucketGrantee(Permission),
    /// The object's owner, and those whom its ACL gives this.
    ObjectGrantee(Permission),
}

/// An action, and what a policy may ask about it.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    /// As in a policy, without `s3:`.
    action: &'static str,
    effect: Effect,
    holder: Holder,
    /// Empty for an action on the bucket.
    pub key: &'a str,
    pub version: Option<VersionId>,
    /// The object as it is.
    pub object: Option<&'a Description>,
    /// What the request would set.
    pub tags: &'a [Tag],
    pub retention: Option<Retention>,
    pub legal_hold: Option<bool>,
    prefix: Option<&'a str>,
}

impl<'a> Ask<'a> {
    pub fn new(action: &'static str, effect: Effect, holder: Holder) -> Self {
        let (version, object, retention, legal_hold, prefix) = (None, None, None, None, None);
        Self { action, effect, holder, key: "", version, object, tags: &[], retention, legal_hold, prefix }
    }

    pub fn list(action: &'static str) -> Self {
        Self::new(action, Effect::Reads, Holder::BucketGrantee(Permission::Read))
    }

    pub fn put(key: &'a str) -> Self {
        Self::new("PutObject", Effect::Writes, Holder::BucketGrantee(Permission::Write)).on(key, None)
    }

    pub fn get(key: &'a str, version: Option<VersionId>) -> Self {
        Self::new("GetObject", Effect::Reads, Holder::ObjectGrantee(Permission::Read)).on(key, version)
    }

    /// Whether the caller may learn that `key` does not exist.
    pub fn absence(key: &'a str) -> Self {
        Self { prefix: Some(key), ..Self::list("ListBucket") }
    }

    /// Some actions go by another name when a version is named.
    pub fn on(self, key: &'a str, version: Option<VersionId>) -> Self {
        let (action, holder) = match self.action {
            _ if version.is_none() => (self.action, self.holder),
            "DeleteObject" => ("DeleteObjectVersion", Holder::BucketOwner),
            "DeleteObjectTagging" => ("DeleteObjectVersionTagging", self.holder),
            "GetObject" => ("GetObjectVersion", self.holder),
            "GetObjectAcl" => ("GetObjectVersionAcl", self.holder),
            "GetObjectTagging" => ("GetObjectVersionTagging", self.holder),
            "PutObjectAcl" => ("PutObjectVersionAcl", self.holder),
            "PutObjectTagging" => ("PutObjectVersionTagging", self.holder),
            other => (other, self.holder),
        };
        Self { action, holder, key, version, ..self }
    }

    pub fn of(self, object: &'a Description) -> Self {
        Self { object: Some(object), ..self }
    }
}

impl Call<'_> {
    pub fn is_narrowed(&self) -> bool {
        self.caller.key.is_some_and(|key| key.read_only || !key.buckets.is_empty())
    }

    pub fn require(&self, bucket: &Bucket, ask: Ask) -> Result<()> {
        if self.may(bucket, ask) { Ok(()) } else { Err(denied()) }
    }

    pub fn may(&self, bucket: &Bucket, ask: Ask) -> bool {
        let (rules, tenant) = (Rules::of(bucket), self.caller.tenant());
        let verdict = self.verdict(bucket, &rules, &ask);
        let owns_bucket = tenant == Some(bucket.tenant());
        let owner = ask.object.map_or(bucket.tenant(), |object| rules.owner(bucket, object));
        let granted = |acl: &Acl, permission| {
            rules.ownership != Ownership::Enforced
                && acl.grants(permission, tenant, rules.public_access.ignore_acls)
        };
        let by_policy =
            verdict == Verdict::Allow && !(rules.public_access.restrict && rules.has_public_policy());
        match ask.holder {
            _ if verdict == Verdict::Deny => false,
            Holder::BucketOwner => owns_bucket || by_policy,
            Holder::EitherOwner => owns_bucket || tenant == Some(owner) || by_policy,
            Holder::BucketGrantee(permission) => owns_bucket || by_policy || granted(&rules.acl, permission),
            // A bucket's policy cannot give away what belongs to another tenant.
            Holder::ObjectGrantee(permission) => {
                tenant == Some(owner)
                    || (by_policy && owner == bucket.tenant())
                    || ask.object.is_some_and(|object| granted(&Acl::decode(&object.acl, owner), permission))
            }
        }
    }

    /// For what comes along with a put: it needs no leave of its own, but can be forbidden.
    pub fn require_not_denied(&self, bucket: &Bucket, ask: Ask) -> Result<()> {
        if self.verdict(bucket, &Rules::of(bucket), &ask) == Verdict::Deny { Err(denied()) } else { Ok(()) }
    }

    fn verdict(&self, bucket: &Bucket, rules: &Rules, ask: &Ask) -> Verdict {
        let reaches =
            self.caller.key.is_none_or(|key| key.reaches(bucket.name(), ask.effect != Effect::Reads));
        if !reaches || (ask.effect == Effect::Governs && self.is_narrowed()) {
            return Verdict::Deny;
        }
        let tenant = self.caller.tenant();
        match &rules.policy {
            None => Verdict::Silent,
            // An owner cannot lock itself out of the policy.
            Some(_) if ask.action.ends_with("BucketPolicy") && tenant == Some(bucket.tenant()) => {
                Verdict::Silent
            }
            Some(Err(_)) => Verdict::Deny,
            Some(Ok(policy)) => {
                let slash = if ask.key.is_empty() { "" } else { "/" };
                let resource = ["arn:aws:s3:::", bucket.name(), slash, ask.key].concat();
                policy.judge(tenant, ask.action, &resource, &|name| match name {
                    "s3:requestobjecttagkeys" => ask.tags.iter().map(|tag| tag.key.clone()).collect(),
                    _ => self.fact(bucket, ask, name).into_iter().collect(),
                })
            }
        }
    }

    fn fact(&self, bucket: &Bucket, ask: &Ask, name: &str) -> Option<String> {
        let (tenant, header) = (self.caller.tenant(), |name| self.headers.text(name));
        let tag = |tags: &[Tag], key| Some(tags.iter().find(|tag| tag.key == key)?.value.clone());
        Some(match name {
            "aws:currenttime" => text::iso_time(self.now_ms),
            "aws:epochtime" => (self.now_ms / 1000).to_string(),
            "aws:principalaccount" | "aws:userid" => tenant.unwrap_or("anonymous").into(),
            "aws:principalarn" => format!("arn:aws:iam::{}:root", tenant?),
            "aws:principalisawsservice" => tenant.and(Some("false"))?.into(),
            "aws:principaltype" => if tenant.is_some() { "Account" } else { "Anonymous" }.into(),
            "aws:referer" => header("referer")?.into(),
            "aws:requestedregion" => self.s3.config.region.clone(),
            "aws:resourceaccount" | "s3:resourceaccount" => bucket.tenant().into(),
            "aws:securetransport" => self.is_secure().to_string(),
            "aws:sourceip" => self.connection.peer.ip().to_canonical().to_string(),
            "aws:useragent" => header("user-agent")?.into(),
            "s3:authtype" => tenant.and(Some(self.caller.carrier))?.into(),
            "s3:signatureversion" => tenant.and(Some(self.caller.scheme))?.into(),
            "s3:signatureage" => self.now_ms.saturating_sub(self.caller.signed_unix? * 1000).to_string(),
            "s3:prefix" if ask.prefix.is_some() => ask.prefix?.into(),
            "s3:prefix" | "s3:delimiter" | "s3:max-keys" if self.key.is_empty() => {
                self.query.get(&name[3..])?.into()
            }
            "s3:if-match" | "s3:if-none-match" => header(&name[3..])?.into(),
            "s3:versionid" => ask.version?.to_string(),
            "s3:objectcreationoperation" => {
                let is_step =
                    self.query.has("uploads") || (self.query.has("uploadId") && self.method == "PUT");
                (ask.action == "PutObject" && !is_step).to_string()
            }
            "s3:object-lock-legal-hold" => crate::object::lock::hold_name(ask.legal_hold?).into(),
            "s3:object-lock-mode" => crate::object::lock::mode_name(ask.retention?.compliance).into(),
            "s3:object-lock-retain-until-date" => text::iso_time(ask.retention?.until_ms),
            "s3:object-lock-remaining-retention-days" => {
                ask.retention?.until_ms.saturating_sub(self.now_ms).div_ceil(86_400_000).to_string()
            }
            // The source has many spellings, and a condition must see through them all.
            "s3:x-amz-copy-source" => text::decode_path(header(&name[3..])?)?.trim_start_matches('/').into(),
            _ if name.starts_with("s3:x-amz-") => header(&name[3..])?.into(),
            _ => match name.split_once('/')? {
                ("s3:existingobjecttag", key) => tag(&ask.object?.tags, key)?,
                ("s3:requestobjecttag", key) => tag(ask.tags, key)?,
                _ => return None,
            },
        })
    }
}
