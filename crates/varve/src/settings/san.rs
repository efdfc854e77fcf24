//! The settings of the ports for initiators, and of the DNS responder.

use super::{fixed_port, or_old};
use crate::args::{self, Optional, or_word};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SanSettings {
    pub iscsi_port: Option<u16>,
    pub nvme_port: Option<u16>,
    pub dns_port: Option<u16>,
}

impl Default for SanSettings {
    fn default() -> Self {
        Self { iscsi_port: Some(3260), nvme_port: Some(4420), dns_port: Some(53) }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Settings of iSCSI, NVMe/TCP and DNS, remembered for later starts")]
pub struct SanFlags {
    /// The port of iSCSI. 0 takes any free one [default: 3260]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    iscsi_port: Option<Optional<u16>>,
    /// The port of NVMe/TCP and its discovery. 0 takes any free one [default: 4420]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    nvme_port: Option<Optional<u16>>,
    /// The port of DNS, which is bound only while the floating addresses have a name [default: 53]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", fixed_port))]
    dns_port: Option<Optional<u16>>,
}

impl SanFlags {
    pub fn apply(self, old: SanSettings) -> SanSettings {
        SanSettings {
            iscsi_port: or_old(self.iscsi_port, old.iscsi_port),
            nvme_port: or_old(self.nvme_port, old.nvme_port),
            dns_port: or_old(self.dns_port, old.dns_port),
        }
    }
}
