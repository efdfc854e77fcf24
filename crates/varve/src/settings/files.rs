//! The settings of the ports that serve shares.

use super::{fixed_port, or_old};
use crate::args::{self, Optional, or_word};
use serde::{Deserialize, Serialize};

pub const NFS_PORT: u16 = 2049;
pub const MOUNT_PORT: u16 = 9404;
pub const SMB_PORT: u16 = 445;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileSettings {
    pub nfs_port: Option<u16>,
    pub rpcbind: bool,
    pub mount_port: Option<u16>,
    pub smb_port: Option<u16>,
}

impl Default for FileSettings {
    fn default() -> Self {
        Self {
            nfs_port: Some(NFS_PORT),
            rpcbind: true,
            mount_port: Some(MOUNT_PORT),
            smb_port: Some(SMB_PORT),
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Settings of shares, remembered for later starts")]
pub struct FileFlags {
    /// The port of NFS and its mount protocol. 0 takes any free one [default: 2049]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    nfs_port: Option<Optional<u16>>,
    /// Whether NFS on port 2049 registers with this machine's rpcbind, if one runs [default: on]
    #[arg(long, value_name = "on|off", ignore_case = true, hide_possible_values = true)]
    rpcbind: Option<Switch>,
    /// The port for `varve mount`. 0 takes any free one [default: 9404]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    mount_port: Option<Optional<u16>>,
    /// The port of SMB, which is bound only while a share is exported [default: 445]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", fixed_port))]
    smb_port: Option<Optional<u16>>,
}

impl FileFlags {
    pub fn apply(self, old: FileSettings) -> FileSettings {
        FileSettings {
            nfs_port: or_old(self.nfs_port, old.nfs_port),
            rpcbind: self.rpcbind.map_or(old.rpcbind, |switch| switch == Switch::On),
            mount_port: or_old(self.mount_port, old.mount_port),
            smb_port: or_old(self.smb_port, old.smb_port),
        }
    }
}
