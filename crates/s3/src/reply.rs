//! Building responses.

use crate::error::{Code, Error};
use crate::xml::Xml;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use varve_bucket::{Bucket, VersionId, Versioning};
use varve_web::{Body, Response};

pub trait Reply {
    /// A value that no header can hold is left out.
    fn set(&mut self, name: &'static str, value: impl Into<Vec<u8>>);

    /// A bucket that has never had versioning shows no versions.
    fn set_version(&mut self, bucket: &Bucket, version: VersionId) {
        if bucket.settings().versioning() != Versioning::Off {
            self.set("x-amz-version-id", version.to_string());
        }
    }

    fn set_etag(&mut self, etag: &str) {
        self.set("etag", ["\"", etag, "\""].concat());
    }
}

impl Reply for Response {
    fn set(&mut self, name: &'static str, value: impl Into<Vec<u8>>) {
        insert(self.headers_mut(), name, value.into());
    }
}

fn insert(headers: &mut HeaderMap, name: &'static str, value: Vec<u8>) {
    if let Ok(value) = HeaderValue::try_from(value) {
        headers.insert(HeaderName::from_static(name), value);
    }
}

pub fn empty(status: u16) -> Response {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::from_u16(status).expect("the status has three digits");
    response
}

pub fn document(status: u16, content_type: &'static str, text: Vec<u8>) -> Response {
    let mut response = empty(status);
    response.set("content-type", content_type);
    *response.body_mut() = text.into();
    response
}

pub fn xml(text: String) -> Response {
    document(200, "application/xml", text.into())
}

pub fn failure(error: Error, request: &http::request::Parts, id: &str) -> Response {
    if error.code == Code::InternalError {
        tracing::warn!("S3 request {id}, {} {}: {}", request.method, request.uri.path(), error.message);
    }
    let mut xml = Xml::new("Error");
    xml.text("Code", &format!("{:?}", error.code)).text("Message", &error.message);
    xml.text("Resource", request.uri.path()).text("RequestId", id);
    let text = if request.method == Method::HEAD { Vec::new() } else { xml.finish().into() };
    let mut response = document(error.code.status(), "application/xml", text);
    for (name, value) in error.headers {
        response.set(name, value);
    }
    response
}
