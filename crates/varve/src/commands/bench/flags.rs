//! The flags that several benchmarks share.

use crate::args::{self, Parsed};
use crate::error::{Error, Result};
use std::path::PathBuf;
use varve_bench::{Job, Length, MOST_CLIENTS, MOST_DEPTH, Subject, Workload};

const MOST_STEPS: usize = 1000;

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct Sweep {
    /// How long each step is measured, after a warm-up of a fifth of that
    #[arg(long, default_value_t = 10.0, value_parser = seconds)]
    pub seconds: f64,
    /// Threads on each node, each with its own connections; a step for each number
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = |text: &str| count(text, MOST_CLIENTS))]
    pub clients: Vec<u32>,
    /// Operations that each client has in flight; a step for each number
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = |text: &str| count(text, MOST_DEPTH))]
    pub depths: Vec<u32>,
    /// Offer so many operations a second in all, and count latency from when each was due; a step for each
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = |text: &str| count(text, 1_000_000_000))]
    pub rates: Vec<u32>,
}

/// One kind of work, and the depths at which it runs unless the user names others.
#[derive(Clone, Copy)]
pub struct Work {
    pub workload: Workload,
    pub item_bytes: u32,
    pub depths: &'static [u32],
}

impl Sweep {
    /// Each job has one dataset of `size_bytes` on each node.
    pub fn jobs(
        &self,
        subject: &Subject,
        works: &[Work],
        clients: &[u32],
        size_bytes: u64,
    ) -> Result<Vec<Job>> {
        let (clients, mut jobs) = (given_or(&self.clients, clients), Vec::new());
        let rates: Vec<_> =
            given_or(&self.rates, &[0]).into_iter().map(|rate| (rate > 0).then_some(rate.into())).collect();
        for &Work { workload, item_bytes, depths } in works {
            // At a fixed rate the depth is only a bound.
            let depths =
                given_or(&self.depths, &depths[if self.rates.is_empty() { 0 } else { depths.len() - 1 }..]);
            if jobs.len() + clients.len() * depths.len() * rates.len() > MOST_STEPS {
                return Err(Error::usage(format!("a benchmark has at most {MOST_STEPS} steps")));
            }
            for (&clients, &depth) in
                clients.iter().flat_map(|clients| depths.iter().map(move |depth| (clients, depth)))
            {
                jobs.extend(rates.iter().map(|&per_second| Job {
                    subject: subject.clone(),
                    workload,
                    datasets: 1,
                    items: size_bytes / u64::from(item_bytes),
                    item_bytes,
                    clients,
                    depth,
                    per_second,
                    length: Length::Seconds(self.seconds),
                }));
            }
        }
        jobs.iter().try_for_each(Job::check).map_err(|error| Error::usage(error.message))?;
        Ok(jobs)
    }
}

/// Each once, in the order given.
pub fn given_or<T: Copy + PartialEq>(given: &[T], default: &[T]) -> Vec<T> {
    let all = if given.is_empty() { default } else { given };
    all.iter().enumerate().filter(|(at, one)| !all[..*at].contains(one)).map(|(_, one)| *one).collect()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct Reporting {
    /// Write the report as one page, with charts
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    pub html: Option<PathBuf>,
    /// Write the report as JSON, for `varve bench compare` and --raw
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    pub save: Option<PathBuf>,
    /// Words for the report's title
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct Pricing {
    /// What the hardware costs, for the cost per IOPS and per usable TB
    #[arg(long, value_name = "AMOUNT", value_parser = price)]
    pub price: Option<f64>,
    /// Shown after each amount, such as EUR
    #[arg(long, value_name = "TEXT", requires = "price")]
    pub currency: Option<String>,
}

/// Where the scratch data of a pool, volume, share or bucket benchmark lies.
#[derive(clap::Args)]
#[command(next_help_heading = "Scratch data")]
pub struct Placing {
    #[arg(long, default_value = "default", value_parser = args::name)]
    pub pool: String,
    /// Compress, deduplicate and encrypt as this tenant does
    #[arg(long, value_name = "TENANT", value_parser = args::name)]
    pub like_tenant: Option<String>,
    /// After filling it, overwrite it so many times at random
    #[arg(long, value_name = "TIMES", default_value_t = 2.0, value_parser = age)]
    pub age: f64,
    /// Have each node's datasets owned by the next node, so that every request takes a hop
    #[arg(long)]
    pub remote: bool,
    /// A saved report of `varve bench drive` or `network`, for the share of the raw hardware; may be repeated
    #[arg(long, value_name = "FILE", value_parser = args::path, help_heading = "Report")]
    pub raw: Vec<PathBuf>,
    #[command(flatten)]
    pub pricing: Pricing,
}

pub fn count(text: &str, most: u32) -> Parsed<u32> {
    // A leading zero is the rest of a number such as 10,000.
    let number =
        text.trim().parse().ok().filter(|number| (1..=most).contains(number) && !text.starts_with('0'));
    number.ok_or(format!("write whole numbers from 1 to {most}, with commas only between them"))
}

fn within(text: &str, range: std::ops::RangeInclusive<f64>) -> Option<f64> {
    text.trim().parse().ok().filter(|number| range.contains(number))
}

fn seconds(text: &str) -> Parsed<f64> {
    within(text, 0.01..=86_400.0).ok_or("write a number of seconds from 0.01 to 86400".to_owned())
}

pub fn age(text: &str) -> Parsed<f64> {
    within(text, 0.0..=100.0).ok_or("write a number from 0 to 100".to_owned())
}

/// `25.000` is refused: to many it means 25000.
fn price(text: &str) -> Parsed<f64> {
    let has_cents_at_most = text.trim().split_once('.').is_none_or(|(_, cents)| cents.len() <= 2);
    let price = within(text, 0.01..=1e15).filter(|_| has_cents_at_most);
    price.ok_or("write a plain amount, such as 25000 or 1999.50; --currency names its unit".to_owned())
}

/// A request's or an object's.
pub fn item_size(text: &str) -> Parsed<u32> {
    let bytes = u32::try_from(args::size::parse(text)?).ok();
    let fits = |bytes: &u32| (1..=32 << 20).contains(bytes) && bytes.is_multiple_of(varve_bench::BLOCK_BYTES);
    bytes.filter(fits).ok_or("write a multiple of 4K, up to 32M".to_owned())
}
