//! `varve bench drive`. It needs no node.

use super::flags::{self, Pricing, Reporting, Sweep, Work};
use super::session::check_whole;
use super::stop::Stop;
use super::{describe, files};
use crate::args;
use crate::error::{Context, Result};
use crate::output::{self, Bar, Output};
use std::path::PathBuf;
use std::process::ExitCode;
use varve_admin::words::bytes;
use varve_bench::report::{Report, Shape, Step};
use varve_bench::{BLOCK_BYTES, BlankDrive, Job, Length, Machine, Subject, Workload};

const WORKS: [Work; 4] = [
    Work { workload: Workload::Read, item_bytes: BLOCK_BYTES, depths: &[1, 8, 32, 128] },
    Work { workload: Workload::Write, item_bytes: BLOCK_BYTES, depths: &[1, 8, 32, 128] },
    Work { workload: Workload::SequentialRead, item_bytes: 1 << 20, depths: &[8] },
    Work { workload: Workload::SequentialWrite, item_bytes: 1 << 20, depths: &[8] },
];

#[derive(clap::Args)]
#[command(after_help = "\
It refuses a drive that is mounted, held or not blank, and leaves it blank. Writes are durable, as Varve's are. \
It runs 1 client, at depths 1, 8, 32 and 128 for 4 KiB and at depth 8 for 1 MiB.

Examples:
  varve bench drive /dev/nvme4n1 --clients 1,4 --save drive.json
  varve bench drive /srv --size 2G")]
pub struct Drive {
    /// A blank device or file; or a directory, to measure its file system with a scratch file
    #[arg(value_parser = args::path)]
    path: PathBuf,
    /// How much of it to use [default: up to 4G, and 1G in a directory]
    #[arg(long, value_parser = args::size::parse)]
    size: Option<u64>,
    /// After filling that, overwrite it so many times at random [default: 1, and 0 on a spinning disk]
    #[arg(long, value_name = "TIMES", value_parser = flags::age)]
    age: Option<f64>,
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    pricing: Pricing,
}

impl Drive {
    pub async fn run(self, output: Output) -> Result<ExitCode> {
        crate::process::raise_file_limit();
        self.sweep.jobs(&Subject::Drive, &WORKS, &[1], 1 << 30)?;
        let (mut report, stop, bar) =
            (files::begin("drive", &self.reporting)?, Stop::default(), Bar::new("Checking"));
        let drive = BlankDrive::open(&self.path, self.size, &|done, all| bar.set(done, all)).await?;
        drop(bar);
        if drive.has_leftovers {
            output::note("It holds data of a benchmark that was killed, which will be erased.");
        }
        let asked = stop.clone();
        let work = move || {
            let measured = self.measure(&drive, &asked, &mut report);
            let erased = match drive.is_scratch_file {
                true => Ok(()),
                false => drive.erase(&mut with_bar("Erasing", &drive.fill_job(), &Stop::default())),
            };
            files::finish(report, erased.map_err(Into::into).and(measured), &self.reporting, output)
        };
        let work = async { tokio::task::spawn_blocking(work).await.context("the benchmark has failed")? };
        stop.watch("the next `varve bench drive` there erases what is left", work).await
    }

    fn measure(&self, drive: &BlankDrive, stop: &Stop, report: &mut Report) -> Result<()> {
        let steps = self.sweep.jobs(&Subject::Drive, &WORKS, &[1], drive.area_bytes)?;
        let age = self.age.unwrap_or(if drive.is_rotational() { 0.0 } else { 1.0 });
        let size =
            if drive.is_scratch_file { "a scratch file".to_owned() } else { bytes(drive.size_bytes()) };
        let rows = [
            ("Path", format!("{}: {size}", self.path.display())),
            (
                "Area",
                format!("{}, filled and then overwritten {age} times at random", bytes(drive.area_bytes)),
            ),
            ("Machine", describe::machine(&Machine::this())),
        ];
        report.describe("Drive", rows);
        report.cost = self.pricing.cost(if drive.is_scratch_file { 0 } else { drive.size_bytes() });

        let items = drive.area_bytes / u64::from(BLOCK_BYTES);
        let length = Length::Operations((items as f64 * age) as u64);
        let aging = Job {
            workload: Workload::Write,
            items,
            item_bytes: BLOCK_BYTES,
            depth: 64,
            length,
            ..drive.fill_job()
        };
        for (label, job) in
            [("Filling", drive.fill_job())].into_iter().chain((age > 0.0).then_some(("Aging", aging)))
        {
            output::note(&format!("{label} the scratch data."));
            check_whole(label, &drive.run(&job, &mut with_bar(label, &job, stop))?)?;
            stop.check()?;
        }
        for (number, job) in steps.iter().enumerate() {
            output::note(&format!("Step {} of {}: {}.", number + 1, steps.len(), Shape::of(job, 1).title()));
            let outcome = drive.run(job, &mut |_| !stop.is_asked())?;
            stop.check()?;
            report.add(Step::new(job, 1, &[(self.path.display().to_string(), outcome)]));
        }
        Ok(())
    }
}

fn with_bar(label: &'static str, job: &Job, stop: &Stop) -> impl FnMut(u64) -> bool + use<> {
    let (bar, stop, item_bytes) = (Bar::new(label), stop.clone(), u64::from(job.item_bytes));
    let total = if let Length::Operations(total) = job.length { total } else { 0 };
    move |done| {
        bar.set(done * item_bytes, total * item_bytes);
        !stop.is_asked()
    }
}
