//! `varve schedule`.

use crate::args::keep::{KeepFlags, describe};
use crate::args::{self, interval};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use std::time::Duration;
use varve_admin::{wire, words};
use varve_node::ScheduleRecord;

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  varve schedule set shop db logs --hourly 24 --daily 7\n  varve schedule list"
)]
pub enum Command {
    /// Make or replace a schedule; its datasets are snapshotted at one instant
    #[command(
        visible_alias = "create",
        after_help = "Examples:\n  varve schedule set shop db logs --hourly 24 --daily 7 --weekly 4\n  varve schedule set often home --every 5m --last 12"
    )]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        #[arg(value_name = "DATASET", required = true, value_parser = args::name)]
        datasets: Vec<String>,
        /// How often to take one [default: the shortest period of which some are kept]
        #[arg(long, value_name = "INTERVAL", value_parser = interval)]
        every: Option<Duration>,
        #[command(flatten)]
        keep: KeepFlags,
    },
    /// List the schedules
    #[command(after_help = "Examples:\n  varve schedule list")]
    List,
    /// Delete a schedule; its snapshots stay
    #[command(after_help = "Examples:\n  varve schedule delete shop")]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

fn row(ScheduleRecord { name, datasets, every_seconds, keep }: &ScheduleRecord) -> [String; 4] {
    [name.clone(), words::interval(*every_seconds), describe(*keep), datasets.join(" ")]
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let route = |name: &str| format!("/schedules/{}", segment(name));
        match self {
            Command::Set { name, datasets, every, keep } => {
                let set = wire::SetSchedule {
                    datasets,
                    keep: keep.retention().unwrap_or_default(),
                    every_seconds: every.map(|every| every.as_secs()),
                };
                let schedule: ScheduleRecord = client.put(&route(&name), &set).await?;
                let ([_, every, keep, _], datasets) = (row(&schedule), words::list(&schedule.datasets));
                output.show(&schedule, [format!("Schedule {name} snapshots {datasets} every {every}, as auto-{name}-TIME, and keeps {keep}.")])
            }
            Command::List => {
                let list: wire::Schedules = client.get("/schedules").await?;
                output.show(
                    &list,
                    output::headed_table(
                        ["NAME", "EVERY", "KEEPS", "DATASETS"],
                        list.schedules.iter().map(row),
                    ),
                )
            }
            Command::Delete { name } => {
                let deleted: wire::Deleted = client.delete(&route(&name)).await?;
                output.show(&deleted, [format!("Deleted schedule {name}. Its snapshots stay.")])
            }
        }
    }
}
