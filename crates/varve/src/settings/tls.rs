//! The rules that the TLS flags of all gateways follow. `prefix` starts a gateway's flags, as in `--nbd-tls`.

use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use varve_web::Tls;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TlsMode {
    Required,
    Optional,
    Off,
}

impl TlsMode {
    /// The mode after a start with these flags. Giving any file turns TLS on.
    pub fn after(
        self,
        prefix: &str,
        flag: Option<Self>,
        gives_pair: bool,
        gives_client_ca: bool,
    ) -> Result<Self> {
        if gives_client_ca && flag == Some(Self::Off) {
            return Err(Error::invalid(format!(
                "client certificates cannot be checked while TLS is off; \
                 give {prefix} required, or leave out {prefix}-client-ca"
            )));
        }
        Ok(flag.unwrap_or(if (gives_pair || gives_client_ca) && self == Self::Off {
            Self::Required
        } else {
            self
        }))
    }

    /// Refuses settings under which the user would expect a check that does not happen.
    pub fn with_files(
        self,
        (protocol, prefix): (&str, &str),
        pair: Option<(PathBuf, PathBuf)>,
        client_ca: Option<PathBuf>,
    ) -> Result<Option<Tls>> {
        match (self, pair) {
            (Self::Off, _) => Ok(None),
            (_, None) => {
                Err(Error::invalid(format!("TLS for {protocol} needs both {prefix}-cert and {prefix}-key")))
            }
            (Self::Optional, _) if client_ca.is_some() => Err(Error::invalid(format!(
                "client certificates cannot be checked while TLS is optional; \
                 give {prefix} required, or {prefix}-client-ca off"
            ))),
            (mode, Some((certificate, key))) => {
                Ok(Some(Tls { certificate, key, client_ca, required: mode == Self::Required }))
            }
        }
    }
}
