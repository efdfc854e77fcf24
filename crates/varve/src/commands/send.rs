//! `varve send`.

use crate::args::{self, SnapshotName};
use crate::client::Client;
use crate::error::{Context, Error, Result};
use crate::output::{Bar, Output};
use crate::streams::{Span, Streams, stamp_of};
use serde::Serialize;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use varve_admin::words::bytes;
use varve_stream::Position;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  varve send db@monday --output db-monday.stream
  varve send db@tuesday --from monday")]
pub struct Send {
    #[arg(value_name = "DATASET@SNAP", value_parser = args::snapshot_name)]
    name: SnapshotName,
    /// Send only the difference from this snapshot, which the receiver must have
    #[arg(long, value_name = "SNAP", value_parser = args::name)]
    from: Option<String>,
    /// Leave out what a receiver already has: the position that it has printed
    #[arg(long, value_name = "POSITION")]
    resume: Option<Position>,
    /// A new file to write to [default: standard output]
    #[arg(long, short, value_name = "FILE", value_parser = args::path)]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Sent {
    sent: String,
    sent_bytes: u64,
}

impl Send {
    fn open(&self) -> Result<File> {
        match &self.output {
            Some(path) => File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)
                .context(format!("cannot make {}", path.display())),
            None => std::io::stdout()
                .as_fd()
                .try_clone_to_owned()
                .map(File::from)
                .context("cannot write the stream"),
        }
    }

    pub async fn run(self, client: Client, output: Output) -> Result<()> {
        if self.output.is_none() && (output.json || std::io::stdout().is_terminal()) {
            return Err(Error::usage(
                "the stream would go to a terminal, or mix with JSON; pipe it, or give --output",
            ));
        }
        let (mut streams, dataset) = (Streams::new(client), self.name.dataset.as_str());
        let end = streams.look(dataset).await?;
        let from = self.from.as_deref().map(|from| {
            from.strip_prefix(dataset)
                .filter(|rest| rest.starts_with('@'))
                .unwrap_or(from)
                .trim_start_matches('@')
        });
        let span = Span {
            dataset,
            stamp: stamp_of(&end, &self.name.snapshot)?,
            base: from.map(|from| stamp_of(&end, from)).transpose()?,
        };
        if span.base == Some(span.stamp) {
            return Err(Error::invalid("--from names the very snapshot that is sent"));
        }
        let (mut next, mut file, bar) =
            (Some(streams.header(&span).await?), self.open()?, Bar::new("Sending"));
        let (mut position, mut sent_bytes) = (self.resume.clone().unwrap_or(Position::START), 0);
        let send = async {
            while let Some(frames) = next {
                file.write_all(&frames).context("cannot write the stream")?;
                sent_bytes += frames.len() as u64;
                bar.set(
                    sent_bytes,
                    if span.base.is_some() { sent_bytes } else { end.stored_bytes.max(sent_bytes) },
                );
                next = streams.pack(&span, &mut position).await?;
            }
            match file.metadata() {
                Ok(found) if found.is_file() => file.sync_all().context("cannot write the stream"),
                _ => Ok(()),
            }
        };
        let outcome = send.await;
        drop(bar);
        let Some(path) = &self.output else { return outcome };
        outcome.inspect_err(|_| drop(std::fs::remove_file(path)))?;
        let line = format!("Sent {} to {}, in {}.", self.name, path.display(), bytes(sent_bytes));
        output.show(&Sent { sent: self.name.to_string(), sent_bytes }, [line])
    }
}
