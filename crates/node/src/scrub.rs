//! Runs scrubs, one at a time, over all drives and stores.

use crate::calls::{RefreshDrives, Scrub};
use crate::control::{Control, lock};
use crate::report::ScrubReport;
use futures_util::future::join_all;
use std::sync::{Arc, Mutex};
use tokio::sync::Notify;
use varve_client::Client;
use varve_cluster::{ScrubRecord, StoreId};
use varve_io::{Result, error};
use varve_store::Scrubbed;

/// A store may change owners while it is scrubbed.
const ATTEMPTS: u32 = 3;

#[derive(Default)]
pub struct Scrubber {
    /// With the run that was last asked for.
    state: Mutex<(ScrubReport, u64)>,
    requested: Notify,
}

impl Scrubber {
    pub fn report(&self) -> ScrubReport {
        lock(&self.state).0.clone()
    }

    pub fn is_busy(&self) -> bool {
        let (report, asked) = &*lock(&self.state);
        report.running || *asked > report.run
    }

    /// The number of a run that has not begun yet.
    pub fn request(&self) -> u64 {
        let (report, asked) = &mut *lock(&self.state);
        *asked = report.run + 1;
        self.requested.notify_one();
        *asked
    }

    fn update(&self, change: impl FnOnce(&mut ScrubReport)) {
        change(&mut lock(&self.state).0);
    }

    pub async fn load(&self, control: &Control) -> Result<()> {
        self.reload(control).await?;
        if self.report().last_finished_unix == 0 { self.stamp(control).await } else { Ok(()) }
    }

    /// Another node may have run the last scrub.
    pub async fn reload(&self, control: &Control) -> Result<()> {
        if let Some(stored) = control.records().get::<ScrubRecord>("").await? {
            self.update(|report| report.last_finished_unix = stored.record.last_finished_unix);
        }
        Ok(())
    }

    async fn stamp(&self, control: &Control) -> Result<()> {
        let last_finished_unix = control.platform.unix_seconds();
        self.update(|report| report.last_finished_unix = last_finished_unix);
        let revision = control.records().get::<ScrubRecord>("").await?.map(|stored| stored.revision);
        let record = ScrubRecord { last_finished_unix };
        match control.records().swap("", revision.unwrap_or_default(), Some(&record)).await {
            Err(error) if error.kind != varve_io::ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }
}

impl Control {
    /// A drive's label and table are only read at the next start, so they are written afresh.
    pub async fn refresh_drives(&self) {
        join_all(self.shelf.inventory().up_drives().map(|drive| drive.refresh())).await;
    }

    pub async fn scrub_store(
        &self,
        store: StoreId,
        checked: impl Fn(u64) + Send + 'static,
    ) -> Result<Scrubbed> {
        let scrub = move |client: Client| async move { client.owned(store)?.scrub(checked).await };
        self.cores.run(self.cores.owner(store).unwrap_or_default(), scrub).await
    }
}

pub async fn scrub_on_request(control: Arc<Control>) {
    let scrubber = &control.scrubber;
    loop {
        while !scrubber.is_busy() {
            scrubber.requested.notified().await;
        }
        scrubber.update(|report| {
            let (run, last_finished_unix) = (report.run + 1, report.last_finished_unix);
            *report = ScrubReport { run, running: true, last_finished_unix, ..ScrubReport::default() };
        });
        if let Err(error) = scrub(&control).await {
            tracing::warn!("the scrub did not finish: {error}");
            scrubber.update(|report| report.skipped_stores += 1);
        }
        scrubber.update(|report| report.running = false);
    }
}

async fn scrub(control: &Arc<Control>) -> Result<()> {
    let scrubber = &control.scrubber;
    tokio::join!(biased; control.refresh_drives(), control.ask_others(RefreshDrives));
    let stores = control.observe_stores().await?;
    let healths = stores.iter().filter_map(|store| store.health.as_ref());
    scrubber.update(|report| {
        report.total_bytes = healths.map(|health| health.stored_bytes + health.index_bytes).sum()
    });
    for store in stores.iter().map(|store| store.id) {
        let mut outcome = scrub_where_it_is(control, store).await;
        for _ in 1..if control.membership.is_some() { ATTEMPTS } else { 1 } {
            if outcome.is_err() {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                outcome = scrub_where_it_is(control, store).await;
            }
        }
        scrubber.update(|report| match outcome {
            Ok(scrubbed) => {
                report.damaged += scrubbed.damaged;
                report.unrepaired += scrubbed.unrepaired;
                report.lost_blocks += scrubbed.lost_blocks;
            }
            Err(_) => report.skipped_stores += 1,
        });
    }
    scrubber.stamp(control).await
}

async fn scrub_where_it_is(control: &Arc<Control>, store: StoreId) -> Result<Scrubbed> {
    let watcher = control.clone();
    let checked = move |bytes| {
        watcher.scrubber.update(|report| {
            report.checked_bytes += bytes;
            report.total_bytes = report.total_bytes.max(report.checked_bytes);
        });
    };
    match control.postings().await?.owner(store).ok_or_else(|| error!(Unavailable, "{store} is offline"))? {
        node if node == control.this() => control.scrub_store(store, checked).await,
        node => control.ask(node, Scrub(store)).await?.inspect(|scrubbed| checked(scrubbed.checked_bytes)),
    }
}
