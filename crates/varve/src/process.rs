//! The process of a running node: its limits, its signals and its end.

use crate::error::Error;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::os::unix::process::CommandExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Each client, and each core's link to each other node, takes a descriptor. The usual soft limit is 1024.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// Replaces this process by a new run of the same command line. It returns only if that fails.
pub fn start_again() -> Error {
    // The link outlives an upgrade that replaced the file, but would give the process the name `exe`.
    let program =
        std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let error = std::process::Command::new(program).args(std::env::args_os().skip(1)).exec();
    Error::new("system", format!("cannot start again: {error}; run `varve up`"))
}

/// A core that has panicked would leave its clients waiting for ever. Release builds abort anyway.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn catch() -> std::io::Result<StopSignals> {
        Ok(StopSignals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Tells systemd, if that has started the node, that it serves.
pub fn announce_ready() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    let Ok(path) = std::env::var("NOTIFY_SOCKET") else { return };
    let address = path
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&path), SocketAddr::from_abstract_name);
    if let Err(error) =
        address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address))
    {
        tracing::warn!("cannot tell systemd that the node is ready: {error}");
    }
}
