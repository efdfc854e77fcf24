//! The policy of a POST form: what its signer lets the fields and the file be.

use crate::error::{Code, Error, Result};
use crate::text;
use serde_json::Value;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// By their names in lower case.
pub type Fields = BTreeMap<String, String>;

fn invalid(message: &str) -> Error {
    Code::InvalidPolicyDocument.because(format!("Invalid Policy: {message}"))
}

fn refused<T>(message: &str) -> Result<T> {
    Code::AccessDenied.fail(format!("Invalid according to Policy: {message}"))
}

/// Checks `fields` against the policy, and gives the sizes that it allows the file.
pub fn check(encoded: &str, fields: &Fields, now_ms: u64) -> Result<RangeInclusive<u64>> {
    let document =
        text::from_base64(&encoded.replace(['\r', '\n'], "")).ok_or_else(|| invalid("it is not Base64."))?;
    let policy: Value = serde_json::from_slice(&document).map_err(|_| invalid("it is not JSON."))?;
    let expires_ms = policy["expiration"].as_str().and_then(text::from_iso_time);
    let expires_ms = expires_ms.ok_or_else(|| invalid("it needs an expiration in ISO 8601."))?;
    let conditions =
        policy["conditions"].as_array().ok_or_else(|| invalid("it needs a list of conditions."))?;
    let (mut least, mut most, mut tests) = (0, u64::MAX, Vec::new());
    for condition in conditions {
        let shapeless = || invalid(&format!("{condition} is not a condition."));
        let size =
            |value: &Value| value.as_u64().or_else(|| text::number(value.as_str()?)).ok_or_else(shapeless);
        match (condition.as_object(), condition.as_array().map(Vec::as_slice)) {
            (Some(pairs), _) if !pairs.is_empty() => {
                for (name, value) in pairs {
                    tests.push((name.to_ascii_lowercase(), true, value.as_str().ok_or_else(shapeless)?));
                }
            }
            (_, Some([operator, low, high])) if operator == "content-length-range" => {
                (least, most) = (least.max(size(low)?), most.min(size(high)?));
            }
            (_, Some([Value::String(operator), Value::String(name), Value::String(value)])) => {
                let exact = match operator.to_ascii_lowercase().as_str() {
                    "eq" => true,
                    "starts-with" => false,
                    _ => return Err(shapeless()),
                };
                tests.push((
                    name.strip_prefix('$').ok_or_else(shapeless)?.to_ascii_lowercase(),
                    exact,
                    value,
                ));
            }
            _ => return Err(shapeless()),
        }
    }
    if now_ms >= expires_ms {
        return refused("Policy expired.");
    }
    for (name, exact, wanted) in &tests {
        let value = fields.get(name).map_or("", String::as_str);
        let passes = match exact {
            true => value == *wanted,
            // A browser heeds the last type of a list, so each must pass.
            false if name == "content-type" => value.split(',').all(|one| one.trim().starts_with(wanted)),
            false => value.starts_with(wanted),
        };
        if !passes {
            return refused(&format!("Policy Condition failed for {name}"));
        }
    }
    let exempt = |name: &str| {
        matches!(name, "policy" | "signature" | "x-amz-signature" | "awsaccesskeyid")
            || name.starts_with("x-ignore-")
    };
    match fields.keys().find(|name| !exempt(name) && !tests.iter().any(|(tested, ..)| tested == *name)) {
        Some(name) => refused(&format!("Extra input fields: {name}")),
        None => Ok(least..=most),
    }
}
