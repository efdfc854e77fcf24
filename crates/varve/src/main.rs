//! The `varve` command: `up` runs a node, and the other commands talk to its admin API.

mod args;
mod certificate;
mod cli;
mod client;
mod commands;
mod directory;
mod error;
mod files;
mod floating;
mod forming;
mod gateways;
mod objects;
mod output;
mod process;
mod remote;
mod san;
mod settings;
mod streams;

use clap::Parser;
use error::{Context, Error};
use output::Output;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const USAGE_ERROR: u8 = 2;

fn main() -> ExitCode {
    let cli = match cli::Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            let message = error.to_string();
            message.lines().for_each(output::note);
            let json = std::env::args_os().any(|argument| argument == "--json");
            Output { json }.failure(&Error::invalid(message.trim_end()));
            return ExitCode::from(USAGE_ERROR);
        }
    };
    let output = Output { json: cli.json };
    run(cli, output).unwrap_or_else(|error| {
        output::note(&format!("error: {}", error.message));
        output.failure(&error);
        if error.is_usage { ExitCode::from(USAGE_ERROR) } else { ExitCode::FAILURE }
    })
}

fn run(cli: cli::Cli, output: Output) -> error::Result<ExitCode> {
    let is_guess = cli.dir.is_none();
    let directory = directory::Directory::locate(cli.dir, matches!(cli.command, cli::Command::Up(_)))?;
    // It would leave files that the service's user cannot read, or else found a second cluster.
    if matches!(cli.command, cli::Command::Recover(_))
        && is_guess
        && directory.path() == directory::SYSTEM_DIR
    {
        let advice = "run `varve recover` as the service's user, and name the directory with --dir";
        return Err(Error::invalid(format!("the system's node is in {}; {advice}", directory::SYSTEM_DIR)));
    }
    // The node's cores have runtimes of their own; this one carries only commands and the admin API.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let result = runtime.block_on(commands::run(cli.command, &directory, output));
    runtime.shutdown_background();
    result
}
