//! Streams go in and out as frames, a few MiB to a request.

use super::{Answer, Asker, Shared};
use crate::error::ApiError;
use crate::wire;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Path, Query, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{AppendHeaders, IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use varve_node::{CopyStanding, CopyStep, Landing, Span};

pub const FRAMES_TYPE: &str = "application/octet-stream";

/// Whole frames, end to end. An answer also says where the stream goes on.
pub(crate) struct Frames(Bytes, Option<String>);

impl<S: Sync> FromRequest<S> for Frames {
    type Rejection = ApiError;

    /// The guard has bounded it.
    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = axum::body::to_bytes(request.into_body(), usize::MAX).await;
        body.map(|body| Self(body, None)).map_err(|error| ApiError::invalid(error.to_string()))
    }
}

impl IntoResponse for Frames {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, FRAMES_TYPE)], AppendHeaders(self.1.map(|next| (wire::NEXT_POSITION, next))), self.0)
            .into_response()
    }
}

fn end(standing: CopyStanding) -> Json<wire::StreamEnd> {
    let position = standing.partial().map(|partial| partial.position.clone());
    let CopyStanding { name, kind, tenant, identity, stored_bytes, snapshots, held, import, .. } = standing;
    let snapshots = snapshots
        .into_iter()
        .map(|found| wire::StampedSnapshot {
            name: found.name,
            stamp: format!("{:016x}", found.stamp),
            created_unix: found.created_unix,
        })
        .collect();
    Json(wire::StreamEnd {
        name,
        kind,
        tenant,
        identity,
        stored_bytes,
        snapshots,
        held: held.is_some(),
        importing: import.is_some(),
        position,
    })
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::StreamEnd> {
    Ok(end(api.node.alter(&name, CopyStep::Look).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sending {
    stamp: String,
    base: Option<String>,
    /// Without one, the answer is the stream's header.
    position: Option<String>,
}

pub async fn send(
    State(api): Shared,
    asker: Asker,
    Path(dataset): Path<String>,
    Query(asked): Query<Sending>,
) -> Result<Frames, ApiError> {
    asker.check_may_change()?;
    let stamp = |text: &str| {
        u64::from_str_radix(text, 16).map_err(|_| ApiError::invalid("a stamp is 16 hexadecimal digits"))
    };
    let span =
        Span { dataset, stamp: stamp(&asked.stamp)?, base: asked.base.as_deref().map(stamp).transpose()? };
    let Some(position) = asked.position else {
        return Ok(Frames(api.node.stream_header(&span).await?, None));
    };
    let (pack, next) = api.node.stream_pack(&span, position.parse()?).await?;
    Ok(Frames(pack, Some(next.to_string())))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Beginning {
    pool: Option<String>,
    tenant: Option<String>,
    force: bool,
    /// Any number that names the caller.
    attempt: u64,
}

pub async fn begin(
    State(api): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Beginning>,
    Frames(header, _): Frames,
) -> Answer<wire::StreamEnd> {
    let landing = Landing {
        pool: asked.pool,
        tenant: asked.tenant,
        mirror: None,
        force: asked.force,
        attempt: asked.attempt,
    };
    Ok(end(api.node.begin_stream(&name, header, landing).await?))
}

pub async fn load(
    State(api): Shared,
    Path(name): Path<String>,
    Frames(pack, _): Frames,
) -> Answer<wire::Loaded> {
    let loaded_bytes = pack.len() as u64;
    api.node.load_pack(&name, None, pack).await?;
    Ok(Json(wire::Loaded { loaded_bytes }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Finishing {
    /// A new dataset stays held, as more streams are to follow.
    hold: bool,
}

pub async fn finish(
    State(api): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Finishing>,
    Frames(header, _): Frames,
) -> Answer<wire::StreamEnd> {
    Ok(end(api
        .node
        .alter(&name, CopyStep::Finish { header: header.into(), link: None, hold: asked.hold })
        .await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Aborting {
    /// It is refused if another has begun or resumed the stream since.
    attempt: Option<u64>,
}

pub async fn abort(
    State(api): Shared,
    Path(name): Path<String>,
    Query(Aborting { attempt }): Query<Aborting>,
) -> Answer<wire::StreamEnd> {
    Ok(end(api.node.alter(&name, CopyStep::Abort { attempt }).await?))
}
