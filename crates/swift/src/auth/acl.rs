//! Container ACLs: lists of referrers and of other accounts' users, separated by commas.

use super::Caller;
use crate::reply::{Result, bad};

const MAX_ACL_BYTES: usize = 8192;

/// Checks a list, and gives it in the form that is stored.
pub fn clean(list: &str, for_writes: bool) -> Result<String> {
    if list.len() > MAX_ACL_BYTES || list.contains('\0') {
        return Err(bad(format!("An ACL is up to {MAX_ACL_BYTES} bytes of UTF-8.")));
    }
    let clean_one = |item: &str| match item.split_once(':').map(|(kind, host)| (kind.trim(), host.trim())) {
        Some((".r" | ".ref" | ".referer" | ".referrer", _)) if for_writes => {
            Err(bad("Referrers are not allowed in a write ACL."))
        }
        Some((".r" | ".ref" | ".referer" | ".referrer", host)) => {
            let (sign, host) = host.strip_prefix('-').map_or(("", host), |host| ("-", host.trim()));
            let host = host.strip_prefix('*').filter(|domain| domain.starts_with('.')).unwrap_or(host);
            match host {
                "" | "." => Err(bad(format!("The ACL's item {item} names no host."))),
                _ => Ok(format!(".r:{sign}{host}")),
            }
        }
        Some((kind, _)) if kind.starts_with('.') => {
            Err(bad(format!("The ACL's item {item} is of no known kind.")))
        }
        _ => Ok(item.to_owned()),
    };
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    Ok(items.map(clean_one).collect::<Result<Vec<_>>>()?.join(","))
}

/// Whether it lets in callers that it does not name. Anyone can send any referrer.
pub fn is_public(list: &str) -> bool {
    list.split(',').any(|item| item == "*:*" || (item.starts_with(".r:") && !item.starts_with(".r:-")))
}

pub fn names(list: &str, caller: &Caller, public_too: bool) -> bool {
    list.split(',').any(|item| match (item.split_once(':').unwrap_or((item, "*")), caller) {
        (_, Caller::Anonymous | Caller::Link(_)) => false,
        (("*", "*"), _) => public_too && item == "*:*",
        ((account, user), Caller::Key(key)) => account == key.tenant && (user == "*" || user == key.name),
        ((account, user), Caller::Member(member)) => {
            ["*", &member.tenant, &member.project_id].contains(&account)
                && (user == "*" || user == member.user_id)
        }
    })
}

/// The last item that matches the referrer's host decides.
pub fn admits_referrer(list: &str, referrer: Option<&str>, lists: bool) -> bool {
    let url =
        referrer.and_then(|referrer| referrer.parse::<http::Uri>().ok()).filter(|url| url.scheme().is_some());
    let host = url.as_ref().and_then(http::Uri::host).unwrap_or("unknown").to_ascii_lowercase();
    let matches = |pattern: &str| {
        let pattern = pattern.to_ascii_lowercase();
        pattern == host || (pattern.starts_with('.') && host.ends_with(&pattern))
    };
    let verdict = list.rsplit(',').find_map(|item| match item.strip_prefix(".r:")? {
        "*" => Some(true),
        pattern => match pattern.strip_prefix('-') {
            Some(pattern) => matches(pattern).then_some(false),
            None => matches(pattern).then_some(true),
        },
    });
    verdict == Some(true) && (!lists || list.split(',').any(|item| item == ".rlistings"))
}
