//! Requests to a container. Its metadata and ACLs are documents in the bucket's settings.

use http::{Method, StatusCode};
use varve_bucket::{Bucket, Entry, Fault, Object, Query, Settings};
use varve_web::Response;
use varve_web::conditions::format_date;

use crate::access::{Call, Need};
use crate::auth::acl;
use crate::listing::{self, Format, Page};
use crate::metadata::{self, Items};
use crate::object;
use crate::reply::{Answer, Reply, Result, refuse};
use crate::text::{listed_time, timestamp};

pub const READ_ACL: &str = "swift.read";
pub const WRITE_ACL: &str = "swift.write";
const METADATA: &str = "swift.meta.";
/// Each document, with the headers that set and remove it.
const ACLS: [(&str, &str, &str); 2] = [
    (READ_ACL, "x-container-read", "x-remove-container-read"),
    (WRITE_ACL, "x-container-write", "x-remove-container-write"),
];
/// How many entries are held at once on their way into a listing.
const BATCH_ENTRIES: usize = 1000;

pub fn metadata(settings: &Settings) -> Items {
    let documents = settings.documents.iter();
    documents
        .filter_map(|(name, value)| Some((name.strip_prefix(METADATA)?.to_owned(), value.clone())))
        .collect()
}

pub async fn get(call: &Call<'_>, name: &str) -> Answer {
    let bucket = call.open(name, Need::List).await?;
    let format = Format::wanted(call)?;
    let mut response = match call.head.method {
        Method::HEAD => Response::bare(StatusCode::NO_CONTENT).with("content-type", format.content_type()),
        _ => list(call, &bucket, Page::new(format, ("container", "object"), name)).await?,
    };
    let ((objects, bytes), settings) = (bucket.usage(), bucket.settings());
    response.set("x-container-object-count", objects.to_string());
    response.set("x-container-bytes-used", bytes.to_string());
    response.set("x-timestamp", timestamp(bucket.created_unix() * 1000));
    response.set("last-modified", format_date(bucket.created_unix()));
    let is_shown = |name: &str| call.is_trusted() || !metadata::is_secret(name);
    metadata::show(&mut response, "container", &metadata(settings), &is_shown);
    for (document, header, _) in ACLS {
        if let Some(list) = settings.documents.get(document).filter(|_| call.is_trusted()) {
            response.set(header, list);
        }
    }
    Ok(response)
}

async fn list(call: &Call<'_>, bucket: &Bucket, mut page: Page) -> Answer {
    let mut bounds = listing::bounds(&call.query)?;
    let path = call.query.get("path");
    if let Some(path) = path {
        bounds.prefix =
            if path.is_empty() { String::new() } else { format!("{}/", path.trim_end_matches('/')) };
        bounds.delimiter = "/".to_owned();
    }
    while page.entries < bounds.limit {
        let limit = BATCH_ENTRIES.min(bounds.limit - page.entries);
        let batch = bucket.list(Query { limit, ..bounds.clone() }).await?;
        for entry in &batch.entries {
            match entry {
                Entry::Object { name, .. } if path.is_some() && *name == bounds.prefix => {}
                Entry::Object { name, object, .. } => add(&mut page, name, object),
                Entry::Prefix(prefix) if path.is_none() => page.add_prefix(prefix),
                // A path shows a directory only if an object stands for it.
                Entry::Prefix(name) => match bucket.head(name, None).await {
                    Err(Fault::NoObject | Fault::Marker { .. }) => {}
                    found => add(&mut page, name, &found?),
                },
            }
        }
        let Some(last) = batch.entries.last().filter(|_| batch.is_truncated) else { break };
        bounds.after = last.name().to_owned();
        varve_io::breathe().await;
    }
    Ok(page.finish())
}

