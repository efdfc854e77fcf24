//! Adds a point for each dataset. Its snapshot stays in the cluster, as the base of the next one.

use super::Report;
use crate::client::segment;
use crate::error::{Error, Result};
use crate::output::Bar;
use crate::streams::{Span, Streams, interruption, stamp_of};
use std::collections::BTreeSet;
use std::time::SystemTime;
use varve_admin::wire;
use varve_admin::words::compact_date;
use varve_backup::{Lock, Point, Points, Repository};
use varve_node::{Retention, TenantInfo};
use varve_stream::{Frame, Position};

pub struct Plan {
    /// None stands for all.
    pub datasets: Vec<String>,
    pub together: bool,
    pub full: bool,
    /// Without one, every point is kept.
    pub keep: Option<Retention>,
}

struct Saver<'a> {
    repository: &'a Repository,
    lock: &'a mut Lock,
    streams: Streams,
    points: Points,
    /// The name of this run's snapshots.
    snapshot: String,
}

impl Saver<'_> {
    async fn all_datasets(&mut self, report: &mut Report) -> Result<Vec<String>> {
        let client = self.streams.client().await?;
        let mut all = client
            .get::<wire::Volumes>("/volumes")
            .await?
            .volumes
            .into_iter()
            .map(|found| found.info.name)
            .collect::<Vec<_>>();
        all.extend(
            client.get::<wire::Shares>("/shares").await?.shares.into_iter().map(|found| found.info.name),
        );
        all.extend(
            client.get::<wire::Buckets>("/buckets").await?.buckets.into_iter().map(|found| found.info.name),
        );
        let mut ready = Vec::new();
        for name in all {
            match self.streams.look(&name).await {
                Ok(end) if end.held || end.importing => report.skipped.push(name),
                _ => ready.push(name),
            }
        }
        Ok(ready)
    }

    async fn take_snapshots(&mut self, datasets: &[String]) -> Result<()> {
        let new = wire::NewSnapshots { datasets: datasets.to_vec(), name: self.snapshot.clone() };
        self.streams.client().await?.post::<wire::Snapshots>("/snapshots", &new).await.map(drop)
    }

    /// `is_whole` says which points may be built on.
    async fn save(&mut self, dataset: &str, is_whole: impl Fn(&Point) -> bool) -> Result<Point> {
        let end = self.streams.look(dataset).await?;
        let stamps = BTreeSet::from_iter(end.snapshots.iter().map(|found| found.stamp.as_str()));
        let has = |stamp: u64| stamps.contains(format!("{stamp:016x}").as_str());
        let (base, id) =
            (self.points.base_for(dataset, has, is_whole), u64::from_le_bytes(varve_backup::random()?));
        let base_stamp = base.map(|base| format!("{:016x}", base.header.stamp));
        let span = Span { dataset, stamp: stamp_of(&end, &self.snapshot)?, base: base_stamp.as_deref() };
        let tenant: TenantInfo =
            self.streams.client().await?.get(&format!("/tenants/{}", segment(&end.tenant))).await?;
        let mut point = Point {
            id,
            backup: self.repository.id,
            identity: end.identity,
            lineage: self.points.lineage_of(dataset, end.identity, has).unwrap_or(id),
            number: self.points.all.last().map_or(1, |last| last.number + 1),
            base: base.map(|base| base.id),
            header: Frame::decode(&self.streams.header(&span).await?)?.header()?,
            tenant: tenant.name,
            is_encrypted: tenant.encrypt,
            ..Point::default()
        };
        let (bar, mut position) = (Bar::new("Backing up"), Position::START);
        let mut next = self.streams.pack(&span, &mut position).await?;
        while let Some(pack) = next {
            let (read, added) = tokio::join!(
                self.streams.pack(&span, &mut position),
                self.repository.add_pack(self.lock, &mut point, pack)
            );
            next = added.map_err(Error::from).and(read)?;
            bar.set(
                point.stored_bytes,
                if point.base.is_some() { 0 } else { end.stored_bytes }.max(point.stored_bytes),
            );
        }
        self.repository.commit(self.lock, &point).await?;
        Ok(point)
    }

    /// Deletes this backup's snapshots of the dataset, all but that of its newest point.
    async fn tidy(&mut self, dataset: &str) -> Result<()> {
        let base = self.points.of(dataset).last().map(|point| format!("{:016x}", point.header.stamp));
        for found in self.streams.look(dataset).await?.snapshots {
            if found.name.starts_with(&self.repository.snapshot_prefix())
                && Some(&found.stamp) != base.as_ref()
            {
                let route = format!("/datasets/{}/snapshots/{}", segment(dataset), segment(&found.name));
                // A mirror may be sending it.
                let _ = self.streams.client().await?.delete::<wire::Deleted>(&route).await;
            }
        }
        Ok(())
    }

    async fn run(
        mut self,
        Plan { mut datasets, together, full, keep }: Plan,
        report: &mut Report,
    ) -> Result<()> {
        if datasets.is_empty() {
            datasets = self.all_datasets(report).await?;
        }
        let datasets = Vec::from_iter(BTreeSet::from_iter(datasets));
        let is_there = self.repository.take_stock().await?;
        if together && !datasets.is_empty() {
            self.take_snapshots(&datasets).await?;
        }
        for dataset in &datasets {
            self.lock.keep().await?;
            let taken =
                if together { Ok(()) } else { self.take_snapshots(std::slice::from_ref(dataset)).await };
            match async {
                taken?;
                self.save(dataset, |point| !full && is_there(point)).await
            }
            .await
            {
                Ok(point) => {
                    report.note(dataset, Ok(&point));
                    self.points.all.push(point.clone());
                    let expired = keep.map(|keep| self.points.expired(&point, keep)).unwrap_or_default();
                    match self.repository.remove(self.lock, expired.iter().map(Point::name)).await {
                        Ok(()) => report.removed_points += expired.len() as u64,
                        Err(error) => {
                            report.note(dataset, Err(error.about("older points cannot be removed").into()))
                        }
                    }
                }
                Err(error) => report.note(dataset, Err(error)),
            }
            // What is left is deleted by the next run.
            let _ = self.tidy(dataset).await;
        }
        report.note_damaged(&self.points);
        if let Err(error) = self.repository.sweep(self.lock).await.and(self.repository.mend_config().await) {
            report.note("tidying", Err(error.into()));
        }
        Ok(())
    }
}

pub async fn run(repository: &Repository, streams: Streams, plan: Plan, report: &mut Report) -> Result<()> {
    let mut lock = repository.lock().await?;
    let save = async {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let snapshot = format!(
            "{}{}.{:03}",
            repository.snapshot_prefix(),
            compact_date(now.as_secs()),
            now.subsec_millis()
        );
        let points = repository.points().await?;
        Saver { repository, lock: &mut lock, streams, points, snapshot }.run(plan, report).await
    };
    let outcome = tokio::select! {
        outcome = save => outcome,
        error = interruption() => Err(error),
    };
    lock.release().await;
    outcome
}
