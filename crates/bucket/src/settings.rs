//! What is kept about a bucket as a whole. It lies in the store's catalog.

use crate::lifecycle::Rule;
use crate::object::Retention;
use std::collections::BTreeMap;
use varve_dataset::Attributes;
use varve_io::{Result, fail};

const MAX_SETTINGS_BYTES: usize = 512 << 10;
const DAY_MS: u64 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Versioning {
    /// It has never been enabled.
    Off = 0,
    Enabled = 1,
    Suspended = 2,
}

#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct DefaultRetention {
    #[prost(bool, tag = "1")]
    pub compliance: bool,
    #[prost(uint32, tag = "2")]
    pub days: u32,
    #[prost(uint32, tag = "3")]
    pub years: u32,
}

impl DefaultRetention {
    pub(crate) fn starting(self, now_ms: u64) -> Retention {
        // Leap days are rounded up, so that nothing is released early.
        let days = u64::from(self.days) + (u64::from(self.years) * 1461).div_ceil(4);
        Retention {
            compliance: self.compliance,
            until_ms: now_ms.saturating_add(days.saturating_mul(DAY_MS)),
        }
    }
}

/// In all they may take 512 KiB. A clone inherits only the first two.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Settings {
    /// It never goes back to `Off`.
    #[prost(enumeration = "Versioning", tag = "1")]
    pub versioning: i32,
    /// Needs versioning to be enabled, and is never turned off.
    #[prost(bool, tag = "2")]
    pub object_lock: bool,
    #[prost(message, optional, tag = "3")]
    pub default_retention: Option<DefaultRetention>,
    #[prost(message, repeated, tag = "4")]
    pub lifecycle: Vec<Rule>,
    /// The gateways' own, under names such as `s3.policy` and `swift.read`.
    #[prost(btree_map = "string, bytes", tag = "5")]
    pub documents: BTreeMap<String, Vec<u8>>,
    /// S3 sets this while its public-access block stops or ignores public ACLs. Swift obeys it too.
    #[prost(bool, tag = "6")]
    pub blocks_public_acls: bool,
    /// S3 sets this while the bucket's policy has a `Deny`, which Swift cannot weigh.
    #[prost(bool, tag = "7")]
    pub policy_denies: bool,
}

impl Settings {
    /// As they are stored.
    pub(crate) fn bytes_of(attributes: Attributes) -> Vec<u8> {
        if attributes.settings.is_empty() { attributes.traits } else { attributes.settings }
    }

    /// Puts them in place of `old`.
    pub(crate) fn replace(&self, old: &Self, attributes: &mut Attributes) -> Result<()> {
        if old.versioning() != Versioning::Off && self.versioning() == Versioning::Off {
            fail!(Invalid, "versioning can be suspended, but not turned off");
        }
        if (old.object_lock && !self.object_lock)
            || (self.object_lock && self.versioning() != Versioning::Enabled)
        {
            fail!(Invalid, "object lock needs versioning, and neither can then be turned off");
        }
        attributes.settings = varve_cluster::encode(self);
        if attributes.settings.len() > MAX_SETTINGS_BYTES {
            fail!(Invalid, "a bucket's settings may take at most {} KiB together", MAX_SETTINGS_BYTES >> 10);
        }
        let Self { versioning, object_lock, .. } = *self;
        attributes.traits = varve_cluster::encode(&Self { versioning, object_lock, ..Self::default() });
        attributes.revision += 1;
        Ok(())
    }
}
