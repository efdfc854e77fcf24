//! What a node can see of its own machine. It blocks.

use super::finding;
use crate::wire::Finding;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use varve_node::Node;

const LEAST_OPEN_FILES: u64 = 16_384;
const MEMORY_FILE_SYSTEMS: [i64; 2] = [0x0102_1994, 0x8584_58f6];

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Examination {
    pub findings: Vec<Finding>,
    /// The MTU of the route to each other node, by its id.
    pub mtus: BTreeMap<u32, u32>,
    pub unreached: Vec<u32>,
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn listing(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn open_files() -> Finding {
    // A node raises its own limit that far.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fix = "systemctl edit varve  # add LimitNOFILE=1048576 under [Service]; or start it after `ulimit -Hn 1048576`";
    finding(
        "open-files",
        format!("It may open {limit} files, and each connection takes one."),
        (limit < LEAST_OPEN_FILES).then(|| fix.to_owned()),
    )
}

fn io_uring() -> Finding {
    match varve_io::engine_name() {
        "io_uring" => finding("io_uring", "It can use io_uring.", None),
        _ => {
            let fix = "sysctl -w kernel.io_uring_disabled=0  # in a container, let its seccomp profile allow io_uring";
            finding(
                "io_uring",
                "It cannot use io_uring, so drives' I/O takes more CPU.",
                Some(fix.to_owned()),
            )
        }
    }
}

fn governor(sys: &Path) -> Finding {
    let governors = listing(sys.join("devices/system/cpu/cpufreq"))
        .filter_map(|policy| read(policy.join("scaling_governor")));
    match governors.into_iter().find(|governor| governor != "performance") {
        None => finding("cpu-governor", "No CPU governor slows its cores.", None),
        Some(name) => {
            let fix = "echo performance | tee /sys/devices/system/cpu/cpufreq/policy*/scaling_governor";
            finding(
                "cpu-governor",
                format!("The CPU governor is {name}, which adds to each request's latency."),
                Some(fix.to_owned()),
            )
        }
    }
}

/// `device` is its directory in sysfs.
fn device_cache(id: u32, device: &Path) -> Finding {
    let disk = if device.join("partition").exists() { device.join("..") } else { device.to_owned() };
    let setting = disk.join("queue/write_cache");
    let claims =
        listing(disk.join("device/scsi_disk")).filter_map(|unit| read(unit.join("cache_type"))).next();
    match read(&setting).as_deref() {
        Some("write through") if claims.is_some_and(|claims| claims.starts_with("write back")) => {
            let message = format!(
                "Drive {id} has a write cache that the kernel does not flush: a power cut can lose data."
            );
            finding("write-cache", message, Some(format!("echo 'write back' >{}", setting.display())))
        }
        Some("write through") => {
            finding("write-cache", format!("Drive {id} has no volatile write cache."), None)
        }
        _ => finding("write-cache", format!("Drive {id} is flushed at each write, which is safe."), None),
    }
}

fn write_cache(sys: &Path, id: u32, path: &Path) -> Option<Finding> {
    let found = path.metadata().ok()?;
    let is_device = found.file_type().is_block_device();
    if !is_device && MEMORY_FILE_SYSTEMS.contains(&(rustix::fs::statfs(path).ok()?.f_type as _)) {
        let message = format!("Drive {id} is a file in memory: a restart of the machine loses it.");
        return Some(finding("write-cache", message, Some(format!("varve drive replace {id} PATH"))));
    }
    let number = if is_device { found.rdev() } else { found.dev() };
    Some(device_cache(
        id,
        &sys.join(format!("dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number))),
    ))
}

/// It sends nothing.
fn route_mtu(to: SocketAddr) -> Option<u32> {
    let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(to).ok()?;
    if to.is_ipv4() { rustix::net::sockopt::ip_mtu(&socket) } else { rustix::net::sockopt::ipv6_mtu(&socket) }
        .ok()
}

/// The checks that need no node.
pub fn examine_host() -> Vec<Finding> {
    vec![open_files(), io_uring(), governor(Path::new("/sys"))]
}

pub fn examine_node(node: &Node) -> Examination {
    let (map, mut found) = (node.map(), Examination { findings: examine_host(), ..Examination::default() });
    for drive in map.drives_of(node.id()) {
        found.findings.extend(write_cache(
            Path::new("/sys"),
            drive.id,
            Path::new(OsStr::from_bytes(&drive.path)),
        ));
    }
    for (other, is_up) in node.roster().nodes.into_iter().filter(|(other, _)| other.id != node.id().0) {
        found.mtus.extend(other.address.parse().ok().and_then(route_mtu).map(|mtu| (other.id, mtu)));
        found.unreached.extend((!is_up).then_some(other.id));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_governor_and_an_unflushed_cache_are_found() {
        let sys = tempfile::tempdir().unwrap();
        let set = |path: &str, text| {
            let path = sys.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
            [governor(sys.path()).passed, device_cache(1, &sys.path().join("sda/sda1")).passed]
        };
        assert_eq!(set("sda/sda1/partition", "1\n"), [true, true]);
        assert_eq!(set("devices/system/cpu/cpufreq/policy3/scaling_governor", "powersave\n"), [false, true]);
        assert_eq!(set("sda/queue/write_cache", "write through\n"), [false, true]);
        assert_eq!(set("sda/device/scsi_disk/0:0:0:0/cache_type", "write back\n"), [false, false]);
    }
}
