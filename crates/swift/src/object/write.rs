//! PUT, POST and DELETE of an object.

use http::StatusCode;
use md5::{Digest, Md5};
use varve_bucket::{
    Bucket, Condition, Content, Description, Fault, MAX_PUT_BYTES, Versioning, Writer, check_object_name,
};
use varve_web::conditions::format_date;
use varve_web::{RequestBody, Response};

use super::{copy, describe, manifest, refuse_encrypted};
use crate::access::{Call, Need};
use crate::bulk;
use crate::reply::{Answer, Refusal, Reply, Result, bad, refuse};
use crate::text::hex;

/// Where a new object goes.
pub struct Destination<'a> {
    pub bucket: Bucket,
    pub name: &'a str,
    condition: Condition,
}

impl<'a> Destination<'a> {
    pub async fn open(call: &Call<'_>, account: &str, container: &str, name: &'a str) -> Result<Self> {
        let bucket = call.open_in(account, container, Need::Write).await?;
        check_object_name(name).map_err(Fault::from)?;
        let if_none_match = call.header("if-none-match").map(str::to_owned);
        match if_none_match.as_deref() {
            None => {}
            // The commit decides. This only spares the client an upload.
            Some("*") if bucket.head(name, None).await.is_ok() => return Err(Fault::Precondition.into()),
            Some("*") => {}
            Some(_) => return Err(bad("If-None-Match only supports *")),
        }
        Ok(Self { bucket, name, condition: Condition { if_none_match, ..Condition::default() } })
    }

    /// `etag` is the one that Swift shows, which the request may have foretold.
    pub async fn commit(
        self,
        call: &Call<'_>,
        content: Content,
        description: Description,
        etag: &str,
    ) -> Answer {
        let expected = call.header("etag").filter(|expected| !expected.is_empty());
        if expected
            .is_some_and(|expected| !expected.trim_matches('"').eq_ignore_ascii_case(etag.trim_matches('"')))
        {
            return Err(refuse(StatusCode::UNPROCESSABLE_ENTITY, "The ETag is not that of the data."));
        }
        // In Swift an account owns all that is in it, whoever wrote it.
        let description = Description { owner: self.bucket.tenant().to_owned(), ..description };
        let stored = self.bucket.put(self.name, content, description, self.condition).await?;
        let (status, modified) = (StatusCode::CREATED, format_date(stored.modified_ms / 1000));
        if !call.query.is_on("heartbeat") {
            return Ok(Response::bare(status).with("etag", etag).with("last-modified", modified));
        }
        let fields = [
            ("Etag", etag.into()),
            ("Last Modified", modified.into()),
            ("Response Body", "".into()),
            ("Response Status", status.to_string().into()),
        ];
        let mut response = bulk::report(call, "upload", &fields, &[]);
        *response.status_mut() = StatusCode::ACCEPTED;
        Ok(response)
    }
}

/// Data on its way into a bucket, with its MD5.
pub struct Upload {
    writer: Writer,
    md5: Md5,
    room_bytes: u64,
}

fn too_large() -> Refusal {
    let gib = MAX_PUT_BYTES >> 30;
    refuse(StatusCode::PAYLOAD_TOO_LARGE, format!("An object has at most {gib} GiB. Upload it in segments."))
}

impl Upload {
    pub fn new(bucket: &Bucket, most_bytes: u64) -> Result<Self> {
        if most_bytes > MAX_PUT_BYTES {
            return Err(too_large());
        }
        Ok(Self { writer: bucket.writer(None, most_bytes)?, md5: Md5::new(), room_bytes: most_bytes })
    }

    pub async fn write(&mut self, data: &[u8]) -> Result<()> {
        self.room_bytes = self.room_bytes.checked_sub(data.len() as u64).ok_or_else(too_large)?;
        self.md5.update(data);
        Ok(self.writer.write(data).await?)
    }

    pub async fn commit(
        self,
        call: &Call<'_>,
        destination: Destination<'_>,
        description: Description,
    ) -> Answer {
        let (content, etag) = (self.writer.finish().await?, hex(&self.md5.finalize()));
        destination.commit(call, content, Description { etag: etag.clone(), ..description }, &etag).await
    }
}

pub async fn put(call: &Call<'_>, container: &str, name: &str, mut body: RequestBody) -> Answer {
    if let Some(source) = call.header("x-copy-from").filter(|source| !source.is_empty()) {
        return copy::copy_from(call, source, container, name, &body).await;
    }
    let destination = Destination::open(call, &call.account, container, name).await?;
    if call.header("content-length").or(call.header("transfer-encoding")).is_none() {
        return Err(refuse(StatusCode::LENGTH_REQUIRED, "Send a Content-Length, or the body in chunks."));
    }
    let mut description =
        Description { composed: describe::dynamic(call, &call.account).await?, ..Description::default() };
    describe::amend(call, name, &mut description)?;
    if call.query.manifest("put") {
        let _turn = call.swift.bulky.acquire().await;
        let wanted = manifest::parse(&body.collect(manifest::MAX_BYTES).await?)?;
        return manifest::put(call, destination, wanted, description).await;
    }
    let mut upload = Upload::new(&destination.bucket, body.remaining_bytes().unwrap_or(MAX_PUT_BYTES))?;
    while let Some(data) = body.next().await? {
        upload.write(&data).await?;
    }
    upload.commit(call, destination, description).await
}

/// Replaces the metadata, the expiry and a dynamic manifest. Content headers stay unless they are sent.
pub async fn post(call: &Call<'_>, container: &str, name: &str) -> Answer {
    let bucket = call.open(container, Need::Write).await?;
    let dynamic = describe::dynamic(call, &call.account).await?;
    let edit = |description: &mut Description| {
        refuse_encrypted(description)?;
        let is_retained =
            description.retention.is_some_and(|retention| call.swift.buckets.now_ms() < retention.until_ms);
        if is_retained || description.legal_hold == Some(true) {
            return Err(Fault::Locked.into());
        }
        match &description.composed {
            Some(composed) if composed.location.is_none() && dynamic.is_some() => {
                return Err(manifest::both_kinds());
            }
            Some(composed) if composed.location.is_none() => {}
            _ => description.composed = dynamic.clone(),
        }
        description.metadata.clear();
        description.delete_at_unix = None;
        describe::amend(call, name, description)
    };
    bucket.update((name, None), true, edit).await?;
    Ok(Response::bare(StatusCode::ACCEPTED))
}

pub async fn delete(call: &Call<'_>, container: &str, name: &str) -> Answer {
    let bucket = call.open(container, Need::Write).await?;
    if call.query.manifest("delete") {
        return manifest::delete(call, container, name).await;
    }
    remove(&bucket, name).await?;
    Ok(Response::bare(StatusCode::NO_CONTENT))
}

pub async fn remove(bucket: &Bucket, name: &str) -> Result<()> {
    if bucket.settings().versioning() != Versioning::Off {
        // Or a name that does not exist would get a delete marker.
        bucket.head(name, None).await?;
    }
    let deleted = bucket.delete(name, None, bucket.tenant(), Condition::default()).await?;
    if deleted.existed || deleted.is_marker { Ok(()) } else { Err(Fault::NoObject.into()) }
}
