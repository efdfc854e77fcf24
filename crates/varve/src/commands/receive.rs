//! `varve receive`.

use crate::args;
use crate::client::Client;
use crate::error::{Context, Error, Result};
use crate::output::{Bar, Output};
use crate::streams::{Landing, Streams, interruption};
use bytes::Bytes;
use serde::Serialize;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::PathBuf;
use tokio::sync::mpsc;
use varve_admin::wire::{self, StreamEnd};
use varve_admin::words::bytes;
use varve_node::Kind;
use varve_stream::{Frame, HEAD_BYTES, frame_bytes};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  varve receive db --input db-monday.stream
  varve receive db --resumable
  varve receive db --abort")]
pub struct Receive {
    /// A new name for a full stream. For an increment, the dataset that has its base
    #[arg(value_parser = args::name)]
    name: String,
    /// The file to read [default: standard input]
    #[arg(long, short, value_name = "FILE", value_parser = args::path)]
    input: Option<PathBuf>,
    #[command(flatten)]
    landing: Landing,
    /// Go on although the dataset has clients, or has been changed; the changes are kept in a snapshot
    #[arg(long)]
    force: bool,
    /// If the stream breaks off, keep what has arrived, and say where to resume
    #[arg(long)]
    resumable: bool,
    /// Drop what has arrived of a stream that was broken off
    #[arg(long, conflicts_with_all = ["input", "force", "resumable", "pool", "tenant"])]
    abort: bool,
}

#[derive(Serialize)]
struct Received {
    name: String,
    kind: Kind,
    snapshot: String,
    received_bytes: u64,
}

fn cut_short() -> Error {
    Error::invalid("the stream is cut short")
}

/// `None` at the end of the input.
fn read_frame(input: &mut File) -> Result<Option<Bytes>> {
    let mut frame = Vec::new();
    let mut fill = |frame: &mut Vec<u8>, length: usize| {
        input.take((length - frame.len()) as u64).read_to_end(frame).context("cannot read the stream")
    };
    if fill(&mut frame, HEAD_BYTES)? == 0 {
        return Ok(None);
    }
    let length = frame_bytes(frame.first_chunk().ok_or_else(cut_short)?)?;
    frame.reserve_exact(length);
    fill(&mut frame, length)?;
    if frame.len() == length { Ok(Some(frame.into())) } else { Err(cut_short()) }
}

/// A thread reads ahead. It ends with the input, with its first error, or with the process.
fn frames_of(mut input: File) -> mpsc::Receiver<Result<Bytes>> {
    let (sender, frames) = mpsc::channel(4);
    std::thread::spawn(move || {
        while let Some(frame) = read_frame(&mut input).transpose() {
            let is_last = frame.is_err();
            if sender.blocking_send(frame).is_err() || is_last {
                return;
            }
        }
    });
    frames
}

impl Receive {
    fn open(&self) -> Result<File> {
        match &self.input {
            Some(path) => File::open(path).context(format!("cannot read {}", path.display())),
            None if std::io::stdin().is_terminal() => {
                Err(Error::usage("pipe a stream from `varve send` in, or give --input"))
            }
            None => std::io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .map(File::from)
                .context("cannot read the stream"),
        }
    }

    async fn keep_partial(&self, streams: &mut Streams, mut failure: Error) -> Error {
        streams.start_afresh().await;
        let found = streams.look(&self.name).await;
        let resume = found
            .ok()
            .and_then(|end| end.position)
            .map(|position| format!(", or only its rest, with `varve send --resume {position}`"));
        failure.message +=
            &format!(". What has arrived is kept: receive the stream again{}", resume.unwrap_or_default());
        failure
    }

    pub async fn run(self, client: Client, output: Output) -> Result<()> {
        let (mut streams, name) = (Streams::new(client), &self.name);
        if self.abort {
            streams.abort(name, false).await?;
            return output.show(
                &wire::Deleted { deleted: name.clone() },
                [format!("Dropped what had arrived for {name}.")],
            );
        }
        let input = self.open()?;
        let (total_bytes, mut frames) = (input.metadata().map_or(0, |found| found.len()), frames_of(input));
        let header = frames.recv().await.unwrap_or_else(|| Err(Error::invalid("the stream is empty")))?;
        let snapshot = Frame::decode(&header)?.header()?.snapshot;
        let is_resumed = streams.look(name).await.is_ok_and(|end| end.position.is_some());
        streams.begin(name, header.clone(), &self.landing, self.force).await?;
        let (bar, mut received_bytes) = (Bar::new("Receiving"), header.len() as u64);
        let load = async {
            while let Some(frame) = frames.recv().await.transpose()? {
                received_bytes += frame.len() as u64;
                streams.load(name, frame).await?;
                bar.set(received_bytes, total_bytes.max(received_bytes));
            }
            Ok(())
        };
        let loaded = tokio::select! {
            loaded = load => loaded,
            error = interruption() => Err(error),
        };
        drop(bar);
        let StreamEnd { kind, .. } = match async {
            loaded?;
            streams.finish(name, header, false).await
        }
        .await
        {
            Ok(end) => end,
            Err(failure) if self.resumable || is_resumed => {
                return Err(self.keep_partial(&mut streams, failure).await);
            }
            Err(failure) => return Err(streams.undo(name, failure).await),
        };
        let line =
            format!("Received {name}@{snapshot}, in {}. The {kind} now holds that.", bytes(received_bytes));
        output.show(&Received { name: self.name, kind, snapshot, received_bytes }, [line])
    }
}
