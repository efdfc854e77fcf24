//! Imports of volumes. The node does the work, so these commands only ask and watch.

use crate::args::rate::{bandwidth, or_zero};
use crate::args::{self, Optional, or_word};
use crate::client::{Client, segment};
use crate::commands::volume::introduce;
use crate::error::{Context, Error, Result};
use crate::output::{self, Bar, Output, POLL_INTERVAL};
use std::ffi::{OsStr, OsString};
use std::time::{Duration, Instant};
use varve_admin::wire::{self, Dataset, Import, ImportState};
use varve_admin::words::bytes;
use varve_node::NewImport;

/// How long a wait lasts while the volume is offline, as in a takeover.
const OFFLINE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a volume's progress until its source is no longer needed
    #[command(after_help = "Examples:\n  varve import wait db")]
    Wait {
        #[arg(value_parser = args::name)]
        name: String,
    },
    /// List the volumes that still need their sources
    #[command(after_help = "Examples:\n  varve import list")]
    List,
    /// Change the rate of a volume's import, or say where its source has moved
    #[command(
        after_help = "Examples:\n  varve import set db --rate off\n  varve import set db --source /mnt/new/db.img"
    )]
    #[group(id = "edit", required = true, multiple = true, args = ["rate", "source"])]
    Set {
        #[arg(value_parser = args::name)]
        name: String,
        /// Bytes a second, such as 500M
        #[arg(long, value_name = "RATE|off", value_parser = or_word("off", bandwidth))]
        rate: Option<Optional<u64>>,
        /// The same image, as this node reaches it
        #[arg(long)]
        source: Option<OsString>,
    },
}

/// The node has another working directory.
pub fn source_for_node(source: &OsStr) -> Result<String> {
    let is_url = source.to_string_lossy().contains("://");
    let source =
        if is_url { source.into() } else { std::path::absolute(source).context("cannot find the source")? };
    source
        .into_os_string()
        .into_string()
        .map_err(|_| Error::invalid("the source's path is not UTF-8; give a link to it"))
}

fn route(name: &str) -> String {
    format!("/imports/{}", segment(name))
}

fn table(imports: &[Import]) -> Vec<String> {
    let row = |import: &Import| {
        let rate = import.bytes_per_second.map_or("no limit".to_owned(), |rate| format!("{}/s", bytes(rate)));
        let state = if import.trouble.is_some() { "stalled" } else { "copying" }.to_owned();
        [
            import.name.clone(),
            format!("{} of {}", bytes(import.done_bytes), bytes(import.total_bytes)),
            rate,
            state,
            import.source.clone(),
        ]
    };
    output::headed_table(["IMPORT", "DONE", "RATE", "STATE", "SOURCE"], imports.iter().map(row))
}

async fn wait(client: &mut Client, name: &str) -> Result<ImportState> {
    let (bar, mut last_trouble, mut heard) = (Bar::new("Importing"), None, Instant::now());
    loop {
        match client.get::<ImportState>(&route(name)).await {
            Ok(ImportState { import: Some(Import { done_bytes, total_bytes, trouble, .. }), .. }) => {
                bar.set(done_bytes, total_bytes);
                if let Some(trouble) = trouble.as_ref().filter(|_| last_trouble.is_none()) {
                    output::note(&format!("warning: {trouble}. The import goes on when that is mended"));
                }
                (last_trouble, heard) = (trouble, Instant::now());
            }
            Err(error) if error.code == "unavailable" && heard.elapsed() < OFFLINE_PATIENCE => {
                client.reconnect_if_stale().await?
            }
            outcome => return outcome,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub async fn begin(mut client: Client, output: Output, new: NewImport, waits: bool) -> Result<()> {
    let (mut volume, name): (Dataset, _) = (client.post("/imports", &new).await?, &new.name);
    let news = if waits {
        wait(&mut client, name).await?;
        volume = client.get(&format!("/volumes/{}", segment(name))).await?;
        format!("Imported volume {name}. Its source is no longer needed.")
    } else {
        format!(
            "Volume {name} is in service. Keep its source as it is until `varve import wait {name}` returns."
        )
    };
    output.show(&volume, introduce(news, &volume))
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Wait { name } => output.show(
                &wait(&mut client, &name).await?,
                [format!("Volume {name} is whole, and needs no source.")],
            ),
            Command::List => {
                let list: wire::Imports = client.get("/imports").await?;
                output.show(&list, table(&list.imports))
            }
            Command::Set { name, rate, source } => {
                let edit = wire::EditImport {
                    source: source.as_deref().map(source_for_node).transpose()?,
                    bytes_per_second: or_zero(rate),
                };
                let state: ImportState = client.patch(&route(&name), &edit).await?;
                output.show(&state, table(state.import.as_slice()))
            }
        }
    }
}
