//! An object's ACL and tags.

use crate::Call;
use crate::access::{Ask, Effect, Holder};
use crate::acl::{Acl, Permission};
use crate::error::{Code, Result};
use crate::reply::{self, Reply};
use crate::rules::{Ownership, Rules};
use crate::{body, tags};
use http::Method;
use varve_bucket::{Bucket, Description, Object};
use varve_web::{RequestBody, Response};

/// Answers with a document about the version that the request names.
pub async fn show(
    call: &Call<'_>,
    bucket: &Bucket,
    action: &'static str,
    holder: Holder,
    write: &dyn Fn(&Description) -> Result<String>,
) -> Result<Response> {
    let ask = Ask::new(action, Effect::Reads, holder).on(call.key, call.query.version()?);
    let object = super::find(call, bucket, ask).await?;
    let mut response = reply::xml(write(&object.description)?);
    response.set_version(bucket, object.version());
    Ok(response)
}

/// Leave is checked against the very state that `edit` changes.
pub async fn change(
    call: &Call<'_>,
    bucket: &Bucket,
    ask: Ask<'_>,
    edit: &dyn Fn(&mut Description) -> Result<()>,
) -> Result<Response> {
    let ask = ask.on(call.key, call.query.version()?);
    super::find(call, bucket, ask).await?;
    let edit = |description: &mut Description| {
        call.require(bucket, ask.of(description)).and_then(|()| edit(description))
    };
    let object: Object = bucket.update((call.key, ask.version), false, edit).await?;
    let mut response = reply::empty(if call.method == Method::DELETE { 204 } else { 200 });
    response.set_version(bucket, object.version());
    Ok(response)
}

/// The ACL that a request to set one gives, in its headers or else in `document`.
pub fn requested_acl(call: &Call, document: &[u8], owner: &str, bucket_owner: &str) -> Result<Acl> {
    match Acl::from_headers(call.headers, call.map, owner, bucket_owner)? {
        Some(acl) if document.is_empty() => Ok(acl),
        Some(_) => Code::InvalidRequest.fail("An ACL goes in the headers or in the body, not in both."),
        None => Acl::from_xml(document, call.map, owner),
    }
}

pub async fn get_acl(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let rules = Rules::of(bucket);
    let write = |object: &Description| {
        let owner = rules.owner(bucket, object);
        let stored = if rules.ownership == Ownership::Enforced { &[][..] } else { &object.acl };
        Ok(Acl::decode(stored, owner).to_xml(owner))
    };
    show(call, bucket, "GetObjectAcl", Holder::ObjectGrantee(Permission::ReadAcp), &write).await
}

pub async fn put_acl(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    let (rules, document) = (Rules::of(bucket), body::document(call, body).await?);
    let edit = |object: &mut Description| {
        let owner = rules.owner(bucket, object);
        let acl = requested_acl(call, &document, owner, bucket.tenant())?;
        rules.admit(&acl)?;
        object.acl = acl.encode(owner);
        Ok(())
    };
    change(
        call,
        bucket,
        Ask::new("PutObjectAcl", Effect::Governs, Holder::ObjectGrantee(Permission::WriteAcp)),
        &edit,
    )
    .await
}

pub async fn get_tags(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    show(call, bucket, "GetObjectTagging", Holder::EitherOwner, &|object| Ok(tags::to_xml(&object.tags)))
        .await
}

pub async fn set_tags(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    let (action, tags) = match *call.method {
        Method::DELETE => ("DeleteObjectTagging", Vec::new()),
        _ => ("PutObjectTagging", tags::from_xml(&body::document(call, body).await?, tags::MAX_OBJECT_TAGS)?),
    };
    let mut ask = Ask::new(action, Effect::Writes, Holder::EitherOwner);
    ask.tags = &tags;
    let edit = |object: &mut Description| {
        object.tags.clone_from(&tags);
        Ok(())
    };
    change(call, bucket, ask, &edit).await
}
