//! GetObjectAttributes.

use super::upload::{MAX_PAGE_PARTS, write_part_checksum};
use crate::Call;
use crate::access::Ask;
use crate::checksum::Checksum;
use crate::cipher::{self, CustomerKey};
use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::reply::{self, Reply};
use crate::xml::Xml;
use varve_bucket::{Bucket, Opened};
use varve_web::Response;

pub async fn get(call: &Call<'_>, bucket: &Bucket) -> Result<Response> {
    let lists =
        call.headers.get_all("x-amz-object-attributes").iter().map(|list| list.to_str().unwrap_or(""));
    let wanted: Vec<&str> = lists.flat_map(|list| list.split(',')).map(str::trim).collect();
    let known = ["ETag", "Checksum", "ObjectParts", "StorageClass", "ObjectSize"];
    if wanted.is_empty() || !wanted.iter().all(|name| known.contains(name)) {
        return Code::InvalidArgument
            .fail(format!("x-amz-object-attributes must list some of {}.", known.join(", ")));
    }
    let opened = super::open(call, bucket, Ask::get(call.key, call.query.version()?)).await?;
    let (object, description) = (&opened.object, &opened.object.description);
    CustomerKey::for_object(call, cipher::OWN, description, Code::AccessDenied)?;
    let mut xml = Xml::new("GetObjectAttributesResponse");
    for name in known.into_iter().filter(|name| wanted.contains(name)) {
        match name {
            "ETag" => _ = xml.text(name, &description.etag),
            "StorageClass" => _ = xml.text(name, "STANDARD"),
            "ObjectSize" => _ = xml.number(name, object.size_bytes),
            "ObjectParts" => write_parts(call, &opened, &mut xml)?,
            _ => {
                if let Some(checksum) = Checksum::from_stored(description.checksum.as_ref(), object.parts) {
                    xml.open(name).text(checksum.algorithm.element(), checksum.digest());
                    xml.text("ChecksumType", checksum.kind()).close();
                }
            }
        }
    }
    let mut response = reply::xml(xml.finish());
    response.set("last-modified", crate::text::http_time(object.modified_ms));
    response.set_version(bucket, object.version());
    Ok(response)
}

fn write_parts(call: &Call, opened: &Opened, xml: &mut Xml) -> Result<()> {
    if opened.parts.is_empty() {
        return Ok(());
    }
    let after = call.headers.number("x-amz-part-number-marker")?.unwrap_or(0);
    let limit = call.headers.number("x-amz-max-parts")?.unwrap_or(MAX_PAGE_PARTS).min(MAX_PAGE_PARTS);
    let rest = &opened.parts[opened.parts.partition_point(|part| u64::from(part.number) <= after)..];
    let page = &rest[..rest.len().min(limit as usize)];
    xml.open("ObjectParts").number("PartsCount", opened.parts.len() as u64).number("PartNumberMarker", after);
    xml.number("NextPartNumberMarker", page.last().map_or(after, |part| part.number.into()));
    xml.number("MaxParts", limit).flag("IsTruncated", limit > 0 && page.len() < rest.len());
    for part in page {
        xml.open("Part").number("PartNumber", part.number.into()).number("Size", part.size_bytes);
        if opened.object.description.checksum.is_some() {
            write_part_checksum(xml, part);
        }
        xml.close();
    }
    xml.close();
    Ok(())
}
