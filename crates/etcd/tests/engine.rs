//! The engine against the `etcd` on the PATH, which `tools/test` installs.

use rustix::process::{Pid, Signal, kill_process};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use varve_cluster::{Change, Revision, State};
use varve_etcd::{Endpoint, Etcd, Server};
use varve_io::{ErrorKind, Result};

/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(120);

struct Members {
    processes: Vec<Child>,
    servers: Vec<Server>,
    _data: TempDir,
}

impl Members {
    /// On loopback addresses of their own, so that tests can run side by side.
    async fn start(count: u8, flags: &[&str]) -> Members {
        let [a, b, ..] = varve_io::entropy().to_le_bytes();
        let url = |member: u8, port: u16| format!("http://127.{}.{b}.{member}:{port}", a % 254 + 1);
        let all: Vec<_> = (1..=count).map(|member| format!("m{member}={}", url(member, 9402))).collect();
        let data = tempfile::tempdir().unwrap();
        let mut members = Members { processes: Vec::new(), servers: Vec::new(), _data: data };
        for member in 1..=count {
            let (peer, client) = (url(member, 9402), url(member, 9403));
            let mut command = Command::new("etcd");
            command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
            command.current_dir(&members._data).stderr(Stdio::null()).args(flags).args([
                format!("--name=m{member}"),
                format!("--initial-cluster={}", all.join(",")),
                format!("--listen-peer-urls={peer}"),
                format!("--initial-advertise-peer-urls={peer}"),
                format!("--listen-client-urls={client}"),
                format!("--advertise-client-urls={client}"),
            ]);
            members.processes.push(command.spawn().expect("etcd is on the PATH"));
            let endpoint = Endpoint::parse(&client, None).unwrap();
            members.servers.push(Server::new(tokio::runtime::Handle::current(), endpoint));
        }
        for server in &members.servers {
            patiently(async || Etcd::new("a/".into(), vec![server.clone()]).get("").await).await;
        }
        members
    }

    fn state(&self, prefix: &str) -> Etcd {
        Etcd::new(prefix.to_owned(), self.servers.clone())
    }

    fn signal(&self, member: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.processes[member]), signal).unwrap();
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        for process in &mut self.processes {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}

