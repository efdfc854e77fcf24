//! `varve volume lio`: a configuration for `targetctl restore`.

use super::dataset;
use crate::args;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::output::Output;
use serde_json::{Value, json};
use varve_admin::wire;
use varve_node::Kind;
use varve_volume::Protocol;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Fabric {
    /// QLogic adapters
    Qla2xxx,
    /// Emulex adapters
    Efct,
    /// Fibre Channel over Ethernet
    #[value(name = "tcm_fc")]
    TcmFc,
    /// A disk on the machine itself, to try the configuration without adapters
    Loopback,
}

#[derive(clap::Args)]
pub struct Lio {
    /// Exported volumes, which become LUNs from 0
    #[arg(value_name = "NAME", value_parser = args::name, required = true, num_args = 1..=256)]
    names: Vec<String>,
    /// A port of the machine that runs LIO
    #[arg(long = "wwpn", value_name = "WWPN", value_parser = port_name, required = true)]
    ports: Vec<String>,
    /// A port that may use the volumes
    #[arg(long = "initiator", value_name = "WWPN", value_parser = port_name, required = true)]
    initiators: Vec<String>,
    #[arg(long, default_value = "qla2xxx")]
    fabric: Fabric,
}

fn port_name(text: &str) -> std::result::Result<String, String> {
    let digits = text.trim().to_ascii_lowercase().replace(':', "");
    let digits = digits.strip_prefix("naa.").or(digits.strip_prefix("0x")).unwrap_or(&digits);
    if digits.len() != 16 || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err("a WWPN has 16 hexadecimal digits, as in 21:00:00:24:ff:00:00:01".to_owned());
    }
    Ok(format!("naa.{digits}"))
}

/// It has no write cache, and passes UNMAP on.
fn backstore(export: &wire::VolumeExport) -> Value {
    let device = match export.protocol {
        Protocol::Nvme => format!("/dev/disk/by-id/nvme-eui.{}", export.nguid),
        Protocol::Iscsi => format!("/dev/disk/by-id/wwn-0x{}", export.wwn),
    };
    let attributes =
        json!({"block_size": export.sector_bytes, "emulate_tpu": 1, "emulate_tpws": 1, "is_nonrot": 1});
    json!({
        "name": export.volume, "plugin": "block", "dev": device, "wwn": export.nguid,
        "readonly": false, "write_back": false, "attributes": attributes,
    })
}

impl Lio {
    fn target(&self, port: &str) -> Value {
        let numbered = || self.names.iter().enumerate();
        let luns: Vec<_> =
            numbered().map(|(index, name)| json!({"index": index, "storage_object": format!("/backstores/block/{name}")})).collect();
        let mapped: Vec<_> = numbered()
            .map(|(index, _)| json!({"index": index, "tpg_lun": index, "write_protect": false}))
            .collect();
        let acls: Vec<_> = self
            .initiators
            .iter()
            .map(|initiator| json!({"node_wwn": initiator, "mapped_luns": mapped}))
            .collect();
        let group = match self.fabric {
            Fabric::Loopback => json!({"tag": 1, "enable": true, "luns": luns}),
            Fabric::TcmFc => json!({"tag": 1, "enable": true, "luns": luns, "node_acls": acls}),
            _ => {
                json!({"tag": 1, "enable": true, "luns": luns, "node_acls": acls, "attributes": {"generate_node_acls": 0}})
            }
        };
        let fabric = clap::ValueEnum::to_possible_value(&self.fabric).expect("none is hidden");
        json!({"wwn": port, "fabric": fabric.get_name(), "tpgs": [group]})
    }

    pub async fn run(mut self, mut client: Client, output: Output) -> Result<()> {
        for list in [&mut self.names, &mut self.ports, &mut self.initiators] {
            let mut seen = std::collections::BTreeSet::new();
            list.retain(|entry| seen.insert(entry.clone()));
        }
        let mut backstores = vec![];
        for name in &self.names {
            let list: wire::VolumeExports =
                client.get(&(dataset::route(Kind::Volume, name) + "/exports")).await?;
            let advice = || {
                Error::invalid(format!(
                    "LIO's machine must attach the volume; run `varve volume export {name} --nvme`"
                ))
            };
            backstores.push(backstore(list.exports.last().ok_or_else(advice)?));
        }
        let targets: Vec<_> = self.ports.iter().map(|port| self.target(port)).collect();
        let configuration = json!({"fabric_modules": [], "storage_objects": backstores, "targets": targets});
        output.show(&configuration, format!("{configuration:#}").lines().map(str::to_owned))
    }
}
