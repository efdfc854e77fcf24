//! Access control lists of buckets and objects.

use crate::error::{Code, Error, Result};
use crate::headers::Headers;
use crate::xml::{Element, Xml};
use http::HeaderMap;
use varve_cluster::Map;

const MAX_GRANTS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permission {
    Read,
    Write,
    ReadAcp,
    WriteAcp,
    FullControl,
}

/// Each permission's name, and the header that grants it.
const PERMISSIONS: [(Permission, &str, &str); 5] = [
    (Permission::Read, "READ", "x-amz-grant-read"),
    (Permission::Write, "WRITE", "x-amz-grant-write"),
    (Permission::ReadAcp, "READ_ACP", "x-amz-grant-read-acp"),
    (Permission::WriteAcp, "WRITE_ACP", "x-amz-grant-write-acp"),
    (Permission::FullControl, "FULL_CONTROL", "x-amz-grant-full-control"),
];

impl Permission {
    fn name(self) -> &'static str {
        PERMISSIONS[self as usize].1
    }

    fn parse(name: &str) -> Option<Self> {
        Some(PERMISSIONS.iter().find(|(_, known, _)| *known == name)?.0)
    }
}

/// A group's URI is this and its name. A tenant's name has no slash, so the two cannot be confused.
const GROUPS: &str = "http://acs.amazonaws.com/groups/";
const EVERYONE: &str = "global/AllUsers";
const AUTHENTICATED: &str = "global/AuthenticatedUsers";
const LOG_DELIVERY: &str = "s3/LogDelivery";

/// Grants, each to a tenant or a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Acl(Vec<(Permission, String)>);

fn is_public(grantee: &str) -> bool {
    grantee == EVERYONE || grantee == AUTHENTICATED
}

fn malformed() -> Error {
    Code::MalformedACLError.because("The ACL is not well-formed, or has more than 100 grants.")
}

fn grantee(map: &Map, kind: &str, name: &str) -> Result<String> {
    match kind.to_ascii_lowercase().as_str() {
        "id" if map.has_tenant(name) => Ok(name.into()),
        "uri" => match name.strip_prefix(GROUPS) {
            Some(group @ (EVERYONE | AUTHENTICATED | LOG_DELIVERY)) => Ok(group.into()),
            _ => Code::InvalidArgument.fail(format!("{name} is not a group.")),
        },
        "emailaddress" => match map
            .tenants
            .iter()
            .find(|tenant| !name.is_empty() && tenant.email.eq_ignore_ascii_case(name))
        {
            Some(tenant) => Ok(tenant.name.clone()),
            None => Code::UnresolvableGrantByEmailAddress.fail(format!("No tenant has the address {name}.")),
        },
        _ => Code::InvalidArgument.fail(format!("No grantee has the {kind} {name}.")),
    }
}

impl Acl {
    pub fn private(owner: &str) -> Self {
        Self(vec![(Permission::FullControl, owner.into())])
    }

    /// The canned ACL or the grants that `headers` ask for, if any.
    pub fn from_headers(
        headers: &HeaderMap,
        map: &Map,
        owner: &str,
        bucket_owner: &str,
    ) -> Result<Option<Self>> {
        let mut grants = Vec::new();
        for (permission, _, header) in PERMISSIONS {
            for item in headers.text(header).into_iter().flat_map(|list| list.split(',')) {
                let (kind, name) = item.split_once('=').unwrap_or(("name", item));
                grants.push((permission, grantee(map, kind.trim(), name.trim().trim_matches('"'))?));
            }
        }
        match headers.text("x-amz-acl") {
            Some(name) if grants.is_empty() => Self::canned(name, owner, bucket_owner).map(Some),
            Some(_) => Code::InvalidRequest.fail("A canned ACL and grant headers exclude each other."),
            None if grants.len() > MAX_GRANTS => Err(malformed()),
            None => Ok((!grants.is_empty()).then_some(Self(grants))),
        }
    }

