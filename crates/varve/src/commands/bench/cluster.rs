//! A benchmark on the nodes, from its first request to the removal of its scratch data.

use super::describe::{self, Site};
use super::files;
use super::plan::Plan;
use super::scratch::{self, Scratch};
use super::session::{Session, check_whole};
use super::stop::Stop;
use crate::client::Client;
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::output::{self, Output};
use std::process::ExitCode;
use varve_admin::wire::{BenchNode, NewBench, Status};
use varve_admin::words::{bytes, count};
use varve_bench::report::{Hardware, Raw, Report, Shape, Step};
use varve_bench::{Job, Run, Subject};
use varve_node::PoolReport;

/// Of the room that the pool has left. A benchmark must not fill it for the other clients.
const MOST_PERCENT: u64 = 85;
const DEFAULT_PERCENT: u64 = 25;

pub async fn run(plan: Plan, directory: &Directory, output: Output) -> Result<ExitCode> {
    // Mistakes show before anything is started.
    plan.steps(1, plan.size_bytes.unwrap_or(plan.default_size_bytes))?;
    let mut report = files::begin(plan.kind, &plan.common.reporting)?;
    let raw = files::read_raw(plan.placing.as_ref().map_or(&[], |placing| &placing.raw), &mut report)?;

    let (client, stop) = (Client::connect(directory).await?, Stop::default());
    let work = async {
        let new = NewBench { run: Run::random(), force: false, sink_port: plan.sink_port };
        let mut session = Session::open(client, new, stop.clone()).await?;
        let measured = measure(&plan, raw, &mut session, &mut report).await;
        session.close().await;
        Ok((measured, tidy(&mut session).await))
    };
    let (measured, tidied) = stop.watch("`varve bench clean` removes the scratch data", work).await?;
    if let Err(error) = &tidied {
        output::note(&format!("error: {}", error.message));
    }
    let code = files::finish(report, measured, &plan.common.reporting, output)?;
    Ok(if tidied.is_ok() { code } else { ExitCode::FAILURE })
}

async fn tidy(session: &mut Session) -> Result<()> {
    let found = scratch::find(&mut session.client).await.map_err(|error| Error {
        message: format!("{}; once it is back, `varve bench clean` removes the scratch data", error.message),
        ..error
    })?;
    match found.contains(&session.run) {
        // The next benchmark may have begun, and have taken it for a leftover.
        true => match scratch::remove(&mut session.client, session.run).await {
            Err(error) if error.code == "not_found" => Ok(()),
            removed => removed,
        },
        false => Ok(()),
    }
}

pub async fn clean(directory: &Directory, output: Output) -> Result<ExitCode> {
    let new = NewBench { run: Run::random(), force: true, sink_port: None };
    let mut session = Session::open(Client::connect(directory).await?, new, Stop::default()).await?;
    let swept = sweep(&mut session.client).await;
    session.close().await;
    let (removed, mut stuck) = swept?;
    let line = format!("Removed the scratch data of {}.", count(removed.len() as u64, "benchmark"));
    match stuck.pop() {
        Some(last) => {
            stuck.iter().for_each(|error| output::note(&format!("error: {}", error.message)));
            Err(last)
        }
        None => output.show(&serde_json::json!({ "removed": removed }), [line]).map(|()| ExitCode::SUCCESS),
    }
}

/// The caller has the session, so all scratch data is left over. Gives what it removed, and what it could not.
async fn sweep(client: &mut Client) -> Result<(Vec<Run>, Vec<Error>)> {
    let (mut removed, mut stuck) = (Vec::new(), Vec::new());
    for run in scratch::find(client).await? {
        match scratch::remove(client, run).await {
            Ok(()) => removed.push(run),
            Err(error) if error.code == "not_found" => {}
            Err(error) => stuck.push(error),
        }
    }
    Ok((removed, stuck))
}

fn choose_drivers<'a>(plan: &Plan, up: &'a [BenchNode]) -> Result<Vec<&'a BenchNode>> {
    let (named, is) = (&plan.common.nodes, |node: &BenchNode, name: &String| {
        node.name == *name || node.id.to_string() == *name
    });
    if let Some(name) = named.iter().find(|name| !up.iter().any(|node| is(node, name))) {
        return Err(Error::new("not_found", format!("no node named {name} is up; see `varve node list`")));
    }
    let drivers: Vec<_> =
        up.iter().filter(|node| named.is_empty() || named.iter().any(|name| is(node, name))).collect();
    let is_remote = plan.placing.as_ref().is_some_and(|placing| placing.remote);
    if (plan.sink_port.is_some() && drivers.len() < 2) || (is_remote && up.len() < 2) {
        return Err(Error::invalid("that takes at least two nodes; see `varve node list`"));
    }
    for (name, site) in drivers.iter().filter_map(|node| Some((&node.name, node.standing.site.as_ref()?))) {
        let port = match plan.subject {
            Subject::Volume if site.nbd.is_none() => "NBD",
            Subject::Share { .. } if site.mount.is_none() => "mounts",
            Subject::Bucket { .. } if site.s3.is_none() => "S3",
            _ => continue,
        };
        let advice = "restart it with the port on and TLS optional, or leave it out of --nodes";
        return Err(Error::new(
            "conflict",
            format!("{name} has its port for {port} off, or requires TLS; {advice}"),
        ));
    }
    Ok(drivers)
}

