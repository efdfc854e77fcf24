use super::{Answer, Asker, Shared, Whose};
use crate::error::ApiError;
use crate::health::Severity;
use crate::watch::{now_unix, rates, webhooks};
use crate::wire;
use axum::Json;
use axum::extract::{Query, State};
use serde::Deserialize;
use std::collections::BTreeMap;
use varve_node::traffic::Counts;
use varve_node::{Role, Upgrade};

const MOST_BUSY: usize = 20;

pub async fn whoami(asker: Asker) -> Json<wire::WhoAmI> {
    let token = asker.0.0;
    Json(wire::WhoAmI {
        role: token.as_ref().map_or(Role::ClusterAdmin, |token| token.role),
        name: token.as_ref().map(|token| token.name.clone()),
        tenant: token.and_then(|token| token.tenant),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Over {
    span: wire::Span,
}

pub async fn history(State(api): Shared, Query(over): Query<Over>) -> Json<wire::History> {
    Json(api.watch.history(over.span))
}

pub async fn top(State(api): Shared, whose: Whose) -> Answer<wire::Busiest> {
    let (reading, mut own, mut datasets) = (api.watch.reading(), Counts::default(), vec![]);
    let known = if reading.datasets.is_empty() {
        vec![]
    } else {
        api.node.datasets(None, whose.0.as_deref()).await?
    };
    let mut known: BTreeMap<_, _> = known.into_iter().map(|info| (info.identity, info)).collect();
    for (identity, counts) in &reading.datasets {
        if let Some(info) = known.remove(identity) {
            own.add(counts);
            datasets.push(wire::Busy {
                name: info.name,
                kind: info.kind,
                tenant: info.tenant,
                load: rates(counts, reading.seconds),
            });
        }
    }
    datasets.truncate(MOST_BUSY);
    let total = rates(if whose.0.is_some() { &own } else { &reading.total }, reading.seconds);
    Ok(Json(wire::Busiest { seconds: reading.seconds, total, datasets }))
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Newest {
    limit: Option<usize>,
}

pub async fn events(State(api): Shared, Query(newest): Query<Newest>) -> Json<wire::Events> {
    Json(wire::Events { events: api.watch.events(newest.limit.unwrap_or(100)) })
}

pub async fn forecasts(State(api): Shared) -> Json<wire::Forecasts> {
    Json(wire::Forecasts { forecasts: api.watch.forecasts() })
}

pub async fn working_set(State(api): Shared) -> Answer<wire::WorkingSet> {
    Ok(Json(crate::watch::working_set(&api.node).await?))
}

pub async fn doctor(State(api): Shared) -> Json<wire::Findings> {
    let problems = api.watch.problems_with(&crate::copies::Copies::gather(&api.node).await);
    Json(wire::Findings { findings: crate::doctor::examine(&api.node, problems).await })
}

pub async fn alerts(State(api): Shared, asker: Asker) -> Json<wire::Alerts> {
    let (map, hides) = (api.node.map(), asker.0.0.is_some_and(|token| token.role != Role::ClusterAdmin));
    let webhooks =
        map.webhooks.iter().map(|url| if hides { webhooks::redacted(url) } else { url.clone() }).collect();
    Json(wire::Alerts { webhooks, auto_drain: map.auto_drain })
}

pub async fn edit_alerts(
    api: Shared,
    asker: Asker,
    Json(edit): Json<wire::EditAlerts>,
) -> Answer<wire::Alerts> {
    webhooks::check(edit.webhooks.as_deref().unwrap_or_default()).map_err(ApiError::invalid)?;
    api.node.set_alerts(edit.webhooks, edit.auto_drain).await?;
    Ok(alerts(api, asker).await)
}

pub async fn test_alerts(State(api): Shared) -> Json<wire::Deliveries> {
    let [code, message, advice] = ["test", "This is a test.", "Nothing is wrong."].map(str::to_owned);
    let event = wire::Event {
        unix: now_unix(),
        code,
        severity: Severity::Notice,
        state: wire::EventState::Raised,
        message,
        advice,
    };
    Json(wire::Deliveries {
        deliveries: webhooks::post(&api.node, api.node.map().webhooks.clone(), &event).await,
    })
}

pub async fn upgrade(State(api): Shared) -> Answer<Upgrade> {
    Ok(Json(api.node.upgrade().await?))
}

pub async fn finish_upgrade(State(api): Shared) -> Answer<Upgrade> {
    Ok(Json(api.node.finish_upgrade().await?))
}