    fn canned(name: &str, owner: &str, bucket_owner: &str) -> Result<Self> {
        use Permission::*;
        let others: &[(Permission, &str)] = match name {
            "private" | "aws-exec-read" => &[],
            "public-read" => &[(Read, EVERYONE)],
            "public-read-write" => &[(Read, EVERYONE), (Write, EVERYONE)],
            "authenticated-read" => &[(Read, AUTHENTICATED)],
            "bucket-owner-read" => &[(Read, bucket_owner)],
            "bucket-owner-full-control" => &[(FullControl, bucket_owner)],
            "log-delivery-write" => &[(Write, LOG_DELIVERY), (ReadAcp, LOG_DELIVERY)],
            _ => return Code::InvalidArgument.fail(format!("{name} is not a canned ACL.")),
        };
        let grants =
            others.iter().copied().filter(|(_, grantee)| *grantee != owner).chain([(FullControl, owner)]);
        Ok(Self(grants.map(|(permission, grantee)| (permission, grantee.into())).collect()))
    }

    pub fn from_xml(document: &[u8], map: &Map, owner: &str) -> Result<Self> {
        let root = Element::parse(document, "AccessControlPolicy").map_err(|_| malformed())?;
        if root.child("Owner").and_then(|named| named.get("ID")).is_some_and(|id| id != owner) {
            return Code::AccessDenied.fail("An ACL cannot change the owner.");
        }
        let mut grants = Vec::new();
        for grant in &root.child("AccessControlList").ok_or_else(malformed)?.children {
            let permission = grant.get("Permission").and_then(Permission::parse).ok_or_else(malformed)?;
            let named = grant.child("Grantee").filter(|_| grants.len() < MAX_GRANTS).ok_or_else(malformed)?;
            let name = ["ID", "URI", "EmailAddress"]
                .into_iter()
                .find_map(|kind| named.child(kind))
                .ok_or_else(malformed)?;
            grants.push((permission, grantee(map, name.name, &name.text)?));
        }
        Ok(Self(grants))
    }

    pub fn to_xml(&self, owner: &str) -> String {
        const GROUP: &str = r#" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="Group""#;
        const USER: &str =
            r#" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser""#;
        let mut xml = Xml::new("AccessControlPolicy");
        xml.account("Owner", owner).open("AccessControlList");
        for (permission, grantee) in &self.0 {
            xml.open("Grant");
            if grantee.contains('/') {
                xml.open_with("Grantee", GROUP).text("URI", &format!("{GROUPS}{grantee}"));
            } else {
                xml.open_with("Grantee", USER).text("ID", grantee).text("DisplayName", grantee);
            }
            xml.close().text("Permission", permission.name()).close();
        }
        xml.finish()
    }

    /// The stored form: nothing for the owner's private ACL, or else a line for each grant and a
    /// blank one, so that a list with no grants differs from it.
    pub fn encode(&self, owner: &str) -> Vec<u8> {
        if *self == Self::private(owner) {
            return Vec::new();
        }
        let lines: String =
            self.0.iter().map(|(permission, grantee)| format!("{} {grantee}\n", permission.name())).collect();
        (lines + "\n").into_bytes()
    }

    pub fn decode(stored: &[u8], owner: &str) -> Self {
        if stored.is_empty() {
            return Self::private(owner);
        }
        let grant = |line: &str| {
            let (permission, grantee) = line.split_once(' ')?;
            Some((Permission::parse(permission)?, grantee.into()))
        };
        Self(String::from_utf8_lossy(stored).lines().filter_map(grant).collect())
    }

    pub fn is_public(&self) -> bool {
        self.0.iter().any(|(_, grantee)| is_public(grantee))
    }

    pub fn names_only(&self, tenant: &str) -> bool {
        self.0.iter().all(|(_, grantee)| grantee == tenant)
    }

    pub fn grants(&self, wanted: Permission, tenant: Option<&str>, ignore_public: bool) -> bool {
        self.0.iter().any(|(permission, grantee)| {
            let named = match grantee.as_str() {
                EVERYONE => !ignore_public,
                AUTHENTICATED => !ignore_public && tenant.is_some(),
                name => tenant == Some(name),
            };
            named && (*permission == wanted || *permission == Permission::FullControl)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn comes_back_from_both_forms(grants in proptest::collection::vec((0..5usize, 0..4usize), 0..4)) {
            let grantees = ["default", EVERYONE, AUTHENTICATED, LOG_DELIVERY];
            let acl = Acl(grants.into_iter().map(|(what, who)| (PERMISSIONS[what].0, grantees[who].into())).collect());
            assert_eq!(Acl::decode(&acl.encode("default"), "default"), acl);
            assert_eq!(Acl::from_xml(acl.to_xml("default").as_bytes(), &Map::default(), "default").unwrap(), acl);
        }
    }
}
