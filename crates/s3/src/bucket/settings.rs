//! Showing, setting and removing a bucket's settings.

use super::{FIRST_REGION, lifecycle};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::acl::Permission;
use crate::cors::Cors;
use crate::error::{Code, Error, Result, unsupported};
use crate::object::lock::{mode_name, parse_mode};
use crate::object::properties::requested_acl;
use crate::policy::Policy;
use crate::rules::{self, Ownership, PublicAccess, Rules};
use crate::xml::{Element, Xml, malformed};
use crate::{body, reply, tags};
use varve_bucket::{Bucket, DefaultRetention, Settings, Versioning};
use varve_web::{RequestBody, Response};

const MAX_RETENTION_YEARS: i64 = 100;

fn not_allowed() -> Error {
    Code::MethodNotAllowed.because("The method is not allowed against this resource.")
}

pub fn acl_in_the_way() -> Error {
    Code::InvalidBucketAclWithObjectOwnership
        .because("With BucketOwnerEnforced, a bucket's ACL may name only its owner.")
}

/// The actions that read and change a setting.
fn actions(subresource: &str) -> Result<(&'static str, Option<&'static str>)> {
    Ok(match subresource {
        "acl" => ("GetBucketAcl", Some("PutBucketAcl")),
        "cors" => ("GetBucketCORS", Some("PutBucketCORS")),
        "lifecycle" => ("GetLifecycleConfiguration", Some("PutLifecycleConfiguration")),
        "location" => ("GetBucketLocation", None),
        "object-lock" => ("GetBucketObjectLockConfiguration", Some("PutBucketObjectLockConfiguration")),
        "ownershipControls" => ("GetBucketOwnershipControls", Some("PutBucketOwnershipControls")),
        "policy" => ("GetBucketPolicy", Some("PutBucketPolicy")),
        "policyStatus" => ("GetBucketPolicyStatus", None),
        "publicAccessBlock" => ("GetBucketPublicAccessBlock", Some("PutBucketPublicAccessBlock")),
        "tagging" => ("GetBucketTagging", Some("PutBucketTagging")),
        "versioning" => ("GetBucketVersioning", Some("PutBucketVersioning")),
        _ => return Err(not_allowed()),
    })
}

/// For a setting that can be absent: the name of its document, and the code that says so.
fn optional(subresource: &str) -> Result<(&'static str, Code)> {
    Ok(match subresource {
        "cors" => (rules::CORS, Code::NoSuchCORSConfiguration),
        "lifecycle" => (rules::LIFECYCLE, Code::NoSuchLifecycleConfiguration),
        "ownershipControls" => (rules::OWNERSHIP, Code::OwnershipControlsNotFoundError),
        "policy" => (rules::POLICY, Code::NoSuchBucketPolicy),
        "publicAccessBlock" => (rules::PUBLIC_ACCESS, Code::NoSuchPublicAccessBlockConfiguration),
        "tagging" => (rules::TAGS, Code::NoSuchTagSet),
        _ => return Err(not_allowed()),
    })
}

fn holder(subresource: &str, permission: Permission) -> Holder {
    if subresource == "acl" { Holder::BucketGrantee(permission) } else { Holder::BucketOwner }
}

