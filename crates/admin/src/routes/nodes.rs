use super::{Answer, Created, Shared, created};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use std::time::Duration;
use varve_node::Report;

const DEFAULT_TOKEN_SECONDS: u64 = 3600;

pub async fn list(State(api): Shared) -> Json<wire::Nodes> {
    let Report { nodes, node, quorum, state_trouble, grace_seconds, .. } = api.node.report().await;
    Json(wire::Nodes { nodes, node, quorum, state_trouble, grace_seconds })
}

pub async fn drain(State(api): Shared, Path(node): Path<String>) -> Answer<wire::NodeDrain> {
    api.node.drain_node(&node).await?;
    Ok(Json(wire::NodeDrain { node, draining: true }))
}

pub async fn cancel_drain(State(api): Shared, Path(node): Path<String>) -> Answer<wire::NodeDrain> {
    api.node.cancel_node_drain(&node).await?;
    Ok(Json(wire::NodeDrain { node, draining: false }))
}

pub async fn begin_maintenance(State(api): Shared, Path(node): Path<String>) -> Answer<wire::Maintenance> {
    api.node.set_maintenance(&node, true).await?;
    Ok(Json(wire::Maintenance { node, maintenance: true }))
}

pub async fn end_maintenance(State(api): Shared, Path(node): Path<String>) -> Answer<wire::Maintenance> {
    api.node.set_maintenance(&node, false).await?;
    Ok(Json(wire::Maintenance { node, maintenance: false }))
}

pub async fn set_grace(State(api): Shared, Json(grace): Json<wire::Grace>) -> Answer<wire::Grace> {
    api.node.set_grace(grace.grace_seconds).await?;
    Ok(Json(grace))
}

pub async fn make_token(State(api): Shared, Json(new): Json<wire::NewJoinToken>) -> Created<wire::JoinToken> {
    let make = api.join_tokens.as_ref().ok_or_else(|| {
        let message =
            "this node is a single machine; restart it with `varve up --cluster` so that others can join";
        ApiError::new(StatusCode::CONFLICT, "conflict", message)
    })?;
    created(make(Duration::from_secs(new.valid_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS)))?)
}
