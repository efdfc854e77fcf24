//! Uploads by a browser's POST form. The fields before the file stand for a put's headers.

mod split;
mod terms;

use crate::Call;
use crate::auth::{Caller, v2, v4};
use crate::body::Sums;
use crate::cipher::{self, CustomerKey};
use crate::error::{Code, Result};
use crate::headers::{self, Headers};
use crate::object::describe;
use crate::object::write::Sink;
use crate::reply::Reply;
use crate::tags;
use crate::target::check_key;
use crate::text::{self, encode_component, encode_path};
use crate::xml::Xml;
use http::{HeaderMap, StatusCode};
use split::{Piece, Splitter, malformed};
use terms::Fields;
use varve_bucket::{Bucket, Condition, MAX_PUT_BYTES};
use varve_web::{RequestBody, Response};

/// Of all that comes before the file.
const MAX_FIELD_BYTES: usize = 64 << 10;
const MAX_FIELDS: usize = 256;

struct Form {
    body: RequestBody,
    splitter: Splitter,
}

impl Form {
    async fn next(&mut self) -> Result<Piece> {
        loop {
            if let Some(piece) = self.splitter.pull()? {
                return Ok(piece);
            }
            self.splitter.push(&self.body.next().await?.ok_or_else(malformed)?);
        }
    }

    /// Reads up to the file's data, and gives the file's name too.
    async fn fields(&mut self) -> Result<(Fields, String)> {
        let (mut fields, mut field, mut value) = (Fields::new(), None, Vec::new());
        let (mut bytes, mut count) = (0, 0);
        while bytes <= MAX_FIELD_BYTES && count <= MAX_FIELDS {
            match self.next().await? {
                Piece::Start { name, filename } if name == "file" => return Ok((fields, filename)),
                Piece::Start { name, .. } => {
                    (bytes, count, field) = (bytes + name.len(), count + 1, Some(name))
                }
                Piece::Data(data) => {
                    bytes += data.len();
                    value.extend_from_slice(&data);
                }
                Piece::End => {
                    let text = String::from_utf8(std::mem::take(&mut value)).map_err(|_| malformed())?;
                    if let Some(name) = field.take() {
                        fields.entry(name).and_modify(|list| list.extend([",", &text])).or_insert(text);
                    }
                }
                Piece::Last => return Code::InvalidArgument.fail("A form needs a field named file."),
            }
        }
        Code::MaxPostPreDataLengthExceededError.fail("The fields before the file are too many or too long.")
    }
}

fn authenticate<'a>(call: &'a Call, fields: &Fields) -> Result<Caller<'a>> {
    let need = |name: &str| {
        fields
            .get(name)
            .ok_or_else(|| Code::InvalidArgument.because(format!("The form needs a field named {name}.")))
    };
    let has = |names: [&str; 3]| names.iter().any(|name| fields.contains_key(*name));
    let (key, scheme, signed_unix) = if has(["x-amz-algorithm", "x-amz-credential", "x-amz-signature"]) {
        if need("x-amz-algorithm")? != v4::ALGORITHM {
            return Code::InvalidArgument.fail("x-amz-algorithm must be AWS4-HMAC-SHA256.");
        }
        let (credential, time) = (need("x-amz-credential")?, need("x-amz-date")?);
        let key =
            v4::verify_form(&call.verifier(), credential, time, need("policy")?, need("x-amz-signature")?)?;
        (key, v4::ALGORITHM, text::from_compact_time(time))
    } else if has(["awsaccesskeyid", "signature", "policy"]) {
        (
            v2::check(
                &call.verifier(),
                need("awsaccesskeyid")?,
                need("policy")?.as_bytes(),
                need("signature")?,
            )?,
            v2::SCHEME,
            None,
        )
    } else {
        return Ok(Caller::default());
    };
    Ok(Caller { key: Some(key), scheme, carrier: "POST", signed_unix, chain: None })
}

