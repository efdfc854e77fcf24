use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::{copies, wire};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use varve_dataset::copies::Turn;
use varve_node::{CopyStanding, CopyStep, Kind, MirrorRole, PeerRecord};

const DEFAULT_EVERY_SECONDS: u64 = 60;
/// Of this cluster's nodes, a peer is told of so many.
const OFFERED_ADDRESSES: usize = 16;

fn conflict(message: String) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, "conflict", message)
}

fn peer((name, record): (String, PeerRecord)) -> wire::Peer {
    wire::Peer { name, addresses: record.addresses, invited_until_unix: record.expires_unix }
}

pub async fn peers(State(api): Shared) -> Answer<wire::Peers> {
    Ok(Json(wire::Peers { peers: api.node.peers().await?.into_iter().map(peer).collect() }))
}

pub async fn pair(
    State(api): Shared,
    Path(name): Path<String>,
    Json(mut asked): Json<wire::Pairing>,
) -> Answer<wire::Paired> {
    if asked.addresses.is_empty() {
        asked.addresses = api
            .watch
            .admin_addresses()
            .await
            .iter()
            .take(OFFERED_ADDRESSES)
            .map(ToString::to_string)
            .collect();
    }
    let invitation = match asked.secret {
        Some(secret) => varve_mirror::accept_invitation(&api.node, &name, &secret, asked.addresses)
            .await
            .map(|()| None)?,
        None => Some(varve_mirror::invite(&api.node, &name, &asked.addresses).await?),
    };
    let record = api.node.peer(&name).await?;
    Ok(Json(wire::Paired { peer: peer((name, record)), invitation }))
}

pub async fn unpair(
    State(api): Shared,
    Path(name): Path<String>,
    Query(asked): Query<wire::Force>,
) -> Answer<wire::Deleted> {
    api.node.peer(&name).await?;
    let is_theirs = |found: &CopyStanding| found.mirror.as_ref().is_some_and(|mirror| mirror.peer == name);
    if !asked.force
        && let Some(found) = api.node.copies(false).await?.into_iter().find(is_theirs)
    {
        return Err(conflict(format!(
            "{} is mirrored with {name}; run `varve mirror delete {0}`, or add --force",
            found.name
        )));
    }
    api.node.set_peer(&name, None, None).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

fn mirror(standing: &CopyStanding) -> Answer<wire::Mirror> {
    let absent =
        || ApiError::not_found(format!("{} is not mirrored; see `varve mirror list`", standing.name));
    copies::mirror(standing).map(Json).ok_or_else(absent)
}

/// A share's Samba has to mount it anew when its contents have been replaced.
async fn turned(api: &Api, standing: CopyStanding) -> Answer<wire::Mirror> {
    if standing.kind == Kind::Share {
        api.shares.smb.settle().await;
    }
    mirror(&standing)
}

pub async fn list(State(api): Shared) -> Answer<wire::Mirrors> {
    Ok(Json(wire::Mirrors {
        mirrors: api.node.copies(false).await?.iter().filter_map(copies::mirror).collect(),
    }))
}

pub async fn create(State(api): Shared, Json(new): Json<wire::NewMirror>) -> Created<wire::Mirror> {
    let wire::NewMirror { dataset, peer, every_seconds, name, pool, tenant } = new;
    let every_seconds = every_seconds.unwrap_or(DEFAULT_EVERY_SECONDS);
    let new = varve_mirror::NewMirror { dataset, peer, every_seconds, name, pool, tenant };
    created(mirror(&varve_mirror::create(&api.node, new).await?)?.0)
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Mirror> {
    mirror(&api.node.alter(&name, CopyStep::Look).await?)
}

pub async fn edit(
    State(api): Shared,
    Path(name): Path<String>,
    Json(edit): Json<wire::EditMirror>,
) -> Answer<wire::Mirror> {
    if mirror(&api.node.alter(&name, CopyStep::Look).await?)?.role == MirrorRole::Replica {
        return Err(conflict(format!("{name} is the replica here; run that on the peer")));
    }
    mirror(&api.node.alter(&name, CopyStep::Mirror(Turn::Pace { every_seconds: edit.every_seconds })).await?)
}

pub async fn delete(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    api.node.alter(&name, CopyStep::Mirror(Turn::End)).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

pub async fn sync(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Mirror> {
    mirror(&varve_mirror::sync(&api.node, &name).await?)
}

pub async fn switch(
    State(api): Shared,
    Path(name): Path<String>,
    Json(asked): Json<wire::Force>,
) -> Answer<wire::Mirror> {
    turned(&api, varve_mirror::switch(&api.node, &name, asked.force).await?).await
}

pub async fn promote(
    State(api): Shared,
    Path(name): Path<String>,
    Json(asked): Json<wire::Force>,
) -> Answer<wire::Mirror> {
    turned(&api, varve_mirror::promote(&api.node, &name, asked.force).await?).await
}

pub async fn rejoin(
    State(api): Shared,
    Path(name): Path<String>,
    Json(asked): Json<wire::Force>,
) -> Answer<wire::Mirror> {
    turned(&api, varve_mirror::rejoin(&api.node, &name, asked.force).await?).await
}
