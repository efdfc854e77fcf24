//! What `smartctl --json` says of this node's drives.

use super::Watch;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

const PROGRAM: &str = "smartctl";
const PAUSE: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_secs(2);
const PATIENCE_SECONDS: &str = "30";
const MOST_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Smart {
    pub id: u32,
    /// Why it is about to fail.
    pub failing: Option<String>,
    /// Of an SSD's rated writes.
    pub worn_percent: Option<u64>,
    /// In its whole life, by anyone.
    pub written_bytes: Option<u64>,
}

/// `None` if it says nothing of the drive's health.
fn parse(id: u32, output: &[u8]) -> Option<Smart> {
    let said: Value = serde_json::from_slice(output).ok()?;
    let passed = said["smart_status"]["passed"].as_bool()?;
    let (nvme, table) =
        (&said["nvme_smart_health_information_log"], said["ata_smart_attributes"]["table"].as_array());
    let attribute = |names: &[&str]| table?.iter().find(|row| names.iter().any(|name| row["name"] == *name));
    let raw = |name| attribute(&[name])?["raw"]["value"].as_u64();
    // Of NVMe's warnings, the one about temperature passes.
    let warnings = nvme["critical_warning"].as_u64();
    let failing = if warnings.map_or(!passed, |warnings| warnings & !2 != 0) {
        Some("its own health check says so".to_owned())
    } else {
        let unreadable = raw("Current_Pending_Sector").max(raw("Offline_Uncorrectable"));
        unreadable.filter(|&count| count >= 8).map(|count| format!("it cannot read {count} of its sectors"))
    };
    let life = ["Wear_Leveling_Count", "Media_Wearout_Indicator", "SSD_Life_Left", "Percent_Lifetime_Remain"];
    let worn_percent = [
        &nvme["percentage_used"],
        &said["endurance_used"]["current_percent"],
        &said["scsi_percentage_used_endurance_indicator"],
    ]
    .into_iter()
    .find_map(Value::as_u64)
    .or_else(|| Some(100u64.saturating_sub(attribute(&life)?["value"].as_u64()?)));
    let gigabytes = said["scsi_error_counter_log"]["write"]["gigabytes_processed"]
        .as_str()
        .and_then(|text| text.parse().ok());
    let written_bytes = (nvme["data_units_written"].as_u64().map(|units| units.saturating_mul(512_000)))
        .or_else(|| Some(raw("Total_LBAs_Written")?.saturating_mul(said["logical_block_size"].as_u64()?)))
        .or_else(|| Some(raw("Host_Writes_32MiB")?.saturating_mul(32 << 20)))
        .or(gigabytes.map(|gigabytes: f64| (gigabytes * 1e9) as u64));
    Some(Smart { id, failing, worn_percent, written_bytes })
}

/// Its exit status is a mask of findings, so only its output counts.
fn ask(program: &str, id: u32, path: &Path) -> Option<Smart> {
    let is_device = path.metadata().is_ok_and(|found| found.file_type().is_block_device());
    if program == PROGRAM && !is_device {
        return None;
    }
    let mut command = Command::new("timeout");
    command.args([
        "--kill-after=5",
        PATIENCE_SECONDS,
        "sh",
        "-c",
        &format!("PATH=$PATH:/usr/sbin; {program} --json --all \"$1\""),
        "sh",
    ]);
    let mut child =
        command.arg(path).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let mut output = vec![];
    let read = child.stdout.take()?.take(MOST_OUTPUT_BYTES).read_to_end(&mut output);
    child.wait().and(read).ok().and_then(|_| parse(id, &output))
}

impl Watch {
    /// Looks every ten minutes, and whenever the node's drives or the setting for draining change.
    pub(super) async fn watch_drives(self: Arc<Self>, program: String) {
        let (mut basis, mut due) = (None, tokio::time::Instant::now());
        loop {
            let map = self.node.map();
            let drives: Vec<_> =
                map.drives_of(self.node.id()).map(|drive| (drive.id, drive.path.clone())).collect();
            if basis.replace((drives.clone(), map.auto_drain)) == Some((drives.clone(), map.auto_drain))
                && due.elapsed().is_zero()
            {
                tokio::time::sleep(TICK).await;
                continue;
            }
            due = tokio::time::Instant::now() + PAUSE;
            let program = program.clone();
            let look = move || {
                drives
                    .iter()
                    .filter_map(|(id, path)| ask(&program, *id, Path::new(OsStr::from_bytes(path))))
                    .collect()
            };
            let found: Vec<Smart> = tokio::task::spawn_blocking(look).await.unwrap_or_default();
            self.state().smart.clone_from(&found);
            // One at a time, so that a wrong verdict on a whole batch cannot empty the cluster.
            let map = self.node.map();
            if let Some(drive) = found.iter().find(|drive| drive.failing.is_some())
                && map.auto_drain
                && map.drives.iter().all(|drive| !drive.draining)
            {
                match self.node.drain_drive(drive.id).await {
                    Ok(()) => tracing::warn!(drive = drive.id, "draining a failing drive"),
                    Err(error) => tracing::warn!(drive = drive.id, "cannot drain a failing drive: {error}"),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(said: Value) -> Option<(bool, Option<u64>, Option<u64>)> {
        parse(1, said.to_string().as_bytes())
            .map(|found| (found.failing.is_some(), found.worn_percent, found.written_bytes))
    }

    #[test]
    fn each_kind_of_drive_is_read() {
        let nvme = |warning| {
            let log = json!({"critical_warning": warning, "percentage_used": 7, "data_units_written": 2});
            read(json!({"smart_status": {"passed": false}, "nvme_smart_health_information_log": log}))
        };
        assert_eq!(
            [nvme(2), nvme(4)],
            [false, true].map(|failing| Some((failing, Some(7), Some(1_024_000))))
        );
        let table = json!([
            {"name": "Wear_Leveling_Count", "value": 80, "raw": {"value": 600}},
            {"name": "Total_LBAs_Written", "value": 99, "raw": {"value": 4}},
            {"name": "Current_Pending_Sector", "value": 100, "raw": {"value": 24}},
        ]);
        let ata = json!({"smart_status": {"passed": true}, "logical_block_size": 512, "ata_smart_attributes": {"table": table}});
        assert_eq!(read(ata), Some((true, Some(20), Some(2048))));
        assert_eq!(read(json!({"smartctl": {"exit_status": 2}})), None);
        assert_eq!(read(json!([1])), None);
    }
}