fn add(page: &mut Page, name: &str, object: &Object) {
    let (size_bytes, etag) = object.as_segment();
    let mut fields = vec![
        ("hash", etag.into()),
        ("bytes", size_bytes.into()),
        ("content_type", String::from_utf8_lossy(object::content_type(&object.description)).into()),
        ("last_modified", listed_time(object.modified_ms).into()),
    ];
    fields.extend(object::is_static(object).then(|| ("slo_etag", format!("\"{etag}\"").into())));
    page.add(name, &fields);
}

/// What a request's headers change.
struct Edits {
    items: Items,
    /// By document. An empty one is removed.
    acls: Vec<(&'static str, String)>,
}

impl Edits {
    fn of(call: &Call) -> Result<Self> {
        let items = metadata::edits(&call.head.headers, "container")?;
        let mut acls = Vec::new();
        for (document, sets, removes) in ACLS {
            if let Some(list) = call.header(sets).or(call.header(removes).map(|_| "")) {
                acls.push((document, acl::clean(list, document == WRITE_ACL)?));
            }
        }
        if !call.is_trusted() && (!acls.is_empty() || items.keys().any(|name| metadata::is_secret(name))) {
            return Err(refuse(
                StatusCode::FORBIDDEN,
                "A narrowed key sets no ACL, and no key for temporary URLs.",
            ));
        }
        Ok(Self { items, acls })
    }

    fn apply(&self, settings: &mut Settings) -> Result<()> {
        let mut items = metadata(settings);
        metadata::apply(&mut items, &self.items)?;
        settings.documents.retain(|name, _| !name.starts_with(METADATA));
        settings
            .documents
            .extend(items.into_iter().map(|(name, value)| (format!("{METADATA}{name}"), value)));
        for (document, list) in &self.acls {
            if settings.blocks_public_acls && acl::is_public(list) {
                return Err(refuse(
                    StatusCode::FORBIDDEN,
                    "The bucket's public-access block forbids this ACL.",
                ));
            }
            settings.documents.remove(*document);
            settings
                .documents
                .extend((!list.is_empty()).then(|| ((*document).to_owned(), list.clone().into())));
        }
        Ok(())
    }

    async fn save(&self, bucket: &Bucket) -> Result<()> {
        if self.items.is_empty() && self.acls.is_empty() {
            return Ok(());
        }
        bucket.configure(|settings| self.apply(settings)).await
    }
}

pub async fn put(call: &Call<'_>, name: &str) -> Answer {
    if !call.is_owner() || !call.caller.reaches(name, true) {
        return Err(call.denial());
    }
    let edits = Edits::of(call)?;
    let mut found = call.open(name, Need::Manage).await;
    let is_missing =
        |found: &Result<Bucket>| found.as_ref().is_err_and(|refusal| refusal.status == StatusCode::NOT_FOUND);
    if is_missing(&found) {
        let mut settings = Settings::default();
        edits.apply(&mut settings)?;
        match call.swift.buckets.create(name, &call.account, settings).await {
            // Perhaps by another request of the same client.
            Err(Fault::NameTaken) => found = call.open(name, Need::Manage).await,
            created => return Ok(created.map(|()| Response::bare(StatusCode::CREATED))?),
        }
    }
    if is_missing(&found) {
        return Err(refuse(
            StatusCode::CONFLICT,
            "The name is taken. Names are unique in the whole cluster.",
        ));
    }
    edits.save(&found?).await?;
    Ok(Response::bare(StatusCode::ACCEPTED))
}

pub async fn post(call: &Call<'_>, name: &str) -> Answer {
    let bucket = call.open(name, Need::Manage).await?;
    Edits::of(call)?.save(&bucket).await?;
    Ok(Response::bare(StatusCode::NO_CONTENT))
}

pub async fn delete(call: &Call<'_>, name: &str) -> Answer {
    if !call.is_trusted() {
        return Err(call.denial());
    }
    call.open(name, Need::Manage).await?.remove().await?;
    Ok(Response::bare(StatusCode::NO_CONTENT))
}
