//! `varve backup`. The command does the work itself, so no node ever sees the secret.

mod restore;
mod save;

use super::exit_code;
use crate::args;
use crate::args::keep::KeepFlags;
use crate::client::Client;
use crate::directory::Directory;
use crate::error::{Context, Error, Result};
use crate::output::{self, Bar, Output};
use crate::streams::{Landing, Streams};
use serde::Serialize;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use varve_admin::words::{bytes, count, date};
use varve_backup::{Point, Points, Repository, Shelf};
use varve_node::Kind;
use varve_vault::{MAX_TEXT_BYTES, Secret, Secrets};

#[derive(clap::Args)]
pub struct Target {
    /// A directory, or a bucket as https://HOST/BUCKET[/PREFIX]
    #[arg(value_parser = args::name)]
    target: String,
    /// The file with the backup's secret
    #[arg(long, value_name = "FILE", env = "VARVE_BACKUP_SECRET_FILE", hide_env_values = true, value_parser = args::path)]
    secret_file: PathBuf,
    /// A file with the bucket's keys, in AWS's format [default: the environment's]
    #[arg(long, value_name = "FILE")]
    credentials: Option<String>,
    /// The bucket's region [default: us-east-1]
    #[arg(long)]
    region: Option<String>,
}

#[derive(clap::Subcommand)]
#[command(
    after_help = "Examples:\n  varve backup init /mnt/safe --secret-file backup.key\n  varve backup run /mnt/safe --secret-file backup.key"
)]
pub enum Command {
    /// Make an empty backup, and its secret unless that file exists
    #[command(
        after_help = "Examples:\n  varve backup init https://s3.example.org/safe --secret-file backup.key"
    )]
    Init(Target),
    /// Add what has changed in all datasets, or in those that are named
    #[command(
        after_help = "Examples:\n  varve backup run /mnt/safe --secret-file backup.key --daily 7 --weekly 8\n  varve backup run /mnt/safe db logs --together --secret-file backup.key"
    )]
    Run {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "DATASET", value_parser = args::name)]
        datasets: Vec<String>,
        /// Take their snapshots at one instant
        #[arg(long)]
        together: bool,
        /// Copy everything, so that the new points need no older ones
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        keep: KeepFlags,
    },
    /// List the points that can be restored
    #[command(after_help = "Examples:\n  varve backup list /mnt/safe --secret-file backup.key")]
    List(Target),
    /// Read and check all of it; exit 0 only if every point can be restored
    #[command(after_help = "Examples:\n  varve backup verify /mnt/safe --secret-file backup.key")]
    Verify(Target),
    /// Make all datasets anew, or those that are named, from their newest points
    #[command(
        after_help = "Examples:\n  varve backup restore /mnt/safe --secret-file backup.key\n  varve backup restore /mnt/safe db@5f3a9c1e7b2d4680 --as db-old --secret-file backup.key"
    )]
    Restore {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "DATASET[@POINT]", value_parser = args::name)]
        datasets: Vec<String>,
        /// Another name for the one dataset
        #[arg(long = "as", value_name = "NAME", value_parser = args::name)]
        name: Option<String>,
        #[command(flatten)]
        landing: Landing,
    },
    /// Remove all points of a dataset for good, or one point whose record is damaged
    #[command(after_help = "Examples:\n  varve backup forget /mnt/safe old-db --secret-file backup.key")]
    Forget {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "DATASET|POINT", value_parser = args::name)]
        name: String,
    },
}

#[derive(Serialize)]
struct Shown {
    dataset: String,
    kind: Option<Kind>,
    tenant: String,
    point: String,
    created_unix: u64,
    full: bool,
    stored_bytes: u64,
}

impl Shown {
    fn of(point: &Point) -> Self {
        let Point { header, tenant, base, stored_bytes, .. } = point.clone();
        let (kind, created_unix, full) = (header.kind.try_into().ok(), header.created_unix, base.is_none());
        Self { dataset: header.dataset, kind, tenant, point: point.name(), created_unix, full, stored_bytes }
    }
}

/// What each of these commands prints.
#[derive(Default, Serialize)]
struct Report {
    points: Vec<Shown>,
    failures: Vec<Failure>,
    /// The datasets that cannot have a snapshot taken, and were not asked for by name.
    skipped: Vec<String>,
    removed_points: u64,
}

#[derive(Serialize)]
struct Failure {
    name: String,
    message: String,
}

impl Report {
    fn note(&mut self, name: &str, outcome: Result<&Point>) {
        match outcome {
            Ok(point) => self.points.push(Shown::of(point)),
            Err(error) => self.failures.push(Failure { name: name.to_owned(), message: error.message }),
        }
    }

    fn note_damaged(&mut self, points: &Points) {
        for name in &points.damaged {
            self.note(
                name,
                Err(Error::new(
                    "damaged",
                    "the record of this point is damaged; `varve backup forget` removes it",
                )),
            );
        }
    }

