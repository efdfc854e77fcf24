//! PutObject, and the way that all data takes into a bucket.

use super::describe;
use crate::Call;
use crate::body::{Incoming, Sums};
use crate::checksum::Checksum;
use crate::cipher::{self, Cipher, CustomerKey, Nonce};
use crate::error::{Code, Result, unsupported};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::text;
use varve_bucket::{
    Bucket, Condition, Content, Description, MAX_PUT_BYTES, Object, Stored, UploadId, Writer,
};
use varve_web::{RequestBody, Response};

/// Hashes, encrypts and stores the data of an object or a part.
pub struct Sink {
    writer: Writer,
    room_bytes: u64,
    sums: Sums,
    encryption: Option<Box<(CustomerKey, Nonce, Cipher)>>,
}

/// Data that has passed its checks, and that nothing shows yet.
pub struct Written {
    pub content: Content,
    pub etag: String,
    pub checksum: Option<Checksum>,
    pub encryption: Option<(CustomerKey, Nonce)>,
}

fn too_large<T>() -> Result<T> {
    Code::EntityTooLarge.fail("The data exceeds the greatest size allowed.")
}

impl Sink {
    pub fn new(
        bucket: &Bucket,
        upload: Option<(&str, UploadId)>,
        most_bytes: Option<u64>,
        sums: Sums,
        key: Option<CustomerKey>,
    ) -> Result<Self> {
        let room_bytes = most_bytes.unwrap_or(MAX_PUT_BYTES);
        if room_bytes > MAX_PUT_BYTES {
            return too_large();
        }
        let encryption = key.map(|key| {
            let nonce = cipher::nonce();
            let cipher = key.encrypt(nonce);
            Box::new((key, nonce, cipher))
        });
        Ok(Self { writer: bucket.writer(upload, room_bytes)?, room_bytes, sums, encryption })
    }

    pub async fn write(&mut self, mut data: &[u8]) -> Result<()> {
        let Some(room_bytes) = self.room_bytes.checked_sub(data.len() as u64) else { return too_large() };
        self.room_bytes = room_bytes;
        self.sums.update(data);
        let mut encrypted;
        if let Some((_, _, cipher)) = self.encryption.as_deref_mut() {
            encrypted = data.to_vec();
            cipher.apply(&mut encrypted);
            data = &encrypted;
        }
        Ok(self.writer.write(data).await?)
    }

    /// `trailer` is a checksum that was claimed after the data.
    pub async fn finish(self, trailer: Option<String>) -> Result<Written> {
        let (md5, checksum) = self.sums.finish(trailer)?;
        let encryption = self.encryption.map(|boxed| (boxed.0, boxed.1));
        let etag = match &encryption {
            Some((key, nonce)) => text::hex(&key.disguise(&md5, *nonce)),
            None => text::hex(&md5),
        };
        Ok(Written { content: self.writer.finish().await?, etag, checksum, encryption })
    }
}

/// Takes a request's body.
pub async fn receive(
    call: &Call<'_>,
    bucket: &Bucket,
    upload: Option<UploadId>,
    body: RequestBody,
    sums: Sums,
    key: Option<CustomerKey>,
) -> Result<Written> {
    if call.headers.text("content-length").or_else(|| call.headers.text("transfer-encoding")).is_none() {
        return Code::MissingContentLength.fail("The request needs a Content-Length.");
    }
    let mut incoming = Incoming::new(call, body)?;
    let mut sink = Sink::new(bucket, upload.map(|id| (call.key, id)), incoming.length_bytes, sums, key)?;
    while let Some(data) = incoming.next().await? {
        sink.write(&data).await?;
    }
    sink.finish(incoming.finish()?).await
}

impl Written {
    /// An answer with its ETag, checksum and encryption.
    pub fn response(&self) -> Response {
        let mut response = reply::empty(200);
        response.set_etag(&self.etag);
        if let Some(checksum) = &self.checksum {
            response.set(checksum.algorithm.header(), &*checksum.value);
            response.set("x-amz-checksum-type", checksum.kind());
        }
        if let Some((key, _)) = &self.encryption {
            key.echo(&mut response);
        }
        response
    }

    /// Makes it the object that `call` names.
    pub async fn put(
        self,
        call: &Call<'_>,
        bucket: &Bucket,
        mut description: Description,
        condition: Condition,
    ) -> Result<(Response, Stored)> {
        let mut response = self.response();
        description.etag = self.etag;
        description.checksum = self.checksum.as_ref().map(Checksum::to_stored);
        description.customer_key = self.encryption.map(|(key, nonce)| key.seal(nonce));
        announce_expiration(call, bucket, &description, self.content.size_bytes(), &mut response);
        let stored = bucket.put(call.key, self.content, description, condition).await?;
        announce_version(stored, &mut response);
        Ok((response, stored))
    }
}

pub fn announce_expiration(
    call: &Call,
    bucket: &Bucket,
    description: &Description,
    size_bytes: u64,
    response: &mut Response,
) {
    if !bucket.settings().lifecycle.is_empty() {
        let mut object = Object::default();
        (object.size_bytes, object.modified_ms) = (size_bytes, call.s3.buckets.now_ms());
        object.description.tags.clone_from(&description.tags);
        describe::write_expiration(call, bucket, &object, response);
    }
}

pub fn announce_version(stored: Stored, response: &mut Response) {
    if stored.version != varve_bucket::VersionId::Null {
        response.set("x-amz-version-id", stored.version.to_string());
    }
}

pub fn bare_etag(etag: &str) -> &str {
    etag.trim().trim_matches('"')
}

/// What the headers ask of the version that a change would replace.
pub fn condition(call: &Call) -> Result<Condition> {
    for name in ["if-modified-since", "if-unmodified-since", "content-range"] {
        if call.headers.text(name).is_some() {
            return Err(unsupported(&format!("The header {name} in a change")));
        }
    }
    let etag = |name| match call.headers.text(name) {
        Some(list) if list.contains(',') => Err(unsupported("A list of ETags in a change")),
        etag => Ok(etag.map(|etag| bare_etag(etag).into())),
    };
    Ok(Condition {
        if_match: etag("if-match")?,
        if_none_match: etag("if-none-match")?,
        ..Condition::default()
    })
}

pub async fn put(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    let mut description = describe::admit(call, bucket, describe::header_tags(call)?)?;
    describe::read_metadata(call.headers, &mut description)?;
    let (condition, key) = (condition(call)?, CustomerKey::from_headers(call, cipher::OWN)?);
    let written = receive(call, bucket, None, body, Sums::from_headers(call.headers)?, key).await?;
    Ok(written.put(call, bucket, description, condition).await?.0)
}
