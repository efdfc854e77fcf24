//! Operations on objects, and how they find the version that they are about.

pub mod attributes;
pub mod complete;
pub mod copy;
pub mod delete;
pub mod describe;
pub mod lock;
pub mod properties;
pub mod read;
pub mod upload;
pub mod write;

use crate::Call;
use crate::access::Ask;
use crate::error::{Code, Error, Result, denied};
use crate::text::http_time;
use std::rc::Rc;
use varve_bucket::{Bucket, Fault, Object, Opened};

/// Only those who may list a bucket learn what is not in it.
fn absent(call: &Call, bucket: &Bucket, ask: Ask, fault: Fault) -> Error {
    match fault {
        Fault::NoObject | Fault::NoVersion | Fault::Marker { .. }
            if call.require_not_denied(bucket, ask).is_err() || !call.may(bucket, Ask::absence(ask.key)) =>
        {
            denied()
        }
        Fault::Marker { modified_ms, .. } if ask.version.is_some() => {
            let error = Error {
                code: Code::MethodNotAllowed,
                message: "The version is a delete marker.".into(),
                ..fault.into()
            };
            error.with("last-modified", http_time(modified_ms)).with("allow", "DELETE")
        }
        _ => fault.into(),
    }
}

/// The version that `ask` names, if the caller may do that to it.
async fn find(call: &Call<'_>, bucket: &Bucket, ask: Ask<'_>) -> Result<Object> {
    let object = bucket.head(ask.key, ask.version).await.map_err(|fault| absent(call, bucket, ask, fault))?;
    call.require(bucket, ask.of(&object.description))?;
    Ok(object)
}

/// The same, with its parts and its data. Every read of data comes through here.
async fn open(call: &Call<'_>, bucket: &Bucket, ask: Ask<'_>) -> Result<Opened> {
    let opened = bucket.get(ask.key, ask.version).await.map_err(|fault| absent(call, bucket, ask, fault))?;
    call.require(bucket, ask.of(&opened.object.description))?;
    if opened.object.description.composed.is_none() {
        return Ok(opened);
    }
    // No ACL of a manifest speaks for its segments, and no policy is weighed for them.
    let key = call.caller.key.filter(|key| key.tenant == bucket.tenant()).ok_or_else(denied)?.clone();
    let gate =
        move |bucket: &Bucket, _| key.reaches(bucket.name(), false) && !bucket.settings().policy_denies;
    Box::pin(bucket.compose(opened, Rc::new(gate))).await?.ok_or_else(denied)
}
