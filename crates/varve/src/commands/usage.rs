//! `varve usage` and `varve limit`, which are alike for volumes, shares and buckets.

use super::tenant;
use crate::args::{self, rate};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use serde::Serialize;
use varve_admin::wire;
use varve_admin::words::bytes;

const HEAD: [&str; 8] =
    ["NAME", "LOGICAL", "PHYSICAL", "RAW", "SAVED THIN", "BY CLONES", "BY DEDUPE", "BY COMPRESSION"];

#[derive(clap::Args)]
#[command(after_help = "\
It reads the index of each dataset, so it takes longer as they grow.

Examples:
  varve usage
  varve usage --tenant acme
  varve usage db
  varve usage db@monday")]
pub struct Usage {
    /// For a snapshot it says what deleting that would free
    #[arg(value_name = "DATASET[@SNAP]", value_parser = args::name, conflicts_with = "tenant")]
    dataset: Option<String>,
    /// This tenant, with each of its datasets
    #[arg(long, value_parser = args::name)]
    tenant: Option<String>,
}

fn row(name: &str, usage: &varve_node::Usage) -> [String; 8] {
    let saved = &usage.saved;
    let sizes = [usage.logical_bytes, usage.physical_bytes, usage.raw_bytes];
    let savings = [saved.thin_bytes, saved.clones_bytes, saved.dedupe_bytes, saved.compression_bytes];
    let mut cells = [name.to_owned()].into_iter().chain(sizes.into_iter().chain(savings).map(bytes));
    std::array::from_fn(|_| cells.next().unwrap_or_default())
}

async fn of_tenant(client: &mut Client, name: &str) -> Result<wire::TenantUsage> {
    client.get_slowly(&(tenant::route(name) + "/usage")).await
}

impl Usage {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match (self.dataset, self.tenant) {
            (Some(name), _) if name.contains('@') => {
                let name = args::snapshot_name(&name).map_err(crate::error::Error::usage)?;
                let route = format!(
                    "/datasets/{}/snapshots/{}/usage",
                    segment(&name.dataset),
                    segment(&name.snapshot)
                );
                let freed: wire::SnapshotUsage = client.get_slowly(&route).await?;
                let [logical, physical, raw] =
                    [freed.logical_bytes, freed.physical_bytes, freed.raw_bytes].map(bytes);
                output.show(
                    &freed,
                    [format!(
                        "Deleting {name} would free {logical} logical, {physical} physical, {raw} raw."
                    )],
                )
            }
            (Some(name), _) => {
                let found: wire::DatasetUsage =
                    client.get_slowly(&format!("/datasets/{}/usage", segment(&name))).await?;
                output.show(&found, output::headed_table(HEAD, [row(&name, &found.usage)]))
            }
            (None, Some(name)) => {
                let found = of_tenant(&mut client, &name).await?;
                let rows = found.datasets.iter().map(|dataset| row(&dataset.name, &dataset.usage));
                output.show(&found, output::headed_table(HEAD, rows.chain([row("(in all)", &found.usage)])))
            }
            (None, None) => {
                #[derive(Serialize)]
                struct All {
                    tenants: Vec<wire::TenantUsage>,
                }
                let mut all = All { tenants: vec![] };
                for tenant in client.get::<wire::Tenants>("/tenants").await?.tenants {
                    all.tenants.push(of_tenant(&mut client, &tenant.name).await?);
                }
                output.show(
                    &all,
                    output::headed_table(
                        HEAD,
                        all.tenants.iter().map(|tenant| row(&tenant.name, &tenant.usage)),
                    ),
                )
            }
        }
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  varve limit db --iops 5000 --burst 30s\n  varve limit photos --bandwidth 200M --iops off"
)]
pub struct Limit {
    #[arg(value_parser = args::name)]
    dataset: String,
    #[command(flatten)]
    rate: rate::RateFlags,
}

impl Limit {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        let route = format!("/datasets/{}/rate", segment(&self.dataset));
        let limited: wire::Dataset = client.patch(&route, &self.rate.change()).await?;
        let state = rate::describe(limited.info.rate)
            .map_or("has no limit of its own".to_owned(), |rate| format!("is limited to {rate}"));
        output.show(&limited, [format!("{} {state}.", self.dataset)])
    }
}
