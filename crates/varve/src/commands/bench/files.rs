//! Reading and writing reports, and `varve bench compare`.

use super::flags::Reporting;
use crate::args;
use crate::error::{Context, Error, Result};
use crate::output::{self, Output};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use std::fs::{File, OpenOptions};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;
use varve_bench::report::{Comparison, MOST_REPORT_BYTES, Raw, Report};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  varve bench compare before.json after.json
  varve bench compare before.json after.json --html change.html")]
pub struct Compare {
    /// A report from --save or --json
    a: PathBuf,
    b: PathBuf,
    /// Write the comparison as one page, with charts
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    html: Option<PathBuf>,
}

impl Compare {
    pub fn run(self, output: Output) -> Result<ExitCode> {
        let (a, b) = (read(&self.a)?, read(&self.b)?);
        let comparison =
            Comparison::new([&self.a, &self.b].map(|path| path.display().to_string()), [&a, &b])?;
        if let Some(path) = &self.html {
            write(path, &comparison.page())?;
        }
        output.show(&comparison, comparison.lines())?;
        Ok(ExitCode::SUCCESS)
    }
}

fn read(path: &Path) -> Result<Report> {
    let mut json = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MOST_REPORT_BYTES as u64 + 1).read_to_end(&mut json));
    read.context(format!("cannot read {}", path.display()))?;
    Ok(Report::parse(&json).map_err(|error| error.about(path.display()))?)
}

fn write(path: &Path, text: &str) -> Result<()> {
    check_writable(path)?;
    std::fs::write(path, text).context(format!("cannot write {}", path.display()))
}

/// Nodes lock whole files, and QEMU ranges. Each is tried by itself, as over NFS they are one kind.
fn is_locked(path: &Path) -> std::io::Result<bool> {
    let (open, how) =
        (|| OpenOptions::new().write(true).open(path), FlockOperation::NonBlockingLockExclusive);
    let whole = flock(open()?, how);
    Ok([whole, fcntl_lock(open()?, how)]
        .iter()
        .any(|tried| matches!(*tried, Err(Errno::AGAIN | Errno::ACCESS))))
}

/// It leaves all as it was. A slip among the arguments must not put a report on a drive.
fn check_writable(path: &Path) -> Result<()> {
    let refuse = |why| Err(Error::invalid(format!("{} {why}", path.display())));
    let tried = match std::fs::metadata(path) {
        Ok(found) if !found.is_file() => return refuse("is not a plain file"),
        Ok(found) if found.len() > MOST_REPORT_BYTES as u64 => {
            return refuse("is too large to be an earlier report; name another file");
        }
        Ok(_) => match is_locked(path) {
            Ok(true) => return refuse("is in use; name another file"),
            tried => tried.map(drop),
        },
        Err(_) => File::create_new(path).and_then(|_| std::fs::remove_file(path)),
    };
    tried.context(format!("cannot write {}", path.display()))
}

/// An empty report, once it is sure that there is somewhere to put it.
pub fn begin(kind: &str, reporting: &Reporting) -> Result<Report> {
    if reporting.html.is_some() && reporting.html == reporting.save {
        return Err(Error::usage("--html and --save name the same file"));
    }
    reporting.html.iter().chain(&reporting.save).try_for_each(|path| check_writable(path))?;
    let now = varve_admin::words::date(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    let mut report = Report::new(kind, reporting.label.clone(), now);
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    report.describe("Benchmark", [("Command", format!("varve {}", words.join(" ")))]);
    Ok(report)
}

pub fn read_raw(paths: &[PathBuf], report: &mut Report) -> Result<Raw> {
    let (mut raw, mut rows) = (Raw::default(), Vec::new());
    for path in paths {
        let found = read(path)?;
        let words = raw.learn(&found).map_err(|error| error.about(path.display()))?;
        rows.push((format!("Each {}", if found.kind == "drive" { "drive" } else { "link" }), words));
    }
    if !rows.is_empty() {
        report.describe("Raw hardware", rows);
    }
    Ok(raw)
}

/// What was measured before a failure is still reported.
pub fn finish(
    mut report: Report,
    measured: Result<()>,
    reporting: &Reporting,
    output: Output,
) -> Result<ExitCode> {
    match measured {
        Err(error) if report.steps.is_empty() => return Err(error),
        measured => report.stopped = measured.err().map(|error| error.message),
    }
    let json = serde_json::to_string_pretty(&report).context("cannot write JSON")? + "\n";
    let files =
        [reporting.save.as_ref().zip(Some(json)), reporting.html.as_ref().map(|path| (path, report.page()))];
    let mut faults = report.faults();
    faults.extend(
        files.into_iter().flatten().filter_map(|(path, text)| Some(write(path, &text).err()?.message)),
    );
    output.show(&report, report.lines())?;
    faults.iter().for_each(|fault| output::note(&format!("error: {fault}")));
    Ok(crate::commands::exit_code(faults.is_empty()))
}
