//! Runs in which the tenant `default` compresses, deduplicates and encrypts, and changes its mind.

use crate::Dice;
use crate::model::grain::Stamp;
use varve_io::Result;
use varve_node::{Compression, DEFAULT_TENANT, Node, Rate, TenantChange};

/// The quota and the rate are counted against, and never reached.
pub fn every_feature(dice: &Dice) -> TenantChange {
    TenantChange {
        compression: Some(dice.one_of(&[Compression::Lz4, Compression::Zstd])),
        dedupe: Some(true),
        encrypt: Some(true),
        quota_bytes: dice.percent(30).then_some(1 << 40),
        rate: Rate { iops: dice.percent(20).then_some(1 << 20), ..Rate::default() },
        ..TenantChange::default()
    }
}

#[derive(Clone, Debug)]
pub enum Retuning {
    Change(TenantChange),
    RotateSecret { destroy_old: bool },
}

impl Retuning {
    pub fn draw(dice: &Dice) -> Self {
        let nothing = TenantChange::default();
        Self::Change(match dice.below(7) {
            0 => return Self::RotateSecret { destroy_old: dice.percent(50) },
            1 => TenantChange { compression: Some(Compression::Off), ..nothing },
            2 => TenantChange { dedupe: Some(false), ..nothing },
            3 => TenantChange { encrypt: Some(false), ..nothing },
            4 => TenantChange { encrypt: Some(true), rotate_key: true, ..nothing },
            _ => every_feature(dice),
        })
    }

    pub async fn send(self, to: &Node) -> Result<()> {
        match self {
            Self::Change(change) => to.set_tenant(DEFAULT_TENANT, change).await.map(drop),
            Self::RotateSecret { destroy_old } => to.rotate_secret(destroy_old).await.map(drop),
        }
    }
}

/// Some writes repeat what others have put in the same place, and some cannot be compressed.
pub fn vary(stamp: Stamp, dice: &Dice) -> Stamp {
    let stamp = if dice.percent(40) { Stamp::common(dice.below(2)) } else { stamp };
    if dice.percent(25) { stamp.noisy() } else { stamp }
}
