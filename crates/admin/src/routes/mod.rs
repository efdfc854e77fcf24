//! The routes of `/api/v1`. They are a promise: one may be added, but none changed or removed.

mod addresses;
mod bench;
mod buckets;
mod drives;
mod exports;
mod imports;
mod keys;
mod mirrors;
mod nodes;
mod openapi;
mod pools;
mod shares;
mod snapshots;
mod streams;
mod tenants;
mod tokens;
mod underway;
mod usage;
mod volumes;
mod watch;

use crate::access::{self, Principal};
use crate::copies::Copies;
use crate::error::ApiError;
use crate::pace::{self, Pace};
use crate::server::{Config, JoinTokens, ObjectGateway, ShareGateways, VolumeUris};
use crate::{health, wire, words};
use axum::extract::{FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::{Json, Router};
use openapi::{Routes, delete, get, patch, post, put};
use serde::Deserialize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use underway::Underway;
use varve_node::{DatasetInfo, Kind, Node, ScrubReport};

pub(crate) struct Api {
    pub node: Node,
    volume_uris: VolumeUris,
    objects: ObjectGateway,
    shares: ShareGateways,
    site: Arc<dyn varve_fabric::Site>,
    watch: Arc<crate::Watch>,
    scrub_every: Option<Duration>,
    join_tokens: Option<JoinTokens>,
    /// Drives being added, by path, and datasets changing pool, by name.
    preparing: Underway<PathBuf>,
    moving: Underway<String>,
    pace: Mutex<Pace>,
}

impl Api {
    pub fn new(
        node: Node,
        Config { volume_uris, objects, shares, site, watch, join_tokens, scrub_every, .. }: Config,
    ) -> Api {
        let (preparing, moving, pace) = Default::default();
        Api {
            node,
            volume_uris,
            objects,
            shares,
            site,
            watch,
            scrub_every,
            join_tokens,
            preparing,
            moving,
            pace,
        }
    }

    fn nfs_uris(&self, path: &str) -> Vec<String> {
        self.shares.nfs.iter().map(|address| format!("{}:/{path}", words::host(address.ip()))).collect()
    }

    fn dataset(&self, info: DatasetInfo) -> wire::Dataset {
        let uris = match info.kind {
            Kind::Volume => (self.volume_uris)(&info.name),
            Kind::Share => self.nfs_uris(&info.name),
            Kind::Bucket => self.objects.url.iter().map(|url| format!("{url}/{}", info.name)).collect(),
        };
        wire::Dataset { uris, info }
    }

    async fn datasets(&self, kind: Kind, whose: Whose) -> Result<Vec<wire::Dataset>, ApiError> {
        let datasets = self.node.datasets(Some(kind), whose.0.as_deref()).await?;
        Ok(datasets.into_iter().map(|info| self.dataset(info)).collect())
    }

    async fn relocate(&self, kind: Kind, name: String, to: wire::Move) -> Answer<wire::Dataset> {
        let moved = match (to.node, to.pool) {
            (Some(node), None) => self.node.move_to_node(kind, &name, &node).await,
            (None, Some(pool)) => {
                let progress = self.moving.begin(&name, format!("{kind} {name} is already being moved"))?;
                let moved = self.node.move_to_pool(kind, &name, &pool, progress).await;
                self.moving.end(&name);
                moved
            }
            _ => return Err(ApiError::invalid("name either a node or a pool to move to")),
        };
        Ok(Json(self.dataset(moved?)))
    }
}

/// The tenant that a listing is narrowed to, by its query or by the token.
struct Whose(Option<String>);

impl<S: Sync> FromRequestParts<S> for Whose {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Named {
            tenant: Option<String>,
        }
        let Query(Named { tenant }) =
            Query::try_from_uri(&head.uri).map_err(|error| ApiError::invalid(error.body_text()))?;
        head.extensions.get::<Principal>().expect("the guard has said who asks").narrow(tenant).map(Self)
    }
}

type Asker = axum::Extension<Principal>;

/// The query of a dataset's deletion.
#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct DeleteOptions {
    with_snapshots: bool,
    force: bool,
}

type Shared = State<Arc<Api>>;
type Answer<T> = Result<Json<T>, ApiError>;
type Created<T> = Result<(StatusCode, Json<T>), ApiError>;