    fn show(&self, output: Output, done: &str) -> Result<ExitCode> {
        let row = |shown: &Shown| {
            let form = if shown.full { "full" } else { "increment" }.to_owned();
            [
                shown.dataset.clone(),
                shown.point.clone(),
                date(shown.created_unix),
                form,
                bytes(shown.stored_bytes),
            ]
        };
        let mut lines =
            output::headed_table(["DATASET", "POINT", "TAKEN", "FORM", "SIZE"], self.points.iter().map(row));
        lines.extend(
            (!done.is_empty()).then(|| format!("{done} {}.", count(self.points.len() as u64, "point"))),
        );
        lines.extend(
            (self.removed_points > 0).then(|| format!("Removed {}.", count(self.removed_points, "point"))),
        );
        lines.extend(
            self.skipped
                .iter()
                .map(|name| format!("Skipped {name}, which is a replica, or is being received or imported.")),
        );
        output.show(self, lines)?;
        self.failures
            .iter()
            .for_each(|failure| output::note(&format!("error: {}: {}", failure.name, failure.message)));
        Ok(exit_code(self.failures.is_empty()))
    }
}

impl Target {
    fn shelf(&self) -> Result<Shelf> {
        Ok(Shelf::at(&self.target, self.region.clone(), self.credentials.clone())?)
    }

    fn secrets(&self) -> Result<Secrets> {
        let (mut text, what) =
            (Vec::new(), format!("cannot use {} as the secret", self.secret_file.display()));
        File::open(&self.secret_file)
            .and_then(|file| file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut text))
            .context(&what)?;
        Ok(Secrets::parse(&text).map_err(|error| error.about(what))?)
    }

    async fn open(&self) -> Result<Repository> {
        Ok(Repository::open(self.shelf()?, self.secrets()?).await?)
    }

    async fn init(&self, output: Output) -> Result<()> {
        let (shelf, path) = (self.shelf()?, &self.secret_file);
        if Repository::exists(&shelf).await? {
            return Err(Error::new(
                "conflict",
                "there is a backup there already; `varve backup run` adds to it",
            ));
        }
        if !path.exists() {
            let text = Secrets(vec![Secret::from_random(&varve_backup::random()?)]).text();
            let write = || {
                let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
                file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
                File::open(path.parent().unwrap_or(path))?.sync_all()
            };
            write().context(format!("cannot write {}", path.display()))?;
        }
        Repository::create(shelf, self.secrets()?.0.remove(0)).await?;
        let advice = format!(
            "Keep a copy of {} away from this cluster. Without it the backup cannot be read.",
            path.display()
        );
        output.show(
            &serde_json::json!({"target": self.target, "secret_file": path}),
            [format!("Made a backup at {}.", self.target), advice],
        )
    }
}

async fn verify(repository: &Repository, report: &mut Report) -> Result<()> {
    let (points, bar, mut done_bytes) = (repository.points().await?, Bar::new("Verifying"), 0);
    let (total_bytes, mut bad) = (points.all.iter().map(|point| point.stored_bytes).sum(), Vec::new());
    report.note_damaged(&points);
    if repository.lacks_config {
        report.note("config", Err(Error::new("damaged", "it is missing or damaged; the next run mends it")));
    }
    for point in &points.all {
        let read = repository.verify(point, |bytes| {
            done_bytes += bytes;
            bar.set(done_bytes, total_bytes);
        });
        let mut outcome = read.await.and(points.chain(point).map(drop)).map_err(Error::from);
        if let Some(base) = point.base.filter(|base| bad.contains(base)) {
            outcome = outcome.and(Err(Error::new("damaged", format!("it needs the point {base:016x}"))));
        }
        bad.extend(outcome.is_err().then_some(point.id));
        report.note(&format!("{}@{}", point.header.dataset, point.name()), outcome.map(|()| point));
    }
    Ok(())
}

async fn forget(repository: &Repository, name: &str, report: &mut Report) -> Result<()> {
    let mut lock = repository.lock().await?;
    let forget = async {
        let points = repository.points().await?;
        let mut names = Vec::from_iter(points.of(name).iter().rev().map(|point| point.name()));
        names.extend(points.damaged.iter().filter(|damaged| *damaged == name).cloned());
        if names.is_empty() {
            points.find(name, None)?;
        }
        report.removed_points = names.len() as u64;
        repository.remove(&mut lock, names).await?;
        repository.sweep(&mut lock).await
    };
    let outcome = forget.await;
    lock.release().await;
    Ok(outcome?)
}

impl Command {
    async fn work(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        let (connect, mut report) =
            (async { Client::connect(directory).await.map(Streams::new) }, Report::default());
        let done = match self {
            Command::Init(target) => return target.init(output).await.map(|()| ExitCode::SUCCESS),
            Command::Run { target, datasets, together, full, keep } => {
                let plan = save::Plan { datasets, together, full, keep: keep.retention() };
                save::run(&target.open().await?, connect.await?, plan, &mut report).await.map(|()| "Added")?
            }
            Command::List(target) => {
                let points = target.open().await?.points().await?;
                points
                    .datasets()
                    .into_iter()
                    .flat_map(|dataset| points.of(dataset))
                    .for_each(|point| report.note("", Ok(point)));
                report.note_damaged(&points);
                ""
            }
            Command::Verify(target) => {
                verify(&target.open().await?, &mut report).await.map(|()| "Found nothing wrong with")?
            }
            Command::Restore { name: Some(_), datasets, .. } if datasets.len() != 1 => {
                return Err(Error::usage("--as needs just one dataset"));
            }
            Command::Restore { target, datasets, name, landing } => {
                restore::run(&target.open().await?, connect.await?, (datasets, name), landing, &mut report)
                    .await
                    .map(|()| "Restored")?
            }
            Command::Forget { target, name } => {
                forget(&target.open().await?, &name, &mut report).await.map(|()| "")?
            }
        };
        report.show(output, done)
    }

    pub async fn run(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        tokio::task::LocalSet::new().run_until(self.work(directory, output)).await
    }
}
