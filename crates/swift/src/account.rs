//! Requests to an account.

use http::{Method, StatusCode};
use varve_web::Response;

use crate::access::Call;
use crate::listing::{self, Format, Page};
use crate::metadata;
use crate::reply::{Answer, Reply};
use crate::text::{listed_time, timestamp};

/// A narrowed key sees only the containers that it reaches, in the totals too.
pub async fn get(call: &Call<'_>) -> Answer {
    if !call.is_owner() {
        return Err(call.denial());
    }
    let (format, bounds) = (Format::wanted(call)?, listing::bounds(&call.query)?);
    let mut buckets = call.swift.buckets.list(&call.account).await?;
    buckets.retain(|bucket| call.caller.reaches(&bucket.name, false));
    let mut response = if call.head.method == Method::HEAD {
        Response::bare(StatusCode::NO_CONTENT).with("content-type", format.content_type())
    } else {
        let mut page = Page::new(format, ("account", "container"), &format!("AUTH_{}", call.account));
        let mut last = bounds.after.as_str();
        for bucket in
            buckets.iter().take_while(|bucket| bounds.before.is_empty() || bucket.name < bounds.before)
        {
            let Some(rest) = bucket.name.strip_prefix(&bounds.prefix) else { continue };
            let cut = rest.find(&bounds.delimiter).filter(|_| !bounds.delimiter.is_empty());
            let prefix = cut.map(|at| &bucket.name[..bounds.prefix.len() + at + bounds.delimiter.len()]);
            let shown = prefix.unwrap_or(&bucket.name);
            if shown <= last || page.entries == bounds.limit {
                continue;
            }
            last = shown;
            match prefix {
                Some(prefix) => page.add_prefix(prefix),
                None => page.add(
                    shown,
                    &[
                        ("count", bucket.count.items.into()),
                        ("bytes", bucket.count.bytes.into()),
                        ("last_modified", listed_time(bucket.created_unix * 1000).into()),
                    ],
                ),
            }
        }
        page.finish()
    };
    let (objects, bytes) = buckets
        .iter()
        .fold((0, 0), |(objects, bytes), bucket| (objects + bucket.count.items, bytes + bucket.count.bytes));
    response.set("x-account-container-count", buckets.len().to_string());
    response.set("x-account-object-count", objects.to_string());
    response.set("x-account-bytes-used", bytes.to_string());
    let map = call.swift.buckets.map();
    let tenant = map.tenant(&call.account);
    response.set("x-timestamp", timestamp(tenant.map_or(0, |tenant| tenant.created_unix * 1000)));
    if let Some(tenant) = tenant {
        metadata::show(&mut response, "account", &tenant.metadata, &|name| {
            call.is_trusted() || !metadata::is_secret(name)
        });
    }
    Ok(response)
}

pub async fn post(call: &Call<'_>) -> Answer {
    if !call.is_trusted() {
        return Err(call.denial());
    }
    let edits = metadata::edits(&call.head.headers, "account")?;
    let buckets = &call.swift.buckets;
    let mut items =
        buckets.map().tenant(&call.account).map(|tenant| tenant.metadata.clone()).unwrap_or_default();
    metadata::apply(&mut items, &edits)?;
    if !edits.is_empty() {
        buckets.edit_tenant(&call.account, edits).await?;
    }
    Ok(Response::bare(StatusCode::NO_CONTENT))
}
