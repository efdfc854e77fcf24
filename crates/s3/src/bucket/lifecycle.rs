//! Lifecycle rules in XML. The bucket's owner carries them out.

use crate::error::{Code, Result, unsupported};
use crate::xml::{Element, Xml, malformed};
use crate::{tags, text};
use std::collections::BTreeSet;
use varve_bucket::Rule;

const MAX_RULES: usize = 1000;
const MAX_ID_CHARACTERS: usize = 255;
const DAY_MS: u64 = 86_400_000;

/// How a rule gave its prefix. Tools that compare configurations want it back the same way.
const BARE_PREFIX: u8 = b'p';
const FILTERED_PREFIX: u8 = b'f';
const NO_PREFIX: u8 = b'-';

/// The rules, and a byte for the form of each.
pub fn parse(document: &[u8]) -> Result<(Vec<Rule>, Vec<u8>)> {
    let root = Element::parse(document, "LifecycleConfiguration")?;
    if !(1..=MAX_RULES).contains(&root.only(&["Rule"])?.children.len()) {
        return Err(malformed());
    }
    let (rules, forms): (Vec<Rule>, _) = root.children.iter().map(parse_rule).collect::<Result<_>>()?;
    if rules.iter().map(|rule| &rule.id).collect::<BTreeSet<_>>().len() < rules.len() {
        return Code::InvalidArgument.fail("Two rules have the same ID.");
    }
    Ok((rules, forms))
}

fn positive(parent: &Element, name: &str) -> Result<Option<u32>> {
    let bad = || Code::InvalidArgument.because(format!("{name} must be a positive integer."));
    parent
        .integer(name)?
        .map(|number| u32::try_from(number).ok().filter(|&number| number > 0).ok_or_else(bad))
        .transpose()
}

fn parse_rule(element: &Element) -> Result<(Rule, u8)> {
    let id = element.get("ID").filter(|id| !id.is_empty());
    let mut rule =
        Rule { id: id.map_or_else(|| text::hex(&crate::cipher::nonce()), String::from), ..Rule::default() };
    if rule.id.chars().count() > MAX_ID_CHARACTERS {
        return Code::InvalidArgument
            .fail(format!("A rule's ID has at most {MAX_ID_CHARACTERS} characters."));
    }
    rule.enabled = match element.need("Status")? {
        "Enabled" => true,
        "Disabled" => false,
        _ => return Err(malformed()),
    };
    let (mut form, mut seen) = (NO_PREFIX, BTreeSet::new());
    for child in &element.children {
        match child.name {
            "Transition" | "NoncurrentVersionTransition" => {
                return Err(unsupported("A transition between storage classes"));
            }
            name if !seen.insert(if name == "Prefix" { "Filter" } else { name }) => return Err(malformed()),
            "ID" | "Status" => {}
            "Prefix" => (rule.prefix, form) = (child.text.clone(), BARE_PREFIX),
            "Filter" => form = parse_filter(child, &mut rule)?,
            "Expiration" => parse_expiration(child, &mut rule)?,
            "NoncurrentVersionExpiration" => {
                child.only(&["NoncurrentDays", "NewerNoncurrentVersions"])?;
                rule.noncurrent_days = Some(positive(child, "NoncurrentDays")?.ok_or_else(malformed)?);
                rule.kept_noncurrent = positive(child, "NewerNoncurrentVersions")?.unwrap_or(0);
            }
            "AbortIncompleteMultipartUpload" => {
                rule.abort_upload_days = Some(positive(child, "DaysAfterInitiation")?.ok_or_else(malformed)?);
            }
            _ => return Err(malformed()),
        }
    }
    if !seen.contains("Expiration") && rule.noncurrent_days.or(rule.abort_upload_days).is_none() {
        return Code::InvalidRequest.fail("A rule needs at least one action.");
    }
    let is_selective = !rule.tags.is_empty() || rule.larger_than_bytes.or(rule.smaller_than_bytes).is_some();
    if is_selective && (rule.expire_markers || rule.abort_upload_days.is_some()) {
        return Code::InvalidRequest.fail("Delete markers and uploads cannot be chosen by tag or size.");
    }
    Ok((rule, form))
}

