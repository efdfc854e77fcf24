//! `varve pool`.

use crate::args::pool::{OnCeph, Terms};
use crate::args::{self, choice};
use crate::client::{Client, segment};
use crate::error::Result;
use crate::output::{self, Output};
use varve_admin::health::protection;
use varve_admin::wire;
use varve_admin::words::{bytes, count};
use varve_node::{DriveClass, PoolReport, TierReport};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve pool create pairs --protect copies:2\n  varve pool list")]
pub enum Command {
    /// Create a pool over the drives of all nodes, or on Ceph
    #[command(after_help = "\
Examples:
  varve pool create pairs --protect copies:2
  varve pool create strict --protect copies:3 --min 3
  varve pool create wide --protect ec:8+3 --failure-domain rack
  varve pool create archive --protect ec:4+2 --cold https://s3.example.com/bucket --cold-after 90d
  varve pool create old --protect copies:1 --class protected
  varve pool create onceph --ceph /etc/ceph/ceph.conf --ceph-pool varve")]
    #[command(group = clap::ArgGroup::new("home").required(true).args(["protect", "ceph"]))]
    Create {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        terms: Terms,
        /// Use only drives of this class [default: ssd and hdd, with the flash in front of the disks]
        #[arg(long, value_name = "ssd|hdd|protected", value_parser = choice::<DriveClass>("ssd, hdd or protected"))]
        class: Option<DriveClass>,
        #[command(flatten)]
        ceph: OnCeph,
    },
    /// Change a pool's protection or its cold tier while it is in use
    #[command(after_help = "\
Examples:
  varve pool set default --protect ec:4+2
  varve pool set archive --cold-after 7d
  varve pool set archive --cold-after never")]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// List pools
    #[command(after_help = "Examples:\n  varve pool list\n  varve pool list --json")]
    List,
    /// Show a pool's protection, its space by tier, and its cache
    #[command(after_help = "Examples:\n  varve pool show default")]
    Show {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// Delete a pool that has no volumes, shares or buckets
    #[command(after_help = "Examples:\n  varve pool delete pairs")]
    Delete {
        #[arg(value_parser = args::name)]
        name: String,
    },
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Set { name, terms } => {
                let pool: PoolReport =
                    client.patch(&format!("/pools/{}", segment(&name)), &terms.edit()).await?;
                let lines = [
                    format!("Changed pool {name}. Its data is converted while it is in use."),
                    format!("Follow that with: varve pool show {name}"),
                ];
                output.show(&pool, lines)
            }
            Command::Create { name, terms, class, ceph } => {
                let wire::EditPool { protect, min, failure_domain, cold, cold_after_seconds, recall } =
                    terms.edit();
                let cold_after_seconds = cold_after_seconds.or(recall.then_some(u64::MAX));
                let new = wire::NewPool {
                    name,
                    protect,
                    min,
                    failure_domain,
                    class,
                    ceph: ceph.record(),
                    cold,
                    cold_after_seconds,
                };
                let pool: PoolReport = client.post("/pools", &new).await?;
                let lines = [
                    format!("Created pool {}, which {}.", pool.name, protection(&pool)),
                    format!("Put a volume in it with: varve volume create NAME SIZE --pool {}", pool.name),
                ];
                output.show(&pool, lines)
            }
            Command::List => {
                let list: wire::Pools = client.get("/pools").await?;
                output.show(&list, table(&list.pools))
            }
            Command::Show { name } => {
                let pool: PoolReport = client.get(&format!("/pools/{}", segment(&name))).await?;
                output.show(&pool, details(&pool))
            }
            Command::Delete { name } => {
                let deleted: wire::Deleted = client.delete(&format!("/pools/{}", segment(&name))).await?;
                output.show(&deleted, [format!("Deleted pool {name}.")])
            }
        }
    }
}