fn scratch_bytes(fills: &[(&str, Job)], drivers: usize) -> u64 {
    let fills = fills.iter().map(|(_, job)| job).filter(|job| job.workload == varve_bench::Workload::Fill);
    let each = |job: &Job| {
        (job.items * u64::from(job.item_bytes)).saturating_mul(u64::from(job.datasets) * drivers as u64)
    };
    fills.map(each).fold(0, u64::saturating_add)
}

/// The steps, on as much data as was asked for, or as the pool has room for.
fn fit(plan: &Plan, pool: &PoolReport, datasets: u32, drivers: usize) -> Result<Vec<Job>> {
    let mut size_bytes = plan.size_bytes.unwrap_or(plan.default_size_bytes);
    // A pool on Ceph may not know its room.
    let room = |percent| {
        if pool.nominal_bytes == 0 && pool.ceph.is_some() {
            u64::MAX
        } else {
            pool.available_bytes / 100 * percent
        }
    };
    loop {
        let steps = plan.steps(datasets, size_bytes)?;
        let needed = scratch_bytes(&plan.preparations(&steps), drivers);
        if plan.size_bytes.is_none() && needed > room(DEFAULT_PERCENT) && size_bytes > 32 << 20 {
            size_bytes /= 2;
        } else if needed > room(MOST_PERCENT) {
            let (needed, name, left) = (bytes(needed), &pool.name, bytes(pool.available_bytes));
            let message = format!(
                "the scratch data would take {needed}, over {MOST_PERCENT}% of the {left} left in pool {name}; ask for less"
            );
            return Err(Error::new("no_space", message));
        } else {
            return Ok(steps);
        }
    }
}

/// Makes the scratch data, and gives the steps to measure on it.
async fn provide(
    plan: &Plan,
    site: &Site<'_>,
    (client, run, stop): (&mut Client, Run, &Stop),
    report: &mut Report,
) -> Result<Vec<Job>> {
    let (Some(placing), Some(pool)) = (&plan.placing, site.pool) else {
        return plan.steps(1, plan.default_size_bytes);
    };
    let most_clients =
        plan.steps(1, plan.default_size_bytes)?.iter().map(|job| job.clients).max().unwrap_or(1);
    let datasets = plan.datasets.unwrap_or(most_clients.min(site.fewest_cores()));
    let mut steps = fit(plan, pool, datasets, site.drivers.len())?;
    let volume_bytes = steps[0].items * u64::from(steps[0].item_bytes);
    let scratch = Scratch { run, placing, drivers: site.drivers, datasets, volume_bytes };
    let (tenant, mut subject) = (scratch.make_tenant(client).await?, plan.subject.clone());
    let up: Vec<_> = site.up.iter().map(|node| &*node.name).collect();
    let owners = scratch.make_datasets(client, &mut subject, &up, || stop.check()).await?;
    steps.iter_mut().for_each(|job| job.subject = subject.clone());
    let total_bytes = scratch_bytes(&plan.preparations(&steps), site.drivers.len());
    describe::scratch(report, &scratch, &tenant, &owners, total_bytes);
    report.cost = placing.pricing.cost(pool.nominal_bytes);
    Ok(steps)
}

async fn measure(plan: &Plan, raw: Raw, session: &mut Session, report: &mut Report) -> Result<()> {
    session.wait_ready().await?;
    let drivers = choose_drivers(plan, &session.nodes)?;
    let (removed, stuck) = sweep(&mut session.client).await?;
    removed.iter().for_each(|run| output::note(&format!("Removed the scratch data that {run} had left.")));
    stuck.iter().for_each(|error| output::note(&format!("warning: {}", error.message)));

    let status: Status = session.client.get("/status").await?;
    let pool = plan.placing.as_ref().map(|placing| {
        let found = status.report.pools.iter().find(|pool| pool.name == placing.pool);
        found.ok_or_else(|| {
            Error::new("not_found", format!("there is no pool named {}; see `varve pool list`", placing.pool))
        })
    });
    let site = Site { status: &status, pool: pool.transpose()?, up: &session.nodes, drivers: &drivers };
    let steps = provide(plan, &site, (&mut session.client, session.run, &session.stop), report).await?;
    site.describe(report);
    let hardware: Option<Hardware> = site.hardware(raw);
    let drivers: Vec<_> = drivers.iter().map(|node| node.id).collect();

    for (label, job) in plan.preparations(&steps) {
        output::note(&format!("{label} the scratch data."));
        session
            .step(label, &job, &drivers)
            .await?
            .iter()
            .try_for_each(|(_, outcome)| check_whole(label, outcome))?;
    }
    for (number, job) in steps.iter().enumerate() {
        let nodes = drivers.len() as u32;
        output::note(&format!("Step {} of {}: {}.", number + 1, steps.len(), Shape::of(job, nodes).title()));
        let mut step = Step::new(job, nodes, &session.step("", job, &drivers).await?);
        hardware.iter().for_each(|hardware| hardware.weigh(&mut step));
        report.add(step);
    }
    Ok(())
}
