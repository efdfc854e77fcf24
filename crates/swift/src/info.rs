//! `/info`: the features and limits by which clients choose how to work.

use http::StatusCode;
use serde_json::json;
use varve_web::Response;

use crate::object::manifest;
use crate::reply::{JSON, Reply};
use crate::{bulk, listing, metadata};

pub fn describe() -> Response {
    let info = json!({
        "swift": {
            "version": concat!("varve-", env!("CARGO_PKG_VERSION")),
            "account_listing_limit": listing::MAX_ENTRIES,
            "container_listing_limit": listing::MAX_ENTRIES,
            "max_container_name_length": 128,
            "max_file_size": varve_bucket::MAX_PUT_BYTES,
            "max_header_size": metadata::MAX_HEADER_BYTES,
            "max_meta_count": metadata::MAX_ITEMS,
            "max_meta_name_length": metadata::MAX_NAME_BYTES,
            "max_meta_overall_size": metadata::MAX_TOTAL_BYTES,
            "max_meta_value_length": metadata::MAX_VALUE_BYTES,
            "max_object_name_length": varve_bucket::MAX_NAME_BYTES,
        },
        "bulk_delete": { "max_deletes_per_request": bulk::MAX_DELETES, "max_failed_deletes": bulk::MAX_DELETES },
        "dlo": { "max_segments": varve_bucket::MAX_DYNAMIC_SEGMENTS },
        "slo": {
            "max_manifest_segments": manifest::MAX_SEGMENTS,
            "max_manifest_size": manifest::MAX_BYTES,
            "min_segment_size": 1,
        },
        "tempauth": { "account_acls": false },
        "tempurl": {
            "allowed_digests": ["sha1", "sha256", "sha512"],
            "methods": ["GET", "HEAD", "PUT", "POST", "DELETE"],
        },
    });
    Response::text(StatusCode::OK, JSON, info.to_string())
}