/// The headers of the put that the form stands for. Of the request's own, only those that describe
/// the client are kept: the form's signature covers none of them.
fn as_headers(call: &Call, fields: &Fields) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for name in ["host", "referer", "user-agent", "x-forwarded-proto"] {
        call.headers.text(name).map_or(Ok(()), |value| headers::add(&mut headers, name, value))?;
    }
    for (name, value) in fields {
        let name = if name == "acl" { "x-amz-acl" } else { name };
        if name.starts_with("x-amz-")
            || matches!(name, "content-type" | "content-md5")
            || describe::KEPT_HEADERS.contains(&name)
        {
            headers::add(&mut headers, name, value)?;
        }
    }
    headers::refuse_unsupported(&headers)?;
    Ok(headers)
}

pub async fn post(call: &Call<'_>, bucket: &Bucket, body: RequestBody) -> Result<Response> {
    if call.caller.key.is_some() {
        return Code::InvalidArgument.fail("A form carries its signature in its fields.");
    }
    let body_bytes = body.remaining_bytes().unwrap_or(u64::MAX);
    let mut form = Form { body, splitter: Splitter::new(call.headers.text("content-type").unwrap_or(""))? };
    let (mut fields, filename) = form.fields().await?;
    let filename = filename.rsplit(['/', '\\']).next().unwrap_or("");
    let template = fields.get("key").map_or("", String::as_str);
    check_key(template)?;
    let key = template.replace("${filename}", filename);
    if key.is_empty() {
        return Code::InvalidArgument.fail("The form needs a field named key.");
    }
    check_key(&key)?;
    fields.extend([("key".into(), key.clone()), ("bucket".into(), call.bucket_name.into())]);
    let caller = authenticate(call, &fields)?;
    let sizes =
        fields.get("policy").map_or(Ok(0..=u64::MAX), |policy| terms::check(policy, &fields, call.now_ms))?;
    let headers = as_headers(call, &fields)?;
    let call = &Call { key: &key, headers: &headers, caller: &caller, ..*call };

    let tags = match fields.get("tagging") {
        Some(document) => tags::from_xml(document.as_bytes(), tags::MAX_OBJECT_TAGS)?,
        None => describe::header_tags(call)?,
    };
    let mut description = describe::admit(call, bucket, tags)?;
    crate::at_rest::check(call, bucket, &headers)?;
    describe::read_metadata(&headers, &mut description)?;
    let (sums, customer_key) = (Sums::from_headers(&headers)?, CustomerKey::from_headers(call, cipher::OWN)?);
    let mut sink =
        Sink::new(bucket, None, Some(body_bytes.min(*sizes.end()).min(MAX_PUT_BYTES)), sums, customer_key)?;
    while let Piece::Data(data) = form.next().await? {
        sink.write(&data).await?;
    }
    let written = sink.finish(None).await?;
    if written.content.size_bytes() < *sizes.start() {
        return Code::EntityTooSmall.fail("The file is smaller than the policy allows.");
    }
    // Fields after the file count for nothing, but a body that is cut short there is still refused.
    while form.next().await? != Piece::Last {}
    while form.body.next().await?.is_some() {}
    let etag = written.etag.clone();
    let (response, _) = written.put(call, bucket, description, Condition::default()).await?;
    Ok(answer(call, &fields, &etag, response))
}

fn answer(call: &Call, fields: &Fields, etag: &str, mut response: Response) -> Response {
    let redirect = fields.get("success_action_redirect").or_else(|| fields.get("redirect"));
    if let Some(url) = redirect.filter(|url| url.starts_with("http://") || url.starts_with("https://")) {
        let (joint, bucket, key) =
            (if url.contains('?') { '&' } else { '?' }, call.bucket_name, encode_component(call.key));
        response.set("location", format!("{url}{joint}bucket={bucket}&key={key}&etag=%22{etag}%22"));
        *response.status_mut() = StatusCode::SEE_OTHER;
        return response;
    }
    let location = format!("{}/{}", call.url().trim_end_matches('/'), encode_path(call.key));
    match fields.get("success_action_status").map(String::as_str) {
        Some("200") => {}
        Some("201") => {
            let mut xml = Xml::new("PostResponse");
            xml.text("Location", &location).text("Bucket", call.bucket_name).text("Key", call.key).etag(etag);
            response.set("content-type", "application/xml");
            (*response.status_mut(), *response.body_mut()) = (StatusCode::CREATED, xml.finish().into());
        }
        _ => *response.status_mut() = StatusCode::NO_CONTENT,
    }
    response.set("location", location);
    response
}
