//! Makes datasets from points. Each appears whole or not at all, and none that exists is touched.

use super::Report;
use crate::client::segment;
use crate::error::{Error, Result};
use crate::output::Bar;
use crate::streams::{Landing, Streams, interruption};
use varve_admin::wire;
use varve_backup::{Point, Points, Repository};
use varve_node::TenantInfo;
use varve_stream::Frame;

struct Restorer<'a> {
    repository: &'a Repository,
    streams: Streams,
    landing: Landing,
}

impl Restorer<'_> {
    /// The point's own tenant is made if it is not there. What was encrypted goes into no other that is not.
    async fn tenant_for(&mut self, point: &Point) -> Result<String> {
        if let Some(tenant) = &self.landing.tenant {
            return Ok(tenant.clone());
        }
        let (client, name) = (self.streams.client().await?, point.tenant.clone());
        let tenant: TenantInfo = match client.get(&format!("/tenants/{}", segment(&name))).await {
            Err(error) if error.code == "not_found" => {
                let new = wire::TenantSettings {
                    name: Some(name.clone()),
                    encrypt: Some(point.is_encrypted),
                    ..Default::default()
                };
                client.post("/tenants", &new).await?
            }
            found => found?,
        };
        if point.is_encrypted && !tenant.encrypt {
            let advice = format!("run `varve tenant set {name} --encrypt`, or choose a tenant with --tenant");
            return Err(Error::new(
                "conflict",
                format!("it was encrypted, and the tenant {name} does not encrypt here; {advice}"),
            ));
        }
        Ok(name)
    }

    /// The first of the chain has been begun.
    async fn apply(&mut self, name: &str, chain: &[&Point]) -> Result<()> {
        let (bar, mut done_bytes) = (Bar::new("Restoring"), 0);
        for (at, point) in chain.iter().enumerate() {
            let (header, mut reader) =
                (Frame::Header(point.header.clone()).encode(), self.repository.read(point));
            self.streams.begin(name, header.clone(), &Landing::default(), false).await?;
            let mut next = reader.next().await?;
            while let Some(pack) = next {
                done_bytes += pack.len() as u64;
                let (read, loaded) = tokio::join!(reader.next(), self.streams.load(name, pack));
                next = loaded.and(read.map_err(Error::from))?;
                bar.set(done_bytes, chain.iter().map(|point| point.stored_bytes).sum());
            }
            let end = self.streams.finish(name, header, at + 1 < chain.len()).await?;
            // So the dataset never takes more room than two of its points.
            for older in end.snapshots.iter().rev().skip(1) {
                let route = format!("/datasets/{}/snapshots/{}", segment(name), segment(&older.name));
                let _ = self.streams.client().await?.delete::<wire::Deleted>(&route).await;
            }
        }
        Ok(())
    }

    /// The outer error ends the whole command.
    async fn restore(&mut self, points: &Points, point: &Point, name: &str) -> Result<Result<()>> {
        let begin = async {
            let chain = points.chain(point)?;
            if let Ok(end) = self.streams.look(name).await {
                let advice = if end.held {
                    format!("run `varve receive {name} --abort`")
                } else {
                    "delete it".to_owned()
                };
                return Err(Error::new(
                    "conflict",
                    format!("the {} exists; {advice}, or restore with --as", end.kind),
                ));
            }
            let landing = Landing { tenant: Some(self.tenant_for(point).await?), ..self.landing.clone() };
            self.streams
                .begin(name, Frame::Header(chain[0].header.clone()).encode(), &landing, false)
                .await
                .map(|_| chain)
        };
        let chain = match begin.await {
            Ok(chain) => chain,
            Err(error) => return Ok(Err(error)),
        };
        let (failure, is_fatal) = tokio::select! {
            outcome = self.apply(name, &chain) => match outcome {
                Ok(()) => return Ok(Ok(())),
                Err(failure) => (failure, false),
            },
            failure = interruption() => (failure, true),
        };
        let failure = self.streams.undo(name, failure).await;
        if is_fatal { Err(failure) } else { Ok(Err(failure)) }
    }
}

pub async fn run(
    repository: &Repository,
    streams: Streams,
    (datasets, name): (Vec<String>, Option<String>),
    landing: Landing,
    report: &mut Report,
) -> Result<()> {
    let points = repository.points().await?;
    let find = |wanted: &str| {
        wanted
            .split_once('@')
            .map_or_else(|| points.find(wanted, None), |(dataset, point)| points.find(dataset, Some(point)))
    };
    let all = if datasets.is_empty() {
        Vec::from_iter(points.datasets())
    } else {
        datasets.iter().map(String::as_str).collect()
    };
    let chosen: Vec<_> = all.into_iter().map(find).collect::<std::result::Result<_, _>>()?;
    // One of them may be newer than what is restored.
    if datasets.is_empty() || datasets.iter().any(|wanted| !wanted.contains('@')) {
        report.note_damaged(&points);
    }
    let mut restorer = Restorer { repository, streams, landing };
    for point in chosen {
        let name = name.as_ref().unwrap_or(&point.header.dataset);
        report.note(name, restorer.restore(&points, point, name).await?.map(|()| point));
    }
    Ok(())
}
