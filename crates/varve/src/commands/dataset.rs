//! What `varve volume`, `varve share` and `varve bucket` do alike.

use super::waiting;
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::wire::{self, Dataset};
use varve_admin::words::{bytes, date};
use varve_node::{DatasetInfo, Flash, Kind};

pub fn route(kind: Kind, name: &str) -> String {
    format!("/{kind}s/{}", segment(name))
}

fn title(kind: Kind) -> &'static str {
    match kind {
        Kind::Volume => "Volume",
        Kind::Share => "Share",
        Kind::Bucket => "Bucket",
    }
}

pub fn or_none(items: &[String]) -> String {
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

pub fn progress_of(name: &str) -> impl Fn(wire::Moves) -> Option<(u64, u64)> {
    move |list| {
        list.moves
            .into_iter()
            .find(|work| work.volume == name)
            .map(|work| (work.done_bytes, work.total_bytes))
    }
}

pub async fn relocate(
    mut client: Client,
    output: Output,
    kind: Kind,
    name: &str,
    to: wire::Move,
) -> Result<()> {
    let (route, watcher) = (route(kind, name) + "/move", client.another().await?);
    let moved: Dataset =
        waiting::with_bar("Moving", watcher, "/moves", progress_of(name), client.post(&route, &to)).await?;
    let place = match to.node {
        Some(node) => format!("owned by node {}", moved.info.node.as_ref().unwrap_or(&node)),
        None => format!("in pool {}", moved.info.pool),
    };
    output.show(&moved, [format!("{} {name} is now {place}.", title(kind))])
}

pub async fn show(mut client: Client, output: Output, kind: Kind, name: &str) -> Result<()> {
    let dataset: Dataset = client.get(&route(kind, name)).await?;
    let mut fields = fields(&dataset.info);
    fields.extend(dataset.uris.iter().filter(|_| dataset.info.online).map(|uri| ("Connect to", uri.clone())));
    output.show(&dataset, output::fields(fields))
}

pub fn fields(info: &DatasetInfo) -> Vec<(&'static str, String)> {
    let mut fields = vec![
        (title(info.kind), info.name.clone()),
        ("Pool", info.pool.clone()),
        ("Tenant", info.tenant.clone()),
    ];
    if !info.online {
        fields.push(("State", "offline; `varve status` says why".to_owned()));
        return fields;
    }
    let size = |size_bytes| ("Size", format!("{} ({size_bytes} bytes)", bytes(size_bytes)));
    match info.kind {
        Kind::Volume => fields.push(size(info.size_bytes)),
        Kind::Share | Kind::Bucket => {
            let items = if info.kind == Kind::Share { "Files" } else { "Objects" };
            fields.extend([(items, info.count.items.to_string()), size(info.count.bytes.unsigned_abs())])
        }
    }
    let snapshots: Vec<_> = info.snapshots.iter().map(|snapshot| snapshot.name.clone()).collect();
    fields.extend([
        ("Stored", bytes(info.stored_bytes)),
        ("Created", date(info.created_unix)),
        ("Snapshots", or_none(&snapshots)),
    ]);
    fields.extend((info.kind == Kind::Volume).then(|| ("Allows", or_none(&info.allow))));
    fields.extend((info.flash != Flash::Auto).then(|| ("Uses flash", info.flash.to_string())));
    fields.extend(crate::args::rate::describe(info.rate).map(|rate| ("Limited to", rate)));
    fields.extend(info.node.clone().map(|node| ("Owned by", node)));
    fields.extend(info.origin.clone().map(|origin| ("Cloned from", origin)));
    fields
}

/// A share's or a bucket's line in a listing.
pub fn counted_row(Dataset { info, uris }: &Dataset) -> [String; 7] {
    let (name, tenant, pool) = (info.name.clone(), info.tenant.clone(), info.pool.clone());
    if !info.online {
        return [name, tenant, pool, "-".into(), "-".into(), "-".into(), "offline".into()];
    }
    let (size, uri) = (bytes(info.count.bytes.unsigned_abs()), uris.first().cloned().unwrap_or_default());
    [name, tenant, pool, info.count.items.to_string(), size, info.snapshots.len().to_string(), uri]
}
