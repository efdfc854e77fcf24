//! The shape of one run, drawn from its seed.
//!
//! Each run leaves some kinds of fault out altogether: a rare path is reached sooner when the
//! common faults do not keep getting in its way.

use crate::Dice;
use varve_store::Tuning;

#[derive(Clone, Debug)]
pub struct Config {
    pub seed: u64,
    /// The operator keeps at least this many drives in service.
    pub drives: usize,
    pub copies: usize,
    /// The volumes are in the pool `default`, whose copies follow the number of drives.
    pub default_pool: bool,
    pub cores: usize,
    /// Drives have 8 MiB, and up to this much more.
    pub extra_mib: usize,
    pub cache_bytes: u64,
    pub tuning: Tuning,
    pub episodes: usize,
    /// The chance in percent that an episode brings a crash, a fault, or a change of drives.
    pub crashes: usize,
    pub faults: usize,
    pub drive_changes: usize,
    /// Some episodes fill the pool.
    pub fills: bool,
    /// Faults may strike more drives than the pool can bear.
    pub beyond_budget: bool,
    /// `None` for a pool that only ever keeps copies on one class of drive.
    pub tiering: Option<Tiering>,
    /// The volumes' tenant starts with every feature on.
    pub tenancy: bool,
}

/// Whatever form the pool is given, it survives `copies - 1` failures.
#[derive(Clone, Copy, Debug)]
pub struct Tiering {
    pub data_shards: usize,
    /// How many of the first drives are flash in front of the others. With none, all are flash.
    pub flashes: usize,
    pub cold: bool,
    pub ceph: bool,
}

impl Config {
    pub fn from_seed(seed: u64) -> Self {
        let dice = Dice::new(seed, 0);
        let copies = dice.weighted(&[(2, 1), (8, 2), (6, 3), (1, 4), (1, 5)]);
        let drives = (copies + dice.weighted(&[(4, 0), (4, 1), (2, 2), (1, 4)])).min(6);
        Self {
            seed,
            drives,
            copies,
            default_pool: copies == drives.min(3) && dice.percent(60),
            cores: dice.within(1..=2),
            extra_mib: dice.one_of(&[0, 0, 2, 8]),
            cache_bytes: dice.one_of(&[16 << 10, 64 << 10, 1 << 20]),
            tuning: Tuning {
                layer_entries: dice.one_of(&[12, 32, 100]),
                page_rows: dice.one_of(&[8, 24, 100]),
                section_leaves: dice.within(2..=6),
                merge_stacks: dice.one_of(&[16, 64, 400]),
                cold_seconds: 40,
            },
            episodes: dice.within(12..=36),
            crashes: dice.one_of(&[0, 15, 30, 60]),
            faults: dice.one_of(&[0, 15, 30, 50]),
            drive_changes: dice.one_of(&[0, 0, 5, 15]),
            fills: drives <= 2 * copies && dice.percent(20),
            beyond_budget: dice.percent(15),
            tiering: None,
            tenancy: false,
        }
    }

    /// A run with erasure codes, flash in front of disks, a cold tier, or Ceph.
    pub fn tiered(seed: u64) -> Self {
        let (plain, dice) = (Self::from_seed(seed), Dice::new(seed, 30));
        if dice.percent(10) {
            // Only the notes are on the drives, in the pool `default`.
            let tiering = Some(Tiering { data_shards: 1, flashes: 0, cold: false, ceph: true });
            return Self { drives: 3, copies: 3, default_pool: false, fills: false, tiering, ..plain };
        }
        let (copies, data_shards) = (dice.one_of(&[2, 2, 3]), dice.one_of(&[1, 2, 2, 3]));
        let flashes = if dice.percent(40) { dice.one_of(&[1, copies, copies]) } else { 0 };
        let drives = (flashes + data_shards + copies - 1 + dice.below(2)).max(copies + 1);
        let tiering = Some(Tiering { data_shards, flashes, cold: dice.percent(35), ceph: false });
        let fills = drives <= 4 && dice.percent(20);
        Self {
            drives,
            copies,
            default_pool: false,
            fills,
            episodes: plain.episodes * 2 / 3,
            tiering,
            ..plain
        }
    }

    /// A run of either kind with compression, deduplication and encryption.
    pub fn tenant(seed: u64) -> Self {
        Self { tenancy: true, ..if seed % 3 == 2 { Self::tiered(seed) } else { Self::from_seed(seed) } }
    }

    /// How many drives may be at fault at once, with nothing lost and every read answered.
    pub fn budget(&self) -> usize {
        self.copies - 1
    }
}
