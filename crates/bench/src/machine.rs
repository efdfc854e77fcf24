//! What a report says of a machine, and the CPU time of its processes.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Machine {
    pub processor: String,
    /// Those that this process may use.
    pub threads: usize,
    pub memory_bytes: u64,
    pub kernel: String,
    pub release: String,
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
}

impl Machine {
    pub fn this() -> Self {
        let memory_kib =
            field("/proc/meminfo", "MemTotal").and_then(|text| text.split(' ').next()?.parse().ok());
        let build = if cfg!(debug_assertions) { ", a debug build" } else { "" };
        Self {
            processor: field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.to_owned()),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: memory_kib.unwrap_or(0u64) << 10,
            kernel: format!("Linux {}", rustix::system::uname().release().to_string_lossy()),
            release: format!("Varve {}{build}", env!("CARGO_PKG_VERSION")),
        }
    }
}

/// User and system time of all the threads of a process. Zero if it has ended.
pub(crate) fn cpu_time(process: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    unsafe {
        if libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) == 0 {
            libc::clock_gettime(clock, &mut time);
        }
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