fn parse_filter(filter: &Element, rule: &mut Rule) -> Result<u8> {
    let terms = match &filter.children[..] {
        [and] if and.name == "And" => and,
        _ => filter,
    };
    terms.only(&["Prefix", "Tag", "ObjectSizeGreaterThan", "ObjectSizeLessThan"])?;
    if terms.all("Prefix").count() > 1 {
        return Err(malformed());
    }
    let size =
        |name| terms.integer(name)?.map(|size| u64::try_from(size).map_err(|_| malformed())).transpose();
    (rule.larger_than_bytes, rule.smaller_than_bytes) =
        (size("ObjectSizeGreaterThan")?, size("ObjectSizeLessThan")?);
    rule.tags = terms.all("Tag").map(tags::from_element).collect::<Result<_>>()?;
    rule.prefix = terms.get("Prefix").unwrap_or("").into();
    Ok(if terms.child("Prefix").is_some() { FILTERED_PREFIX } else { NO_PREFIX })
}

fn parse_expiration(expiration: &Element, rule: &mut Rule) -> Result<()> {
    expiration.only(&["Days", "Date", "ExpiredObjectDeleteMarker"])?;
    rule.expire_days = positive(expiration, "Days")?;
    rule.expire_markers = expiration.flag("ExpiredObjectDeleteMarker")? == Some(true);
    if let Some(date) = expiration.get("Date") {
        let date_ms = text::from_iso_time(date).ok_or_else(malformed)?;
        if !date_ms.is_multiple_of(DAY_MS) {
            return Code::InvalidArgument.fail("A Date must be at midnight UTC.");
        }
        rule.expire_date_unix = Some(date_ms / 1000);
    }
    let chosen = [rule.expire_days.is_some(), rule.expire_date_unix.is_some(), rule.expire_markers];
    if expiration.children.is_empty() || chosen.into_iter().filter(|&one| one).count() > 1 {
        return Err(malformed());
    }
    Ok(())
}

fn write_filter(xml: &mut Xml, rule: &Rule, has_prefix: bool) {
    let sizes =
        [("ObjectSizeGreaterThan", rule.larger_than_bytes), ("ObjectSizeLessThan", rule.smaller_than_bytes)];
    let sizes: Vec<_> = sizes.into_iter().filter_map(|(name, size)| Some((name, size?))).collect();
    let is_compound = usize::from(has_prefix) + rule.tags.len() + sizes.len() > 1;
    xml.open("Filter");
    if is_compound {
        xml.open("And");
    }
    tags::write(xml.maybe("Prefix", has_prefix.then_some(&rule.prefix)), &rule.tags);
    for (name, size) in sizes {
        xml.number(name, size);
    }
    if is_compound {
        xml.close();
    }
    xml.close();
}

pub fn to_xml(rules: &[Rule], forms: &[u8]) -> String {
    let mut xml = Xml::new("LifecycleConfiguration");
    for (rule, &form) in rules.iter().zip(forms) {
        xml.open("Rule").text("ID", &rule.id);
        match form {
            BARE_PREFIX => _ = xml.text("Prefix", &rule.prefix),
            _ => write_filter(&mut xml, rule, form == FILTERED_PREFIX),
        }
        xml.text("Status", if rule.enabled { "Enabled" } else { "Disabled" });
        if let Some(days) = rule.expire_days {
            xml.open("Expiration").number("Days", days.into()).close();
        } else if let Some(date_unix) = rule.expire_date_unix {
            xml.open("Expiration").time("Date", date_unix * 1000).close();
        } else if rule.expire_markers {
            xml.open("Expiration").flag("ExpiredObjectDeleteMarker", true).close();
        }
        if let Some(days) = rule.noncurrent_days {
            xml.open("NoncurrentVersionExpiration").number("NoncurrentDays", days.into());
            if rule.kept_noncurrent > 0 {
                xml.number("NewerNoncurrentVersions", rule.kept_noncurrent.into());
            }
            xml.close();
        }
        if let Some(days) = rule.abort_upload_days {
            xml.open("AbortIncompleteMultipartUpload").number("DaysAfterInitiation", days.into()).close();
        }
        xml.close();
    }
    xml.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_accepted_comes_back(
            terms in "(<Prefix>a?</Prefix>)?(<Tag><Key>k</Key><Value/></Tag>)?(<ObjectSizeLessThan>-?9</ObjectSizeLessThan>)?",
            expiry in "<Days>[0-2]</Days>|<Date>2030-01-01T0[01]:00:00Z</Date>|<ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker>",
        ) {
            let rule = format!("<Status>Enabled</Status><Filter><And>{terms}</And></Filter><Expiration>{expiry}</Expiration>");
            if let Ok((rules, forms)) = parse(format!("<LifecycleConfiguration><Rule>{rule}</Rule></LifecycleConfiguration>").as_bytes()) {
                assert_eq!(parse(to_xml(&rules, &forms).as_bytes()).unwrap(), (rules, forms));
            }
        }
    }
}
