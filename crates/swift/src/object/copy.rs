//! Copies on the server: COPY, and PUT with `X-Copy-From`.

use http::StatusCode;
use varve_bucket::{Description, Fault};
use varve_web::RequestBody;
use varve_web::conditions::{Conditions, Verdict, format_date};

use super::read::View;
use super::write::{Destination, Upload};
use super::{content_type, describe, is_static, manifest};
use crate::access::{Call, Need};
use crate::reply::{Answer, Reply, Result, bad, refuse};
use crate::target::copy_path;
use crate::text::{is_true, quote, unquote};

/// An account, a container and an object.
type Place<'a> = (&'a str, &'a str, &'a str);

pub async fn copy_to(call: &Call<'_>, container: &str, name: &str, body: &RequestBody) -> Answer {
    let account = other_account(call, "destination-account")?;
    let to = copy_path(call.header("destination").unwrap_or_default())?;
    copy(call, (&call.account, container, name), (&account, &to.0, &to.1), body).await
}

pub async fn copy_from(
    call: &Call<'_>,
    source: &str,
    container: &str,
    name: &str,
    body: &RequestBody,
) -> Answer {
    let (account, from) = (other_account(call, "x-copy-from-account")?, copy_path(source)?);
    copy(call, (&account, &from.0, &from.1), (&call.account, container, name), body).await
}

fn other_account(call: &Call, header: &str) -> Result<String> {
    let Some(account) = call.header(header).filter(|name| !name.is_empty()) else {
        return Ok(call.account.clone());
    };
    match unquote(account)?.strip_prefix("AUTH_") {
        Some(account) => Ok(call.caller.resolve(account).to_owned()),
        None => Err(refuse(StatusCode::PRECONDITION_FAILED, "An account's name is AUTH_TENANT.")),
    }
}

async fn copy(call: &Call<'_>, from: Place<'_>, to: Place<'_>, body: &RequestBody) -> Answer {
    if body.remaining_bytes().is_some_and(|bytes| bytes > 0) {
        return Err(bad("Copy requests require a zero byte body"));
    }
    if call.query.manifest("put") {
        return Err(bad("A manifest is copied with ?multipart-manifest=get."));
    }
    let destination = Destination::open(call, to.0, to.1, to.2).await?;
    let view = View::open(call, &call.open_in(from.0, from.1, Need::Read).await?, from.2).await?;
    // `If-None-Match` is about the destination.
    let conditions = Conditions { if_none_match: None, ..Conditions::of(&call.head.headers) };
    if conditions.check(&view.etag, view.modified_unix()) != Verdict::Proceed {
        return Err(Fault::Precondition.into());
    }
    let source = &view.object.description;
    let mut description =
        Description { content_type: content_type(source).to_vec(), ..Description::default() };
    if !is_true(call.header("x-fresh-metadata")) {
        (description.metadata, description.headers) = (source.metadata.clone(), source.headers.clone());
        description.delete_at_unix = source.delete_at_unix;
    }
    description.composed = describe::dynamic(call, to.0).await?;
    describe::amend(call, to.2, &mut description)?;
    let opened = view.data.as_ref().expect("a copy is not a HEAD");
    let kept = source.composed.as_ref().filter(|_| call.query.manifest("get"));
    let response = if kept.is_some() && is_static(&view.object) {
        let wanted = opened.segments().await?.into_iter().map(manifest::Wanted::from).collect();
        manifest::put(call, destination, wanted, description).await?
    } else {
        if let Some(location) = kept.and_then(|composed| composed.location.as_ref()) {
            describe::check_location(call, to.0, location).await?;
            description.composed = kept.cloned();
        }
        let range = match view.ranges(call).as_deref() {
            None => 0..view.size_bytes,
            Some([only]) => only.clone(),
            Some(_) => {
                return Err(refuse(
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    "A copy takes one range of its source.",
                ));
            }
        };
        let mut upload = Upload::new(&destination.bucket, range.end - range.start)?;
        let mut reader = opened.read(range);
        while let Some(payload) = reader.next().await? {
            for slice in payload {
                upload.write(&slice).await?;
            }
        }
        upload.commit(call, destination, description).await?
    };
    Ok(response
        .with("x-copied-from", quote(&format!("{}/{}", from.1, from.2)))
        .with("x-copied-from-account", quote(&format!("AUTH_{}", from.0)))
        .with("x-copied-from-last-modified", format_date(view.modified_unix())))
}
