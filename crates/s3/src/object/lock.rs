//! Retention and legal holds. The bucket enforces them on deletion; here they are set and shown.

use super::properties::{change, show};
use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::error::{Code, Error, Result};
use crate::headers::Headers;
use crate::xml::{Element, Xml, malformed};
use crate::{body, text};
use varve_bucket::{Bucket, Description, Fault, Retention, VersionId};
use varve_web::{RequestBody, Response};

pub const MODE: &str = "x-amz-object-lock-mode";
pub const UNTIL: &str = "x-amz-object-lock-retain-until-date";
pub const HOLD: &str = "x-amz-object-lock-legal-hold";

pub fn mode_name(compliance: bool) -> &'static str {
    if compliance { "COMPLIANCE" } else { "GOVERNANCE" }
}

pub fn hold_name(hold: bool) -> &'static str {
    if hold { "ON" } else { "OFF" }
}

/// Whether it is compliance.
pub fn parse_mode(name: &str) -> Option<bool> {
    [false, true].into_iter().find(|&compliance| mode_name(compliance) == name)
}

fn parse_hold(name: &str) -> Option<bool> {
    [false, true].into_iter().find(|&hold| hold_name(hold) == name)
}

/// `bad` answers a mode or a date that is malformed, or that lacks the other.
fn parse_retention(
    mode: Option<&str>,
    until: Option<&str>,
    now_ms: u64,
    bad: fn() -> Error,
) -> Result<Option<Retention>> {
    if mode.is_none() && until.is_none() {
        return Ok(None);
    }
    let (compliance, until_ms) =
        mode.and_then(parse_mode).zip(until.and_then(text::from_iso_time)).ok_or_else(bad)?;
    if until_ms <= now_ms {
        return Code::InvalidArgument.fail("The retain-until date must be in the future.");
    }
    Ok(Some(Retention { compliance, until_ms }))
}

pub fn from_headers(call: &Call) -> Result<(Option<Retention>, Option<bool>)> {
    let bad = || {
        Code::InvalidArgument
            .because("An object lock header is malformed, or a mode or a date lacks the other.")
    };
    let retention = parse_retention(call.headers.text(MODE), call.headers.text(UNTIL), call.now_ms, bad)?;
    Ok((retention, call.headers.text(HOLD).map(|name| parse_hold(name).ok_or_else(bad)).transpose()?))
}

pub fn require_enabled(bucket: &Bucket) -> Result<()> {
    if bucket.settings().object_lock {
        Ok(())
    } else {
        Code::InvalidRequest.fail("Bucket is missing Object Lock Configuration")
    }
}

/// Whether the request asks to bypass governance, and may.
pub fn bypasses(call: &Call, bucket: &Bucket, key: &str, version: Option<VersionId>) -> Result<bool> {
    let ask = Ask::new("BypassGovernanceRetention", Effect::Governs, Holder::BucketOwner).on(key, version);
    Ok(call.headers.flag("x-amz-bypass-governance-retention")? && call.may(bucket, ask))
}

fn unset() -> Error {
    Code::NoSuchObjectLockConfiguration.because("The object has no such lock.")
}

pub async fn get_retention(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let write = |object: &Description| {
        require_enabled(bucket)?;
        let Retention { compliance, until_ms } = object.retention.ok_or_else(unset)?;
        Ok(Xml::new("Retention")
            .text("Mode", mode_name(compliance))
            .time("RetainUntilDate", until_ms)
            .finish())
    };
    show(call, bucket, "GetObjectRetention", Holder::BucketOwner, &write).await
}

pub async fn put_retention(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    require_enabled(bucket)?;
    let document = body::document(call, body).await?;
    let root = Element::parse(&document, "Retention")?;
    root.only(&["Mode", "RetainUntilDate"])?;
    let new = parse_retention(root.get("Mode"), root.get("RetainUntilDate"), call.now_ms, malformed)?;
    let bypass = bypasses(call, bucket, call.key, call.query.version()?)?;
    let mut ask = Ask::new("PutObjectRetention", Effect::Writes, Holder::BucketOwner);
    ask.retention = new;
    let edit = |object: &mut Description| {
        if let Some(old) = object.retention.filter(|old| call.now_ms < old.until_ms) {
            let extends =
                new.is_some_and(|new| new.compliance == old.compliance && new.until_ms >= old.until_ms);
            if !extends && (old.compliance || !bypass) {
                return Err(Fault::Locked.into());
            }
        }
        object.retention = new;
        Ok(())
    };
    change(call, bucket, ask, &edit).await
}

pub async fn get_hold(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let write = |object: &Description| {
        require_enabled(bucket)?;
        Ok(Xml::new("LegalHold").text("Status", hold_name(object.legal_hold.ok_or_else(unset)?)).finish())
    };
    show(call, bucket, "GetObjectLegalHold", Holder::BucketOwner, &write).await
}

pub async fn put_hold(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    require_enabled(bucket)?;
    let document = body::document(call, body).await?;
    let hold = parse_hold(Element::parse(&document, "LegalHold")?.need("Status")?).ok_or_else(malformed)?;
    // Lifting a hold takes a protection away, which a narrowed key may not.
    let mut ask = Ask::new(
        "PutObjectLegalHold",
        if hold { Effect::Writes } else { Effect::Governs },
        Holder::BucketOwner,
    );
    ask.legal_hold = Some(hold);
    let edit = |object: &mut Description| {
        object.legal_hold = Some(hold);
        Ok(())
    };
    change(call, bucket, ask, &edit).await
}
