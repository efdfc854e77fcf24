//! Tags of objects and buckets.

use crate::error::{Code, Result};
use crate::target::Query;
use crate::xml::{Element, Xml, malformed};
use varve_bucket::Tag;

pub const MAX_OBJECT_TAGS: usize = 10;
pub const MAX_BUCKET_TAGS: usize = 50;

/// In the order of their keys.
fn checked(mut tags: Vec<Tag>, most: usize) -> Result<Vec<Tag>> {
    if tags.len() > most {
        return Code::InvalidTag.fail(format!("There may be at most {most} tags."));
    }
    let fits = |tag: &Tag| (1..=128).contains(&tag.key.chars().count()) && tag.value.chars().count() <= 256;
    if !tags.iter().all(fits) {
        return Code::InvalidTag.fail("A tag's key has 1 to 128 characters, and its value at most 256.");
    }
    tags.sort_by(|a, b| a.key.cmp(&b.key));
    if tags.windows(2).any(|pair| pair[0].key == pair[1].key) {
        return Code::InvalidTag.fail("Two tags have the same key.");
    }
    Ok(tags)
}

pub fn from_header(header: &str) -> Result<Vec<Tag>> {
    let Some(Query(pairs)) = Query::parse(header) else {
        return Code::InvalidArgument.fail("x-amz-tagging must be encoded as a URL's query.");
    };
    checked(
        pairs.into_iter().map(|(key, value)| Tag { key: key.into(), value: value.into() }).collect(),
        MAX_OBJECT_TAGS,
    )
}

pub fn from_element(tag: &Element) -> Result<Tag> {
    Ok(Tag { key: tag.need("Key")?.into(), value: tag.need("Value")?.into() })
}

pub fn from_xml(document: &[u8], most: usize) -> Result<Vec<Tag>> {
    let root = Element::parse(document, "Tagging")?;
    let set = root.child("TagSet").ok_or_else(malformed)?.only(&["Tag"])?;
    checked(set.children.iter().map(from_element).collect::<Result<_>>()?, most)
}

pub fn write(xml: &mut Xml, tags: &[Tag]) {
    for tag in tags {
        xml.open("Tag").text("Key", &tag.key).text("Value", &tag.value).close();
    }
}

pub fn to_xml(tags: &[Tag]) -> String {
    let mut xml = Xml::new("Tagging");
    write(xml.open("TagSet"), tags);
    xml.finish()
}