fn created<T>(body: T) -> Created<T> {
    Ok((StatusCode::CREATED, Json(body)))
}

pub(crate) fn router(api: Api) -> Router {
    let routes = Routes::default()
        .route("/status", get(status))
        .route("/whoami", get(watch::whoami))
        .route("/history", get(watch::history))
        .route("/top", get(watch::top))
        .route("/events", get(watch::events))
        .route("/forecasts", get(watch::forecasts))
        .route("/working-set", get(watch::working_set))
        .route("/doctor", get(watch::doctor))
        .route("/alerts", get(watch::alerts).patch(watch::edit_alerts))
        .route("/alerts/test", post(watch::test_alerts))
        .route("/upgrade", get(watch::upgrade))
        .route("/upgrade/finish", post(watch::finish_upgrade))
        .route("/bench", post(bench::open))
        .route("/bench/{run}", get(bench::show).delete(bench::close))
        .route("/bench/{run}/steps", post(bench::step))
        .route("/scrub", get(scrub).post(start_scrub))
        .route("/pools", get(pools::list).post(pools::create))
        .route("/pools/{name}", get(pools::show).patch(pools::edit).delete(pools::delete))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{name}", get(volumes::show).delete(volumes::delete))
        .route("/volumes/{name}/grow", post(volumes::grow))
        .route("/volumes/{name}/rename", post(volumes::rename))
        .route("/volumes/{name}/allow", put(volumes::allow).patch(volumes::edit_allow))
        .route("/volumes/{name}/move", post(volumes::relocate))
        .route("/volumes/{name}/flash", put(volumes::set_flash))
        .route("/volumes/{name}/exports", get(exports::list))
        .route("/volumes/{name}/exports/{protocol}", patch(exports::export).delete(exports::unexport))
        .route("/volumes/{name}/reservations", get(exports::reservations).delete(exports::clear_reservations))
        .route("/addresses", get(addresses::list).post(addresses::add))
        .route("/addresses/{ip}", delete(addresses::remove))
        .route("/addresses/{ip}/move", post(addresses::relocate))
        .route("/dns-name", put(addresses::set_name))
        .route("/shares", get(shares::list).post(shares::create))
        .route("/shares/{name}", get(shares::show).delete(shares::delete))
        .route("/shares/{name}/limit", put(shares::set_limit))
        .route("/shares/{name}/move", post(shares::relocate))
        .route("/shares/{name}/allow", put(shares::allow).patch(shares::edit_allow))
        .route("/shares/{name}/nfs", patch(shares::export_nfs))
        .route("/shares/{name}/smb", put(shares::export_smb).delete(shares::unexport_smb))
        .route("/shares/{name}/joins", post(shares::join).delete(shares::unjoin))
        .route("/shares/{name}/mount", post(shares::mount))
        .route("/shares/{name}/keys", get(shares::keys).post(shares::create_key))
        .route("/shares/{name}/keys/{key}", delete(shares::revoke_key))
        .route("/shares/{name}/users", get(shares::users).post(shares::add_user))
        .route("/shares/{name}/users/{user}", delete(shares::remove_user))
        .route("/shares/{name}/users/{user}/password", put(shares::set_password))
        .route("/buckets", get(buckets::list).post(buckets::create))
        .route("/buckets/{name}", get(buckets::show).delete(buckets::delete))
        .route("/buckets/{name}/move", post(buckets::relocate))
        .route("/tenants", get(tenants::list).post(tenants::create))
        .route("/tenants/{name}", get(tenants::show).patch(tenants::edit).delete(tenants::delete))
        .route("/tenants/{name}/rotate-key", post(tenants::rotate_key))
        .route("/tenants/{name}/usage", get(usage::of_tenant))
        .route("/secret", get(tenants::secret))
        .route("/secret/rotate", post(tenants::rotate_secret))
        .route("/tokens", get(tokens::list).post(tokens::create))
        .route("/tokens/{name}", delete(tokens::revoke))
        .route("/audit", get(tokens::audit))
        .route("/tenants/{name}/keys", post(keys::create))
        .route("/tenants/{name}/keys/{key}", get(keys::show).patch(keys::edit).delete(keys::revoke))
        .route("/tenants/{name}/keys/{key}/rotate", post(keys::rotate))
        .route("/keys", get(keys::list))
        .route("/moves", get(volumes::moves))
        // Every kind of dataset snapshots alike, and `NAME@SNAP` does not say which kind it names.
        .route("/snapshots", get(snapshots::list_all).post(snapshots::create_together))
        .route("/datasets/{name}/snapshots", get(snapshots::list).post(snapshots::create))
        .route("/datasets/{name}/snapshots/{snapshot}", delete(snapshots::delete))
        .route("/datasets/{name}/snapshots/{snapshot}/clones", post(snapshots::clone))
        .route("/datasets/{name}/snapshots/{snapshot}/usage", get(usage::of_snapshot))
        .route("/datasets/{name}/usage", get(usage::of_dataset))
        .route("/datasets/{name}/rate", patch(usage::set_rate))
        .route("/datasets/{name}/rollback", post(snapshots::rollback))
        .route("/schedules", get(snapshots::schedules))
        .route("/schedules/{name}", put(snapshots::set_schedule).delete(snapshots::delete_schedule))
        .route("/imports", get(imports::list).post(imports::begin))
        .route("/imports/{name}", get(imports::show).patch(imports::edit))
        .route("/streams/{name}", get(streams::show).delete(streams::abort))
        .route("/streams/{name}/frames", get(streams::send).put(streams::load))
        .route("/streams/{name}/begin", post(streams::begin))
        .route("/streams/{name}/finish", post(streams::finish))
        .route("/peers", get(mirrors::peers))
        .route("/peers/{name}", put(mirrors::pair).delete(mirrors::unpair))
        .route("/mirrors", get(mirrors::list).post(mirrors::create))
        .route("/mirrors/{name}", get(mirrors::show).patch(mirrors::edit).delete(mirrors::delete))
        .route("/mirrors/{name}/sync", post(mirrors::sync))
        .route("/mirrors/{name}/switch", post(mirrors::switch))
        .route("/mirrors/{name}/promote", post(mirrors::promote))
        .route("/mirrors/{name}/rejoin", post(mirrors::rejoin))
        .route("/drives", get(drives::list).post(drives::add))
        .route("/drives/{id}", get(drives::show))
        .route("/drives/{id}/drain", put(drives::drain).delete(drives::cancel_drain))
        .route("/drives/{id}/replace", post(drives::replace))
        .route("/nodes", get(nodes::list))
        .route("/nodes/{node}/drain", put(nodes::drain).delete(nodes::cancel_drain))
        .route("/nodes/{node}/maintenance", put(nodes::begin_maintenance).delete(nodes::end_maintenance))
        .route("/grace", put(nodes::set_grace))
        .route("/join-tokens", post(nodes::make_token));
    let api = Arc::new(api);
    let access = axum::middleware::from_fn_with_state(api.clone(), access::admit);
    let routes = Router::new().nest(wire::PREFIX, routes.with_description());
    routes.route("/metrics", axum::routing::get(metrics)).route_layer(access).with_state(api)
}

async fn metrics(State(api): Shared) -> impl IntoResponse {
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        crate::metrics::page(&api.node, &api.watch).await,
    )
}

async fn status(State(api): Shared) -> Json<wire::Status> {
    let (report, copies) = tokio::join!(api.node.report(), Copies::gather(&api.node));
    let mut pace = api.pace.lock().unwrap_or_else(PoisonError::into_inner);
    Json(wire::Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        health: health::assess_with(&report, api.watch.problems_with(&copies)),
        sound: health::is_sound(&report),
        repair: pace.observe(Instant::now(), pace::remaining_bytes(&report)),
        scrub_every_seconds: api.scrub_every.map(|every| every.as_secs()),
        mirrors: copies.mirrors,
        imports: copies.imports,
        report,
    })
}

async fn scrub(State(api): Shared) -> Json<ScrubReport> {
    Json(api.node.report().await.scrub)
}

async fn start_scrub(State(api): Shared) -> (StatusCode, Json<wire::ScrubStarted>) {
    (StatusCode::ACCEPTED, Json(wire::ScrubStarted { run: api.node.start_scrub().await }))
}
