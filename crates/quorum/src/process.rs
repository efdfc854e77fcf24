//! The etcd program, and one run of it.

use crate::relay::peer_url;
use crate::site::{Site, file_error, make_dir};
use crate::thread;
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use tokio::time::Instant;
use varve_cluster::NodeId;
use varve_io::{Result, error, fail};
use varve_trust::Founding;

pub const HOW_TO_INSTALL: &str =
    "install etcd 3.4 or later with `apt install etcd-server` or `conda install -c conda-forge etcd`";
const STOP_TIME: Duration = Duration::from_secs(2);
const STOP_POLL: Duration = Duration::from_millis(10);
const MAX_LOG_BYTES: u64 = 8 << 20;

const TUNING: [&str; 12] = [
    // A lost leader is replaced in 0.6 to 1.2 s, well inside a node's lease.
    "--heartbeat-interval=60",
    "--election-timeout=600",
    "--pre-vote=true",
    // etcd's check refuses to add a learner while a voter is dead. `plan` makes its own.
    "--strict-reconfig-check=false",
    // Bounds the log that etcd keeps in memory.
    "--snapshot-count=2000",
    "--max-request-bytes=4194304",
    "--max-txn-ops=1024",
    "--client-cert-auth",
    "--peer-client-cert-auth",
    "--enable-grpc-gateway=false",
    "--logger=zap",
    "--log-level=warn",
];

#[derive(Clone)]
pub struct Program(PathBuf);

/// How a member without data begins.
pub enum Beginning {
    Alone,
    /// `NAME=URL` for every member, itself among them.
    Among(Vec<String>),
}

pub fn member_name(node: NodeId) -> String {
    format!("node{}", node.0)
}

/// etcd goes by its write-ahead log, which it puts in place whole.
pub fn has_data(data_dir: &Path) -> bool {
    let mut files = fs::read_dir(data_dir.join("member/wal")).into_iter().flatten().flatten();
    files.any(|file| file.path().extension().is_some_and(|extension| extension == "wal"))
}

fn parse_version(output: &str) -> Option<[u32; 3]> {
    let mut numbers = output.lines().find_map(|line| line.strip_prefix("etcd Version: "))?.split(['.', '-']);
    let mut next = || numbers.next()?.trim().parse().ok();
    Some([next()?, next()?, next()?])
}

/// These are the least that etcd's maintainers recommend. After a crash, a lone voter of an earlier
/// release may have lost a write that it acknowledged, and a member of an early 3.5 may have diverged.
fn is_sound(version: [u32; 3]) -> bool {
    ([3, 4, 22]..[3, 5, 0]).contains(&version) || version >= [3, 5, 6]
}

impl Program {
    pub async fn find() -> Result<Program> {
        let runnable = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let dirs = std::env::var_os("PATH").unwrap_or_default();
        let paths = std::env::split_paths(&dirs).filter_map(|dir| std::path::absolute(dir.join("etcd")).ok());
        let Some(program) = paths.into_iter().find(runnable).map(Program) else {
            fail!(NotFound, "a cluster needs etcd, which is not on the PATH; {HOW_TO_INSTALL}");
        };
        let mut command = program.command();
        let output = thread::blocking(move || command.arg("--version").output()).await;
        let path = program.0.display();
        match parse_version(&String::from_utf8_lossy(&output.map_err(file_error(&program.0))?.stdout)) {
            Some(version) if is_sound(version) => Ok(program),
            Some([major, minor, patch]) if (major, minor) >= (3, 4) => {
                tracing::warn!(
                    "{path} is etcd {major}.{minor}.{patch}, which can lose writes in a crash; \
                     upgrade it to 3.4.22, 3.5.6 or a later release"
                );
                Ok(program)
            }
            Some([major, minor, _]) => fail!(Invalid, "{path} is etcd {major}.{minor}; {HOW_TO_INSTALL}"),
            None => fail!(Invalid, "{path} does not tell its version; {HOW_TO_INSTALL}"),
        }
    }

    /// etcd would take flags from `ETCD_*`, and send its peers' traffic to `HTTPS_PROXY`.
    fn command(&self) -> Command {
        let mut command = Command::new(&self.0);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        command
    }

