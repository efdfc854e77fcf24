//! Passes the requests of `varve bench` on to every node that is up.
//!
//! Invariant: load goes only to datasets of the run's scratch tenant, and only to addresses that the
//! nodes themselves have given.

use super::{Answer, Api, Created, Shared, created};
use crate::error::ApiError;
use crate::watch::BENCH_TOPIC;
use crate::wire;
use axum::Json;
use axum::extract::{Path, State};
use futures_util::{StreamExt, stream};
use std::collections::BTreeSet;
use std::net::SocketAddr;
use varve_bench::nodes::{Opening, Order, Request, Seat, Standing};
use varve_bench::{Run, Subject};
use varve_node::{Error, ErrorKind, NodeId};

const NODES_AT_ONCE: usize = 128;
/// A node under full load may miss an inquiry's deadline.
const TRIES: usize = 4;

fn run_named(name: &str) -> Result<Run, ApiError> {
    Run::parse(name).ok_or_else(|| ApiError::not_found("there is no such benchmark"))
}

fn conflict(message: &str) -> ApiError {
    Error::new(ErrorKind::Conflict, message).into()
}

async fn ask(api: &Api, id: u32, name: String, request: Request) -> Result<wire::BenchNode, Error> {
    let topic = BENCH_TOPIC.to_owned() + &serde_json::to_string(&request).expect("it is plain data");
    for _ in 0..TRIES {
        let answer = api.node.inquire(NodeId(id), &topic).await;
        if let Some(answer) =
            answer.and_then(|text| serde_json::from_str::<Result<Standing, Error>>(&text).ok())
        {
            let standing = answer.map_err(|error| error.about(&name))?;
            return Ok(wire::BenchNode { id, name, standing });
        }
    }
    Err(Error::new(
        ErrorKind::Unavailable,
        format!("{name} does not answer, or its release has no benchmarks"),
    ))
}

/// `request` gets each node's id and its cluster address. All are asked, also if one fails.
async fn ask_all(api: &Api, request: impl Fn(u32, &str) -> Request) -> Result<wire::Bench, ApiError> {
    let up = api.node.roster().nodes.into_iter().filter(|(_, is_up)| *is_up);
    let asks: Vec<_> =
        up.map(|(node, _)| ask(api, node.id, node.name, request(node.id, &node.address))).collect();
    let answers: Vec<_> = stream::iter(asks).buffered(NODES_AT_ONCE).collect().await;
    Ok(wire::Bench { nodes: answers.into_iter().collect::<Result<_, _>>()? })
}

pub async fn open(State(api): Shared, Json(new): Json<wire::NewBench>) -> Created<wire::Bench> {
    let (wire::NewBench { run, force, sink_port }, map) = (new, api.node.map());
    if map.nodes.len() > 1 && map.format() < 2 {
        return Err(conflict(
            "a benchmark cannot run until the upgrade is finished; see `varve upgrade status`",
        ));
    }
    let open = |_, address: &str| {
        let own = address.parse::<SocketAddr>().ok();
        let sink = own.zip(sink_port).map(|(own, port)| SocketAddr::new(own.ip(), port));
        Request::Open { opening: Opening { run, sink }, force }
    };
    let opened = ask_all(&api, open).await;
    if opened.is_err() {
        let _ = ask_all(&api, |_, _| Request::Close(run)).await;
    }
    created(opened?)
}

pub async fn show(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Bench> {
    let run = run_named(&name)?;
    ask_all(&api, |_, _| Request::Look(run)).await.map(Json)
}

pub async fn close(State(api): Shared, Path(name): Path<String>) -> Answer<wire::Deleted> {
    let run = run_named(&name)?;
    ask_all(&api, |_, _| Request::Close(run)).await?;
    Ok(Json(wire::Deleted { deleted: name }))
}

async fn check_scratch(api: &Api, run: Run, datasets: u32) -> Result<(), ApiError> {
    let tenant = api.node.tenant(&run.to_string()).await?;
    let own: BTreeSet<_> =
        api.node.datasets(None, Some(&tenant.name)).await?.into_iter().map(|dataset| dataset.name).collect();
    let is_scratch =
        tenant.email == Some(run.email()) && (0..datasets).all(|number| own.contains(&run.dataset(number)));
    is_scratch.then_some(()).ok_or_else(|| conflict("a benchmark runs only on its own scratch datasets"))
}

pub async fn step(
    State(api): Shared,
    Path(name): Path<String>,
    Json(wire::BenchStep { step, job, nodes }): Json<wire::BenchStep>,
) -> Answer<wire::Bench> {
    let run = run_named(&name)?;
    job.check()?;
    let all = ask_all(&api, |_, _| Request::Look(run)).await?.nodes;
    let drivers = all.iter().filter(|node| nodes.contains(&node.id)).count();
    if nodes.is_empty() || drivers != nodes.len() {
        return Err(ApiError::invalid("`nodes` must name nodes that are up, each once"));
    }
    match job.subject {
        Subject::Drive => return Err(ApiError::invalid("a drive is measured by `varve bench drive` itself")),
        Subject::Network => {}
        _ => check_scratch(&api, run, job.datasets * nodes.len() as u32).await?,
    }
    let order = |id, _: &str| {
        let place = nodes.iter().position(|other| *other == id);
        let next =
            place.and_then(|place| all.iter().find(|node| node.id == nodes[(place + 1) % nodes.len()]));
        let seat = place.map(|place| Seat { number: place as u32, of: nodes.len() as u32 });
        Request::Order(
            run,
            Order { step, job: job.clone(), seat, peer: next.and_then(|node| node.standing.sink) },
        )
    };
    ask_all(&api, order).await.map(Json)
}