pub fn get(call: &Call, bucket: &Bucket, subresource: &str) -> Result<Response> {
    call.require(
        bucket,
        Ask::new(actions(subresource)?.0, Effect::Reads, holder(subresource, Permission::ReadAcp)),
    )?;
    let (settings, rules) = (bucket.settings(), Rules::of(bucket));
    Ok(reply::xml(match subresource {
        "acl" => rules.acl.to_xml(bucket.tenant()),
        "location" => {
            let region = &call.s3.config.region;
            Xml::new("LocationConstraint").content(if region == FIRST_REGION { "" } else { region }).finish()
        }
        "object-lock" => lock_to_xml(settings)?,
        "policyStatus" => {
            let by_acl = rules.acl.is_public() && !rules.public_access.ignore_acls;
            Xml::new("PolicyStatus").flag("IsPublic", by_acl || rules.has_public_policy()).finish()
        }
        "versioning" => {
            let status = match settings.versioning() {
                Versioning::Off => None,
                Versioning::Enabled => Some("Enabled"),
                Versioning::Suspended => Some("Suspended"),
            };
            Xml::new("VersioningConfiguration").maybe("Status", status).finish()
        }
        _ => {
            let (name, absent) = optional(subresource)?;
            let stored = settings
                .documents
                .get(name)
                .ok_or_else(|| absent.because("The bucket has no such configuration."))?;
            let text = || String::from_utf8_lossy(stored);
            match name {
                rules::POLICY => return Ok(reply::document(200, "application/json", stored.clone())),
                rules::LIFECYCLE => lifecycle::to_xml(&settings.lifecycle, stored),
                rules::OWNERSHIP => {
                    Xml::new("OwnershipControls").open("Rule").text("ObjectOwnership", &text()).finish()
                }
                _ => text().into(),
            }
        }
    }))
}

pub async fn put(call: &Call<'_>, bucket: &Bucket, subresource: &str, body: RequestBody) -> Result<Response> {
    let action = actions(subresource)?.1.ok_or_else(not_allowed)?;
    call.require(bucket, Ask::new(action, Effect::Governs, holder(subresource, Permission::WriteAcp)))?;
    let document = body::document(call, body).await?;
    configure(bucket, &|settings| set(call, bucket.tenant(), subresource, &document, settings)).await?;
    Ok(reply::empty(if matches!(subresource, "policy" | "tagging") { 204 } else { 200 }))
}

pub async fn delete(call: &Call<'_>, bucket: &Bucket, subresource: &str) -> Result<Response> {
    let (name, _) = optional(subresource)?;
    let action = if name == rules::POLICY { Some("DeleteBucketPolicy") } else { actions(subresource)?.1 };
    call.require(bucket, Ask::new(action.ok_or_else(not_allowed)?, Effect::Governs, Holder::BucketOwner))?;
    let edit = |settings: &mut Settings| {
        settings.documents.remove(name);
        if name == rules::LIFECYCLE {
            settings.lifecycle.clear();
        }
        Ok(())
    };
    configure(bucket, &edit).await?;
    Ok(reply::empty(204))
}

/// Also brings up to date what Swift is told of these settings.
async fn configure(bucket: &Bucket, edit: &dyn Fn(&mut Settings) -> Result<()>) -> Result<()> {
    let edit = |settings: &mut Settings| {
        edit(settings)?;
        let Rules { public_access, policy, .. } = Rules::parse(settings, bucket.tenant());
        settings.blocks_public_acls = public_access.block_acls || public_access.ignore_acls;
        settings.policy_denies = policy.is_some_and(|policy| policy.as_ref().map_or(true, Policy::denies));
        Ok(())
    };
    bucket.configure(edit).await
}