    /// Must be called on the quorum's thread.
    pub fn start(
        &self,
        site: &Site,
        (node, founding): (NodeId, Founding),
        data_dir: &Path,
        beginning: &Beginning,
    ) -> Result<Process> {
        make_dir(data_dir)?;
        make_dir(&site.run_dir())?;
        let log = site.etcd_dir().join("etcd.log");
        let open_log =
            || File::options().append(true).create(true).mode(0o600).open(&log).map_err(file_error(&log));
        let (name, url) = (member_name(node), peer_url(node, founding));
        let (state, members) = match beginning {
            Beginning::Alone => ("new", format!("{name}={url}")),
            Beginning::Among(members) => ("existing", members.join(",")),
        };
        let mut command = self.command();
        command.args(TUNING).arg("--data-dir").arg(data_dir).args([
            format!("--name={name}"),
            format!("--listen-peer-urls=https://{}", site.peer_address()),
            format!("--listen-client-urls=https://{}", site.client_address()),
            format!("--advertise-client-urls=https://{}", site.client_address()),
            format!("--initial-advertise-peer-urls={url}"),
            format!("--initial-cluster={members}"),
            format!("--initial-cluster-state={state}"),
            format!("--initial-cluster-token={founding}"),
            format!("--quota-backend-bytes={}", site.quota_bytes),
        ]);
        for (flag, file) in [("trusted-ca", "ca.pem"), ("cert", "node.pem"), ("key", "node.key")] {
            command.arg(format!("--{flag}-file")).arg(site.tls_dir().join(file));
            command.arg(format!("--peer-{flag}-file")).arg(site.tls_dir().join(file));
        }
        // In a group of its own, so that Ctrl-C leaves it running while the node hands over its work.
        command.current_dir(site.run_dir()).process_group(0).stdout(open_log()?).stderr(open_log()?);
        let parent = getpid();
        let end_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: only code between fork and exec can ask for the signal. It makes two system calls,
        // and neither allocates nor takes a lock.
        unsafe { command.pre_exec(end_with_parent) };
        let child = command
            .spawn()
            .map_err(|cause| error!(Unavailable, "cannot run {}: {cause}", self.0.display()))?;
        Ok(Process { child, log, began: Instant::now() })
    }
}

/// Dropping it kills etcd.
pub struct Process {
    child: Child,
    pub log: PathBuf,
    pub began: Instant,
}

impl Process {
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Keeps one earlier log. etcd appends, so the file may be emptied under it.
    pub async fn trim_log(&self) {
        if fs::metadata(&self.log).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
            let log = self.log.clone();
            let trim = move || {
                let copied = fs::copy(&log, log.with_added_extension("old"));
                File::options().write(true).open(&log)?.set_len(0).and(copied)
            };
            if let Err(cause) = thread::blocking(trim).await {
                tracing::warn!("cannot rotate {}: {cause}", self.log.display());
            }
        }
    }

    pub async fn stop(mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            let deadline = Instant::now() + STOP_TIME;
            if self.ended().is_none() && kill_process(Pid::from_child(&self.child), signal).is_ok() {
                while self.ended().is_none() && Instant::now() < deadline {
                    tokio::time::sleep(STOP_POLL).await;
                }
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It fails only if etcd has ended.
        let _ = self.child.kill();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_that_lose_writes_are_known() {
        assert_eq!([[3, 3, 27], [3, 4, 16], [3, 5, 0], [3, 5, 5]].map(is_sound), [false; 4]);
        assert_eq!([[3, 4, 22], [3, 4, 40], [3, 5, 6], [3, 6, 0]].map(is_sound), [true; 4]);
    }

    #[test]
    fn the_version_is_found_among_other_lines() {
        assert_eq!(
            parse_version("running on arm64\netcd Version: 3.4.23\nGo Version: go1.19\n"),
            Some([3, 4, 23])
        );
        assert_eq!(parse_version("etcd Version: 3.10.0-rc.1"), Some([3, 10, 0]));
        assert_eq!(["", "etcd Version: 3", "etcd Version: x.y"].map(parse_version), [None; 3]);
    }
}
