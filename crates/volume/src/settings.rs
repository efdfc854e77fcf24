//! What the catalog keeps about a volume's exports and reservations. No I/O.

use crate::reservations::Reservations;
use serde::{Deserialize, Serialize};
use std::fmt;
use varve_cluster::{decode, encode};
use varve_dataset::Attributes;
use varve_io::{Result, fail};

pub const MOST_INITIATORS: usize = 256;
/// Of an iSCSI or an NVMe name.
pub const MOST_NAME_BYTES: usize = 223;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Iscsi,
    Nvme,
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Iscsi { "iSCSI" } else { "NVMe/TCP" })
    }
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    #[prost(string, tag = "1")]
    pub user: String,
    #[prost(string, tag = "2")]
    pub secret: String,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Export {
    /// Only initiators with these names may connect, from the networks that the volume allows.
    #[prost(string, repeated, tag = "1")]
    pub initiators: Vec<String>,
    /// Any name will do. Taking the last one off the list does not set this.
    #[prost(bool, tag = "2")]
    pub any_initiator: bool,
    /// What an initiator proves by CHAP, and what the target proves in return.
    #[prost(message, optional, tag = "3")]
    pub chap: Option<Credential>,
    #[prost(message, optional, tag = "4")]
    pub mutual_chap: Option<Credential>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExportChange {
    pub sector_bytes: Option<u32>,
    pub add_initiators: Vec<String>,
    pub remove_initiators: Vec<String>,
    pub any_initiator: Option<bool>,
    pub chap: Option<Credential>,
    pub mutual_chap: Option<Credential>,
    /// Removes both, before any that are given are set.
    pub no_chap: bool,
}

fn is_name(text: &str) -> bool {
    (1..=MOST_NAME_BYTES).contains(&text.len()) && !text.chars().any(|c| c.is_control() || c.is_whitespace())
}

impl Export {
    pub fn admits(&self, initiator: &str) -> bool {
        self.any_initiator || self.initiators.iter().any(|name| name.eq_ignore_ascii_case(initiator))
    }

    fn apply(&mut self, protocol: Protocol, change: ExportChange) -> Result<()> {
        let prefixes: &[_] = if protocol == Protocol::Iscsi { &["iqn.", "eui.", "naa."] } else { &["nqn."] };
        let is_valid = |name: &String| {
            is_name(name) && prefixes.iter().any(|prefix| name.to_ascii_lowercase().starts_with(prefix))
        };
        if !change.add_initiators.iter().all(is_valid) {
            fail!(
                Invalid,
                "an initiator's name for {protocol} starts with {} and has up to {MOST_NAME_BYTES} bytes, without spaces",
                prefixes.join(" or ")
            );
        }
        self.any_initiator =
            change.any_initiator.unwrap_or(self.any_initiator && change.add_initiators.is_empty());
        for gone in change.remove_initiators.iter().chain(&change.add_initiators) {
            self.initiators.retain(|name| !name.eq_ignore_ascii_case(gone));
        }
        self.initiators.extend(change.add_initiators);
        if self.initiators.len() > MOST_INITIATORS {
            fail!(Invalid, "an export lists at most {MOST_INITIATORS} initiators");
        }
        self.chap = change.chap.or(self.chap.take().filter(|_| !change.no_chap));
        self.mutual_chap = change.mutual_chap.or(self.mutual_chap.take().filter(|_| !change.no_chap));
        for Credential { user, secret } in self.chap.iter().chain(&self.mutual_chap) {
            if protocol != Protocol::Iscsi {
                fail!(Invalid, "CHAP is for iSCSI only");
            }
            if !is_name(user) || !(12..=255).contains(&secret.len()) || secret.chars().any(char::is_control) {
                fail!(Invalid, "CHAP takes a user without spaces, and a secret of 12 to 255 bytes");
            }
        }
        match (&self.chap, &self.mutual_chap) {
            (None, Some(_)) => fail!(Invalid, "mutual CHAP needs one-way CHAP too"),
            (Some(one), Some(other)) if one.secret == other.secret => {
                fail!(Invalid, "the two CHAP secrets must differ, or one side could pass for the other")
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
pub struct Settings {
    #[prost(message, optional, tag = "1")]
    pub iscsi: Option<Export>,
    #[prost(message, optional, tag = "2")]
    pub nvme: Option<Export>,
    #[prost(message, required, tag = "3")]
    pub reservations: Reservations,
}

/// What a clone inherits, since the file system on it depends on it.
#[derive(Clone, PartialEq, prost::Message)]
struct Traits {
    #[prost(uint32, tag = "1")]
    sector_bytes: u32,
}

fn read<T: prost::Message + Default>(bytes: &[u8]) -> Result<T> {
    if bytes.is_empty() { Ok(T::default()) } else { decode(bytes) }
}

/// All that an initiator's gateway needs to know of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub tenant: String,
    pub identity: u64,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub allow: Vec<String>,
    /// The id of the node that owns it, in a cluster.
    pub owner: Option<u32>,
    pub settings: Settings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    /// Exports it if it is not yet.
    Export(Protocol, ExportChange),
    Unexport(Protocol),
    ClearReservations,
}

impl Settings {
    pub(crate) fn of(attributes: &Attributes) -> Result<Self> {
        read(&attributes.settings)
    }

    pub fn export(&self, protocol: Protocol) -> Option<&Export> {
        if protocol == Protocol::Iscsi { &self.iscsi } else { &self.nvme }.as_ref()
    }

    fn export_mut(&mut self, protocol: Protocol) -> &mut Option<Export> {
        if protocol == Protocol::Iscsi { &mut self.iscsi } else { &mut self.nvme }
    }
}

pub(crate) fn sector_bytes(attributes: &Attributes) -> Result<u32> {
    Ok(read::<Traits>(&attributes.traits)?.sector_bytes.max(512))
}

impl Edit {
    pub(crate) fn apply(self, attributes: &mut Attributes) -> Result<()> {
        let mut settings = Settings::of(attributes)?;
        match self {
            Self::Export(protocol, change) => {
                let present = sector_bytes(attributes)?;
                let sector_bytes = change.sector_bytes.unwrap_or(present);
                if ![512, 4096].contains(&sector_bytes) {
                    fail!(Invalid, "a sector has 512 or 4096 bytes");
                }
                if sector_bytes != present && (settings.iscsi.is_some() || settings.nvme.is_some()) {
                    fail!(Conflict, "its initiators see sectors of {present} bytes; end its exports first");
                }
                if attributes.size_bytes < sector_bytes.into() {
                    fail!(Invalid, "it is smaller than one sector of {sector_bytes} bytes");
                }
                attributes.traits = encode(&Traits { sector_bytes });
                let open = Export { any_initiator: true, ..Export::default() };
                settings.export_mut(protocol).get_or_insert(open).apply(protocol, change)?;
            }
            Self::Unexport(protocol) => {
                *settings.export_mut(protocol) = None;
                if settings.iscsi.is_none() && settings.nvme.is_none() {
                    // Nobody would be left who could release them.
                    settings.reservations.clear();
                }
            }
            Self::ClearReservations => settings.reservations.clear(),
        }
        attributes.settings = encode(&settings);
        Ok(())
    }
}