pub fn table(pools: &[PoolReport]) -> Vec<String> {
    let row = |pool: &PoolReport| {
        [
            pool.name.clone(),
            pool.protect.clone(),
            match pool.ceph {
                Some(_) => "as Ceph does".to_owned(),
                None if pool.is_on_arrays() && pool.failures_survived == 0 => "as its array does".to_owned(),
                None => count(pool.failures_survived, format!("{} failure", pool.failure_domain)),
            },
            bytes(pool.stored_bytes),
            available(pool),
        ]
    };
    output::headed_table(["POOL", "PROTECT", "SURVIVES", "STORED", "AVAILABLE"], pools.iter().map(row))
}

fn available(pool: &PoolReport) -> String {
    match pool.full {
        true => "full".to_owned(),
        false if pool.ceph.is_some() && pool.nominal_bytes == 0 => "unknown".to_owned(),
        false => bytes(pool.available_bytes),
    }
}

fn details(pool: &PoolReport) -> Vec<String> {
    let mut fields = vec![("Pool", pool.name.clone()), ("Protection", protection(pool))];
    if let Some(tier) = pool.tiers.first().filter(|_| pool.ceph.is_none()) {
        let working = count(tier.min, format!("working {}", pool.failure_domain));
        fields.push(("Writes need", format!("{working}, of {} now", tier.domains_up)));
        fields.push(("Nominal size", bytes(pool.nominal_bytes)));
    }
    fields.extend([
        ("Stored", bytes(pool.stored_bytes)),
        ("Available", available(pool)),
        ("Short of copies", bytes(pool.degraded_bytes)),
        ("Waiting to move", bytes(pool.misplaced_bytes)),
        ("Waiting to convert", bytes(pool.converting_bytes)),
        ("Unreachable", bytes(pool.unreachable_bytes + pool.stranded_bytes)),
    ]);
    if let Some(cold) = &pool.cold {
        let age = pool.cold_after_seconds.filter(|seconds| *seconds < u64::MAX);
        let age = age.map_or("no data".to_owned(), |seconds| {
            format!("data older than {}", args::pool::age_in_words(seconds))
        });
        fields.push(("Cold tier", format!("{}, for {age}", cold.url)));
    }
    if let Some(cache) = &pool.cache {
        let reads = cache.memory_hits + cache.flash_hits + cache.misses;
        let share = |hits: u64| 100.0 * hits as f64 / reads.max(1) as f64;
        let (memory, flash) = (share(cache.memory_hits), share(cache.flash_hits));
        let hits = format!(
            "{:.1}% of {}: {memory:.1}% in memory, {flash:.1}% on flash",
            memory + flash,
            count(reads, "block")
        );
        fields.extend([("Cache hits", hits), ("Cached on flash", bytes(cache.flash_used_bytes))]);
    }
    fields.extend(
        (pool.flash_written_bytes > 0)
            .then(|| ("Written to flash", bytes(pool.flash_written_bytes) + ", by all pools")),
    );
    fields.extend(pool.outside_trouble.clone().map(|trouble| ("Trouble", trouble)));
    let mut lines = output::table(fields.into_iter().map(|(label, value)| [label.to_owned(), value]));
    lines.push(String::new());
    let head = ["TIER", "CLASS", "PROTECT", "STORED", "AVAILABLE", "USABLE", "RAW USED", "RAW SIZE"];
    lines.extend(output::headed_table(head, pool.tiers.iter().map(tier_row)));
    lines
}

fn tier_row(tier: &TierReport) -> [String; 8] {
    let known = |figure: Option<u64>| figure.map_or("-".to_owned(), bytes);
    [
        tier.tier.clone(),
        tier.class.map_or("-".to_owned(), |class| class.to_string()),
        tier.protect.clone(),
        bytes(tier.stored_bytes),
        known(tier.available_bytes),
        known(tier.usable_bytes),
        bytes(tier.raw_used_bytes),
        known(Some(tier.raw_total_bytes).filter(|bytes| *bytes > 0)),
    ]
}