/// A busy machine can make any one call time out.
async fn patiently<T>(call: impl AsyncFn() -> Result<T>) -> T {
    let began = Instant::now();
    loop {
        match call().await {
            Ok(value) => return value,
            Err(error) => {
                assert!(error.kind == ErrorKind::Unavailable && began.elapsed() < PATIENCE, "{error}")
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn set(key: &str, expected: Revision, value: &[u8]) -> Change {
    Change { key: key.to_owned(), expected, value: Some(value.to_vec()) }
}

/// Commits and reads the first key back, as callers must, and returns its revision if it was changed.
async fn commit(state: &Etcd, changes: &[Change]) -> Option<Revision> {
    let told = patiently(async || state.commit(changes.to_vec()).await).await;
    let found = patiently(async || state.get(&changes[0].key).await).await;
    let landed = found.as_ref().map(|entry| &entry.value) == changes[0].value.as_ref();
    assert!(told.is_none_or(|told| landed && found.as_ref().is_none_or(|entry| entry.revision == told)));
    landed.then(|| found.map_or(Revision(0), |entry| entry.revision))
}

async fn keys(state: &Etcd, prefix: &str) -> Vec<String> {
    patiently(async || state.list(prefix).await).await.into_iter().map(|entry| entry.key).collect()
}

#[tokio::test]
async fn commits_are_all_or_nothing_and_lists_are_whole() {
    let members = Members::start(1, &["--max-request-bytes=4194304"]).await;
    let (state, neighbour, absent) = (members.state("a/"), members.state("a0"), Revision(0));
    commit(&neighbour, &[set("x", absent, b"theirs")]).await.unwrap();

    let first = commit(&state, &[set("x", absent, b"1"), set("y", absent, b"")]).await.unwrap();
    assert_eq!(commit(&state, &[set("x", absent, b"2")]).await, None);
    assert_eq!(commit(&state, &[set("z", absent, b"2"), set("y", absent, b"2")]).await, None);
    let delete = Change { key: "y".into(), expected: first, value: None };
    let second = commit(&state, &[set("x", first, &vec![7; 3 << 19]), delete]).await.unwrap();
    assert!(second > first);
    assert_eq!(commit(&state, &[set("x", first, b"3")]).await, None);
    assert_eq!(keys(&state, "").await, ["x"]);

    let names: Vec<_> = (0..300).map(|number| format!("n/é{number:03}")).collect();
    for batch in names.chunks(100) {
        commit(&state, &batch.iter().map(|name| set(name, absent, b"v")).collect::<Vec<_>>()).await.unwrap();
    }
    commit(&state, &[set("n", absent, b"v"), set("n0", absent, b"v")]).await.unwrap();
    assert_eq!(keys(&state, "n/").await, names);

    let huge = state.commit(vec![set("huge", absent, &vec![0; (4 << 20) + 1])]).await;
    assert!(huge.is_err() && !keys(&state, "huge").await.contains(&"huge".to_owned()));
}

#[tokio::test]
async fn a_stopped_leader_is_passed_over_and_a_lost_quorum_is_named() {
    let members = Members::start(3, &["--pre-vote"]).await;
    let leader = patiently(async || {
        for (at, server) in members.servers.iter().enumerate() {
            if server.status().await?.leads() {
                return Ok(at);
            }
        }
        varve_io::fail!(Unavailable, "no leader")
    })
    .await;
    let mut servers = members.servers.clone();
    servers.swap(0, leader);
    let state = Etcd::new("a/".into(), servers);
    let first = commit(&state, &[set("k", Revision(0), b"1")]).await.unwrap();

    members.signal(leader, Signal::STOP);
    let second = commit(&state, &[set("k", first, b"2")]).await.unwrap();

    members.signal((leader + 1) % 3, Signal::STOP);
    // The signal takes effect a moment after it is sent.
    while members.servers[(leader + 1) % 3].status().await.is_ok() {}
    let error = state.get("k").await.unwrap_err();
    assert!(error.kind == ErrorKind::Unavailable && error.message.contains("no quorum"), "{error}");

    members.signal(leader, Signal::CONT);
    commit(&state, &[set("k", second, b"3")]).await.unwrap();
}

#[tokio::test]
async fn a_full_etcd_says_so_and_takes_writes_again_once_it_is_shrunk() {
    let members = Members::start(1, &["--quota-backend-bytes=4194304"]).await;
    let (state, server) = (members.state("a/"), &members.servers[0]);
    let write = async |value: &[u8]| {
        let expected = state.get("k").await?.map_or(Revision(0), |entry| entry.revision);
        state.commit(vec![set("k", expected, value)]).await
    };
    let began = Instant::now();
    while !write(&[1; 256 << 10]).await.is_err_and(|error| error.message.contains("NOSPACE")) {
        assert!(began.elapsed() < PATIENCE);
    }
    let full = patiently(async || {
        let status = server.status().await?;
        status.alarms().eq(["NOSPACE"]).then_some(status).ok_or(varve_io::error!(Unavailable, "no alarm"))
    })
    .await;

    server.compact(full.revision()).await.unwrap();
    server.defragment().await.unwrap();
    patiently(async || server.clear_space_alarms().await).await;
    let status = patiently(async || server.status().await).await;
    assert!(status.size_bytes < full.size_bytes / 2 && status.alarms().count() == 0);
    patiently(async || write(b"again").await).await;
}

#[tokio::test]
async fn a_member_that_has_gone_back_in_time_is_not_believed() {
    let (ours, restored) = (Members::start(1, &[]).await, Members::start(1, &[]).await);
    let state = ours.state("a/");
    commit(&state, &[set("k", Revision(0), b"1")]).await.unwrap();
    state.set_servers(restored.servers.clone());
    let began = Instant::now();
    while !state.get("k").await.unwrap_err().message.contains("back in time") {
        assert!(began.elapsed() < PATIENCE);
    }
}
