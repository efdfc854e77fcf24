//! The settings of the port that S3 and Swift share.

use super::{TlsMode, or_old};
use crate::args::{self, Optional, Parsed, or_word};
use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::PathBuf;
use varve_swift::{Keystone, KeystoneConfig};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ObjectSettings {
    pub port: Option<u16>,
    pub domains: Vec<String>,
    pub region: String,
    pub tls: TlsMode,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    tls_client_ca: Option<PathBuf>,
    keystone_url: Option<String>,
    keystone_credentials: Option<PathBuf>,
    keystone_roles: Vec<String>,
    keystone_domain: String,
}

impl Default for ObjectSettings {
    fn default() -> Self {
        Self {
            port: Some(9000),
            domains: vec![],
            region: "us-east-1".to_owned(),
            tls: TlsMode::Off,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            keystone_url: None,
            keystone_credentials: None,
            keystone_roles: ["member", "swiftoperator", "admin"].map(str::to_owned).into(),
            keystone_domain: "default".to_owned(),
        }
    }
}

impl ObjectSettings {
    pub fn tls(&self) -> Result<Option<varve_web::Tls>> {
        let pair = self.tls_cert.clone().zip(self.tls_key.clone());
        self.tls.with_files(("S3 and Swift", "--s3-tls"), pair, self.tls_client_ca.clone())
    }

    pub fn swift(&self) -> Result<varve_swift::Config> {
        let Some(url) = self.keystone_url.clone() else { return Ok(varve_swift::Config::default()) };
        let credential_file = self.keystone_credentials.clone().ok_or_else(|| {
            Error::invalid("--keystone-url needs --keystone-credentials, with which to validate tokens")
        })?;
        let (roles, domain) = (self.keystone_roles.clone(), self.keystone_domain.clone());
        let keystone = Keystone::new(KeystoneConfig { url, credential_file, roles, domain })?;
        Ok(varve_swift::Config { keystone: Some(keystone) })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Settings of S3 and Swift, remembered for later starts")]
pub struct ObjectFlags {
    /// The port that S3 and Swift share. 0 takes any free one [default: 9000]
    #[arg(long, value_name = "PORT|off", value_parser = or_word("off", args::port))]
    s3_port: Option<Optional<u16>>,
    /// Serve each bucket at the host BUCKET.NAME too. May be repeated [default: off]
    #[arg(long, value_name = "NAME|off", value_parser = or_word("off", domain))]
    s3_domain: Vec<Optional<String>>,
    /// The region that buckets are said to be in [default: us-east-1]
    #[arg(long, value_name = "NAME", value_parser = region)]
    s3_region: Option<String>,
    /// Whether clients use TLS [default: required, once a certificate is given]
    #[arg(long, value_name = "MODE")]
    s3_tls: Option<TlsMode>,
    /// The server's certificate chain, as PEM
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    s3_tls_cert: Option<PathBuf>,
    /// The server's private key, as PEM
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    s3_tls_key: Option<PathBuf>,
    /// Admit only clients with a certificate that this authority signed [default: off]
    #[arg(long, value_name = "FILE|off", value_parser = or_word("off", args::path))]
    s3_tls_client_ca: Option<Optional<PathBuf>>,
    /// Let Swift take the tokens of this Keystone. A project stands for the tenant of its name [default: off]
    #[arg(long, value_name = "URL|off", value_parser = or_word("off", args::name))]
    keystone_url: Option<Optional<String>>,
    /// A file with the OS_ variables of a user or an application credential that may validate tokens
    #[arg(long, value_name = "FILE", value_parser = args::path)]
    keystone_credentials: Option<PathBuf>,
    /// A token needs this role on its project, or another given likewise [default: member, swiftoperator, admin]
    #[arg(long, value_name = "ROLE", value_delimiter = ',', value_parser = args::name)]
    keystone_role: Vec<String>,
    /// The one domain whose projects stand for tenants [default: default]
    #[arg(long, value_name = "ID", value_parser = args::name)]
    keystone_domain: Option<String>,
}

fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn domain(text: &str) -> Parsed<String> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    let is_valid = name.len() <= 253 && name.split('.').all(is_label) && name.parse::<IpAddr>().is_err();
    is_valid
        .then_some(name)
        .ok_or("write a host name such as s3.example.com, without a scheme or a port".to_owned())
}

fn region(text: &str) -> Parsed<String> {
    is_label(text)
        .then(|| text.to_owned())
        .ok_or("write letters, digits and dashes, such as us-east-1".to_owned())
}

impl ObjectFlags {
    pub fn apply(self, old: ObjectSettings) -> Result<ObjectSettings> {
        if self.s3_domain.len() > 1 && self.s3_domain.contains(&Optional(None)) {
            return Err(Error::usage("--s3-domain takes either names or `off`"));
        }
        let keystone_url = or_old(self.keystone_url, old.keystone_url);
        let is_detailed = self.keystone_credentials.is_some()
            || self.keystone_domain.is_some()
            || !self.keystone_role.is_empty();
        if is_detailed && keystone_url.is_none() {
            return Err(Error::usage("the other --keystone flags have no effect without --keystone-url"));
        }
        let gives_pair = self.s3_tls_cert.is_some() || self.s3_tls_key.is_some();
        let gives_client_ca = matches!(self.s3_tls_client_ca, Some(Optional(Some(_))));
        Ok(ObjectSettings {
            port: or_old(self.s3_port, old.port),
            domains: match self.s3_domain.is_empty() {
                true => old.domains,
                false => self.s3_domain.into_iter().filter_map(|Optional(name)| name).collect(),
            },
            region: self.s3_region.unwrap_or(old.region),
            tls: old.tls.after("--s3-tls", self.s3_tls, gives_pair, gives_client_ca)?,
            tls_cert: self.s3_tls_cert.or(old.tls_cert),
            tls_key: self.s3_tls_key.or(old.tls_key),
            tls_client_ca: or_old(self.s3_tls_client_ca, old.tls_client_ca),
            keystone_url,
            keystone_credentials: self.keystone_credentials.or(old.keystone_credentials),
            keystone_roles: if self.keystone_role.is_empty() {
                old.keystone_roles
            } else {
                self.keystone_role
            },
            keystone_domain: self.keystone_domain.unwrap_or(old.keystone_domain),
        })
    }
}
