//! Signature Version 4, in a header. No I/O.
//!
//! The cold tier's signer goes through a URL parser, which would take `.` and `..` out of keys, and
//! takes only headers that are UTF-8.

use ring::{digest, hmac};
use std::collections::BTreeMap;

/// By names in lower case.
pub type Headers = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
pub struct Keys {
    pub access: String,
    pub secret: String,
    pub token: Option<String>,
    pub region: String,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Adds the headers that sign a request. `target` is its method, path and query in their canonical
/// forms, `payload` its body's hash, and `time` is like `20130524T000000Z`.
pub fn sign(keys: &Keys, target: [&str; 3], headers: &mut Headers, payload: &str, time: &str) {
    headers.insert("x-amz-date".into(), time.into());
    headers.insert("x-amz-content-sha256".into(), payload.into());
    headers.extend(keys.token.clone().map(|token| ("x-amz-security-token".into(), token.into())));
    let mut request = (target.join("\n") + "\n").into_bytes();
    for (name, value) in &*headers {
        let words: Vec<_> = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
        request.extend([name.as_bytes(), b":", &words.join(&b' '), b"\n"].concat());
    }
    let names = headers.keys().map(String::as_str).collect::<Vec<_>>().join(";");
    request.extend(format!("\n{names}\n{payload}").bytes());

    let (day, region) = (&time[..8], &keys.region);
    let scope = format!("{day}/{region}/s3/aws4_request");
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(&request));
    let step = |key: Vec<u8>, part: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
    };
    let first = format!("AWS4{}", keys.secret).into_bytes();
    let signature = hex(&[day, region, "s3", "aws4_request", &text].into_iter().fold(first, step));
    let value = format!(
        "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={names}, Signature={signature}",
        keys.access
    );
    headers.insert("authorization".into(), value.into());
}
