//! One module for each command: its arguments, its work, and what it prints.

pub mod address;
pub mod alert;
pub mod backup;
pub mod bench;
pub mod bucket;
mod dataset;
pub mod doctor;
pub mod drive;
mod export;
pub mod import;
pub mod key;
mod lio;
mod manual;
pub mod mirror;
pub mod monitor;
pub mod mount;
pub mod node;
pub mod peer;
pub mod pool;
pub mod receive;
pub mod recover;
pub mod schedule;
pub mod scrub;
pub mod secret;
pub mod send;
pub mod share;
pub mod size;
mod size_report;
pub mod snapshot;
mod status;
pub mod tenant;
pub mod token;
pub mod up;
pub mod upgrade;
pub mod usage;
pub mod volume;
mod waiting;

use crate::cli::Command;
use crate::client::Client;
use crate::directory::Directory;
use crate::error::Result;
use crate::output::Output;
use std::process::ExitCode;

pub async fn run(command: Command, directory: &Directory, output: Output) -> Result<ExitCode> {
    let connect = Client::connect(directory);
    match command {
        Command::Up(up) => up.run(directory, output).await?,
        Command::Recover(recover) => recover.run(directory, output).await?,
        Command::Mount(mount) => mount.run(directory, output).await?,
        Command::Pool(command) => command.run(connect.await?, output).await?,
        Command::Volume(command) => {
            command.check()?;
            command.run(connect.await?, output).await?
        }
        Command::Share(command) => command.run(connect.await?, output).await?,
        Command::Bucket(command) => command.run(connect.await?, output).await?,
        Command::Key(command) => command.run(connect.await?, output).await?,
        Command::Tenant(command) => command.run(connect.await?, output).await?,
        Command::Usage(usage) => usage.run(connect.await?, output).await?,
        Command::Limit(limit) => limit.run(connect.await?, output).await?,
        Command::Secret(command) => command.run(connect.await?, output).await?,
        Command::Token(command) => command.run(connect.await?, output).await?,
        Command::Audit(audit) => audit.run(connect.await?, output).await?,
        Command::Snapshot(command) => command.run(connect.await?, output).await?,
        Command::Clone(clone) => clone.run(connect.await?, output).await?,
        Command::Schedule(command) => command.run(connect.await?, output).await?,
        Command::Send(send) => send.run(connect.await?, output).await?,
        Command::Receive(receive) => receive.run(connect.await?, output).await?,
        Command::Peer(command) => command.run(connect.await?, output).await?,
        Command::Mirror(command) => command.run(connect.await?, output).await?,
        Command::Backup(command) => return command.run(directory, output).await,
        Command::Drive(command) => command.run(connect.await?, output).await?,
        Command::Node(command) => command.run_in(directory, output).await?,
        Command::Address(command) => command.run(connect.await?, output).await?,
        Command::Top(top) => top.run(connect.await?, output).await?,
        Command::Events { limit } => monitor::events(connect.await?, output, limit).await?,
        Command::Forecast => monitor::forecast(connect.await?, output).await?,
        Command::Upgrade(command) => command.run(connect.await?, output).await?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Manual => manual::page()?,
        Command::Alert(command) => return command.run(connect.await?, output).await,
        Command::Bench(command) => return command.run(directory, output).await,
        Command::Doctor(doctor) => return doctor.run(directory, output).await,
        Command::Import(import) => return import.run(directory, output).await,
        Command::Size(size) => return size.run(directory, output).await,
        Command::Status => return status::run(connect.await?, output).await,
        Command::Scrub(scrub) => return scrub.run(connect.await?, output).await,
    }
    Ok(ExitCode::SUCCESS)
}

fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
