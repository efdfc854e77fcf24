//! Snapshots of several datasets at one instant, and the schedules for them.

use crate::api::Node;
use varve_cluster::{Map, ScheduleRecord};
use varve_dataset::{check_name, together};
use varve_io::{Result, error, fail};

const MOST_SCHEDULES: usize = 256;
/// Of datasets in all schedules. The map has them, and every change writes it whole.
const MOST_SCHEDULED: usize = 2048;
const MOST_KEPT: u64 = 5000;
/// It is a part of its snapshots' names.
const MOST_NAME_BYTES: usize = 64;
const LONGEST_PERIOD_SECONDS: u64 = 366 * 86_400;

impl Node {
    /// A write is in these snapshots only if all that were acknowledged before it began are in them too.
    pub async fn snapshot_together(&self, datasets: &[String], snapshot: &str) -> Result<()> {
        self.check_copies_format().await?;
        let (datasets, snapshot, now_unix) =
            (datasets.to_vec(), snapshot.to_owned(), self.control.platform.unix_seconds());
        self.run(async move |_, client| together::snapshot(&client, &datasets, &snapshot, now_unix).await)
            .await
    }

    pub async fn schedules(&self) -> Result<Vec<ScheduleRecord>> {
        Ok(self.newest_map().await?.schedules.clone())
    }

    /// It replaces one of that name.
    pub async fn set_schedule(&self, schedule: ScheduleRecord) -> Result<()> {
        check_name("schedule", &schedule.name)?;
        together::check_names(&schedule.datasets)?;
        if schedule.name.len() > MOST_NAME_BYTES {
            fail!(Invalid, "a schedule's name has at most {MOST_NAME_BYTES} characters");
        } else if !(1..=MOST_KEPT).contains(&schedule.keep.total()) {
            fail!(
                Invalid,
                "a schedule keeps from 1 to {MOST_KEPT} snapshots; give --hourly, --daily, --weekly or --last"
            );
        } else if !(1..=LONGEST_PERIOD_SECONDS).contains(&schedule.every_seconds) {
            fail!(Invalid, "say with --every how often to take a snapshot, from 1 second to a year");
        }
        self.check_copies_format().await?;
        for name in &schedule.datasets {
            self.dataset(None, name).await?;
        }
        let set = move |map: &mut Map| {
            map.schedules.retain(|old| old.name != schedule.name);
            map.schedules.push(schedule.clone());
            map.schedules.sort_by(|a, b| a.name.cmp(&b.name));
            if map.schedules.len() > MOST_SCHEDULES
                || map.schedules.iter().map(|one| one.datasets.len()).sum::<usize>() > MOST_SCHEDULED
            {
                fail!(
                    Conflict,
                    "there can be {MOST_SCHEDULES} schedules, which name {MOST_SCHEDULED} datasets in all; delete some"
                );
            }
            Ok(())
        };
        self.run(async move |control, _| control.change_map(set).await).await
    }

    /// Its snapshots stay.
    pub async fn delete_schedule(&self, name: &str) -> Result<()> {
        check_name("schedule", name)?;
        let name = name.to_owned();
        let delete = move |map: &mut Map| {
            let at = map.schedules.iter().position(|schedule| schedule.name == name);
            map.schedules.remove(at.ok_or_else(|| {
                error!(NotFound, "there is no schedule named {name}; see `varve schedule list`")
            })?);
            Ok(())
        };
        self.run(async move |control, _| control.change_map(delete).await).await
    }
}
