//! The settings of the admin port's TLS, and of monitoring.

use super::or_old;
use crate::args::{self, Optional, or_word};
use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdminSettings {
    /// Other machines may use plain HTTP.
    pub plain: bool,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub smartctl: Option<String>,
}

impl Default for AdminSettings {
    fn default() -> Self {
        Self { plain: false, tls_cert: None, tls_key: None, smartctl: Some("smartctl".to_owned()) }
    }
}

impl AdminSettings {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    Required,
    Optional,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Settings of the dashboard and monitoring, remembered for later starts")]
pub struct AdminFlags {
    /// Whether other machines must use HTTPS on the admin port [default: required]
    #[arg(long, value_name = "required|optional", ignore_case = true, hide_possible_values = true)]
    admin_tls: Option<Mode>,
    /// A PEM certificate for it. With `auto` the node makes and signs its own [default: auto]
    #[arg(long, value_name = "FILE|auto", value_parser = or_word("auto", args::path))]
    admin_tls_cert: Option<Optional<PathBuf>>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    admin_tls_key: Option<PathBuf>,
    /// The shell command that reads a drive's health, such as `sudo smartctl` [default: smartctl]
    #[arg(long, value_name = "COMMAND|off", value_parser = or_word("off", args::name))]
    smartctl: Option<Optional<String>>,
}

impl AdminFlags {
    pub fn apply(self, old: AdminSettings) -> Result<AdminSettings> {
        let tls_cert = or_old(self.admin_tls_cert, old.tls_cert);
        let tls_key = self.admin_tls_key.or(old.tls_key.filter(|_| tls_cert.is_some()));
        if tls_cert.is_some() != tls_key.is_some() {
            return Err(Error::invalid(
                "a certificate of your own needs both --admin-tls-cert and --admin-tls-key",
            ));
        }
        let plain = self.admin_tls.map_or(old.plain, |mode| mode == Mode::Optional);
        Ok(AdminSettings { plain, tls_cert, tls_key, smartctl: or_old(self.smartctl, old.smartctl) })
    }
}
