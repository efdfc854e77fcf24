//! Exports to initiators, reservations and floating addresses.

use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use varve_node::AddressInfo;
use varve_volume::Protocol;

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct VolumeExport {
    pub volume: String,
    pub protocol: Protocol,
    /// Its IQN or NQN.
    pub target: String,
    /// This node's comes first.
    pub portals: Vec<SocketAddr>,
    pub floating_portals: Vec<SocketAddr>,
    /// Through the first portal. iSCSI's has libiscsi's form, without a secret.
    pub url: Option<String>,
    pub sector_bytes: u32,
    /// SCSI's NAA name, and NVMe's NGUID, in hexadecimal.
    pub wwn: String,
    pub nguid: String,
    pub allow: Vec<String>,
    pub any_initiator: bool,
    pub initiators: Vec<String>,
    pub chap_user: Option<String>,
    pub mutual_chap_user: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct VolumeExports {
    pub exports: Vec<VolumeExport>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Registrant {
    pub initiator: String,
    /// In hexadecimal.
    pub key: String,
    pub holds: bool,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Reservations {
    pub generation: u32,
    pub mode: Option<String>,
    pub registrants: Vec<Registrant>,
    /// The initiator that has sent SCSI's RESERVE.
    pub reserved_by: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Addresses {
    pub addresses: Vec<AddressInfo>,
    pub dns_name: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAddress {
    pub network: String,
    pub interface: String,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveAddress {
    pub node: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DnsName {
    pub name: Option<String>,
}
