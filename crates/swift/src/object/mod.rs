//! Requests to an object.

mod copy;
mod describe;
pub mod manifest;
mod read;
mod write;

use varve_bucket::{Description, Object};

use crate::reply::{Result, bad};
pub use copy::copy_to;
pub use read::get;
pub use write::{delete, post, put, remove};

pub fn content_type(description: &Description) -> &[u8] {
    if description.content_type.is_empty() { b"application/octet-stream" } else { &description.content_type }
}

/// Whether it shows as a static large object. S3's multipart objects do, with no segments: that is
/// how Swift's clients know that an ETag is not the MD5 of the data.
pub fn is_static(object: &Object) -> bool {
    object.description.composed.as_ref().map_or(object.parts > 0, |composed| composed.location.is_none())
}

fn refuse_encrypted(description: &Description) -> Result<()> {
    match description.customer_key {
        Some(_) => Err(bad("The object is encrypted with a customer's key, which only S3 can take.")),
        None => Ok(()),
    }
}
