//! How a store keeps what is written from now on. Upkeep brings older data into line.

use crate::compress::{Effort, Recipe};
use crate::owner::{Owner, add};
use crate::store::Store;
use crate::tree::{Role, Segment};
use varve_cluster::Compression;
use varve_io::Result;
use varve_pool::{KeyName, Layout, PoolError, Tier};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// It must be in the core's keyring, with all that the store has had before. Its salt is random.
    pub key: Option<KeyName>,
    /// Goes on record, where it stands in for the tenant's name.
    pub vault: u64,
    pub compression: Compression,
    pub dedupe: bool,
}

impl Terms {
    /// All data then goes by the journal, which is where it is reduced.
    pub(crate) fn reduces(&self) -> bool {
        self.dedupe || self.compression != Compression::Off
    }
}

impl Store {
    pub fn terms(&self) -> Terms {
        self.0.terms.get()
    }

    /// A new key holds for all writes once a [`Self::checkpoint`] has been taken.
    pub fn set_terms(&self, terms: Terms) {
        if self.0.terms.replace(terms) != terms {
            add(&self.0.terms_version, 1);
            self.0.desk.wake.notify_one();
        }
    }

    /// Seals every segment that is being written under an older key.
    pub async fn enforce_terms(&self) -> Result<()> {
        self.0.ask_upkeep(false).await
    }
}

impl Owner {
    pub async fn create(&self, number: u64, tier: Tier, unit_bytes: u32) -> Result<Layout, PoolError> {
        let layout = self.pool().create(self.epoch, number, tier, unit_bytes).await?;
        Ok(Layout { key: self.terms.get().key, ..layout })
    }

    /// Whether a segment may take more under the present key.
    pub fn has_key(&self, layout: &Layout) -> bool {
        layout.key == self.terms.get().key
    }

    fn is_cold(&self, written_unix: u64, now_unix: u64) -> bool {
        now_unix.saturating_sub(written_unix) >= self.resources.tuning.cold_seconds
    }

    /// How the mover compresses data of this age.
    pub fn recipe(&self, written_unix: u64, to: Tier) -> Option<Recipe> {
        let is_cold = to == Tier::Cold || self.is_cold(written_unix, (self.resources.unix_seconds)());
        Recipe::quick(self.terms.get().compression)
            .map(|quick| if is_cold { Recipe::THOROUGH } else { quick })
    }

    /// Whether a sealed segment should be written again. An older key is no reason, and neither is
    /// compression that is no longer asked for.
    pub fn is_out_of_line(&self, segment: &Segment, now_unix: u64) -> bool {
        let terms = self.terms.get();
        let could_shrink = match segment.effort() {
            Effort::None => true,
            Effort::Quick => segment.grouped_cells > 0 && self.is_cold(segment.written_unix, now_unix),
            Effort::Thorough => false,
        };
        segment.layout.key.is_some() != terms.key.is_some()
            || (terms.compression != Compression::Off && segment.role() != Role::Meta && could_shrink)
    }
}