fn set(call: &Call, tenant: &str, subresource: &str, document: &[u8], settings: &mut Settings) -> Result<()> {
    let rules = Rules::parse(settings, tenant);
    let (name, stored) = match subresource {
        "versioning" => return set_versioning(document, settings),
        "object-lock" => return set_lock(document, settings),
        "acl" => {
            let acl = requested_acl(call, document, tenant, tenant)?;
            rules.admit(&acl)?;
            (rules::ACL, acl.encode(tenant))
        }
        "cors" => (rules::CORS, Cors::parse(document)?.to_xml().into()),
        "lifecycle" => {
            let forms;
            (settings.lifecycle, forms) = lifecycle::parse(document)?;
            (rules::LIFECYCLE, forms)
        }
        "ownershipControls" => {
            let root = Element::parse(document, "OwnershipControls")?;
            let name = root.child("Rule").ok_or_else(malformed)?.need("ObjectOwnership")?.as_bytes();
            if Ownership::parse(name).ok_or_else(malformed)? == Ownership::Enforced
                && !rules.acl.names_only(tenant)
            {
                return Err(acl_in_the_way());
            }
            (rules::OWNERSHIP, name.into())
        }
        "policy" => {
            if Policy::parse(document)?.is_public() && rules.public_access.block_policy {
                return Code::AccessDenied.fail("The bucket blocks public policies.");
            }
            (rules::POLICY, document.into())
        }
        "publicAccessBlock" => (rules::PUBLIC_ACCESS, PublicAccess::parse(document)?.to_xml().into()),
        "tagging" => {
            let tags = tags::from_xml(document, tags::MAX_BUCKET_TAGS)?;
            (rules::TAGS, if tags.is_empty() { Vec::new() } else { tags::to_xml(&tags).into() })
        }
        _ => return Err(not_allowed()),
    };
    settings.documents.remove(name);
    settings.documents.extend((!stored.is_empty()).then(|| (name.into(), stored)));
    Ok(())
}

fn set_versioning(document: &[u8], settings: &mut Settings) -> Result<()> {
    let root = Element::parse(document, "VersioningConfiguration")?;
    if root.only(&["Status", "MfaDelete"])?.get("MfaDelete").is_some_and(|status| status != "Disabled") {
        return Err(unsupported("MFA delete"));
    }
    settings.set_versioning(match root.get("Status") {
        Some("Enabled") => Versioning::Enabled,
        Some("Suspended") if settings.object_lock => {
            return Code::InvalidBucketState
                .fail("Versioning cannot be suspended in a bucket with object lock.");
        }
        Some("Suspended") => Versioning::Suspended,
        Some(_) => return Err(malformed()),
        None => {
            return Code::IllegalVersioningConfigurationException.fail("The configuration needs a Status.");
        }
    });
    Ok(())
}

fn set_lock(document: &[u8], settings: &mut Settings) -> Result<()> {
    let root = Element::parse(document, "ObjectLockConfiguration")?;
    if root.only(&["ObjectLockEnabled", "Rule"])?.need("ObjectLockEnabled")? != "Enabled" {
        return Err(malformed());
    }
    settings.default_retention = root.child("Rule").map(default_retention).transpose()?;
    if settings.versioning() != Versioning::Enabled {
        return Code::InvalidBucketState.fail("Object lock needs versioning to be enabled.");
    }
    settings.object_lock = true;
    Ok(())
}

fn default_retention(rule: &Element) -> Result<DefaultRetention> {
    let retention = rule.child("DefaultRetention").ok_or_else(malformed)?.only(&["Mode", "Days", "Years"])?;
    let compliance = parse_mode(retention.need("Mode")?).ok_or_else(malformed)?;
    let (days, years) = match (retention.integer("Days")?, retention.integer("Years")?) {
        (Some(days), None) if (1..=365 * MAX_RETENTION_YEARS).contains(&days) => (days as u32, 0),
        (None, Some(years @ 1..=MAX_RETENTION_YEARS)) => (0, years as u32),
        (Some(_), Some(_)) | (None, None) => return Err(malformed()),
        _ => return Code::InvalidRetentionPeriod.fail("A default retention lasts from a day to 100 years."),
    };
    Ok(DefaultRetention { compliance, days, years })
}

fn lock_to_xml(settings: &Settings) -> Result<String> {
    if !settings.object_lock {
        return Code::ObjectLockConfigurationNotFoundError.fail("The bucket has no object lock.");
    }
    let mut xml = Xml::new("ObjectLockConfiguration");
    xml.text("ObjectLockEnabled", "Enabled");
    if let Some(DefaultRetention { compliance, days, years }) = settings.default_retention {
        xml.open("Rule").open("DefaultRetention").text("Mode", mode_name(compliance));
        xml.number(if days > 0 { "Days" } else { "Years" }, days.max(years).into());
    }
    Ok(xml.finish())
}
