//! One disk's faults: what each I/O takes, and what becomes of it.
//!
//! Invariant: a disk with no [`Ailment`] and no [`Damage`] keeps every promise of `varve_io::Disk`.

use super::platter::{Platter, Sectors, garbage, touched};
use crate::Dice;
use bytes::Bytes;
use std::io;
use std::sync::Weak;
use std::time::Duration;
use varve_io::{SECTOR_BYTES, Span};

/// Something that befalls a share of a disk's I/O for a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ailment {
    ReadErrors,
    /// A write that fails is also torn.
    WriteErrors,
    /// As for a sparse file: writes fail where the disk holds nothing yet.
    HostFull,
    /// Any I/O takes up to this long, and then works.
    Stalls(Duration),
    /// Any I/O waits until the ailment ends.
    Hangs,
    FlippedReads,
    FlippedWrites,
    LostWrites,
    MisplacedWrites,
}

/// Harm to sectors at rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    FlippedBit,
    Garbage,
    Unreadable,
}

pub struct Spell {
    pub ailment: Ailment,
    pub percent: usize,
    pub until: Duration,
}

pub struct Device {
    pub platter: Platter,
    pub read_alignment: usize,
    pub spells: Vec<Spell>,
    /// Whoever has it open, or has a write under way.
    pub holder: Weak<()>,
    /// Most I/O takes no longer than this.
    pub latency_ms: usize,
}

fn flip(bytes: &mut [u8], dice: &Dice) {
    // Headers are a small target, and lie at the start.
    let reach = if dice.percent(25) { bytes.len().min(64) } else { bytes.len() };
    bytes[dice.below(reach)] ^= 1 << dice.below(8);
}

fn io_error() -> io::Error {
    io::Error::other("input/output error")
}

impl Device {
    fn strikes(&self, ailment: Ailment, now: Duration, dice: &Dice) -> bool {
        self.spells
            .iter()
            .any(|spell| spell.ailment == ailment && now < spell.until && dice.percent(spell.percent))
    }

    pub fn latency(&self, now: Duration, dice: &Dice) -> Duration {
        for spell in self.spells.iter().filter(|spell| now < spell.until && dice.percent(spell.percent)) {
            match spell.ailment {
                Ailment::Stalls(longest) => return dice.millis(1..=longest.as_millis() as usize),
                Ailment::Hangs => return spell.until - now,
                _ => {}
            }
        }
        dice.millis(0..=if dice.percent(2) { 20 * self.latency_ms } else { self.latency_ms })
    }

    pub fn read(&self, spans: &[Span], now: Duration, dice: &Dice) -> io::Result<Bytes> {
        let bad = |span| self.platter.unreadable.range(touched(span)).next().is_some();
        if spans.iter().any(bad) || self.strikes(Ailment::ReadErrors, now, dice) {
            return Err(io_error());
        }
        let mut bytes = self.platter.read(spans);
        if self.strikes(Ailment::FlippedReads, now, dice) {
            flip(&mut bytes, dice);
        }
        Ok(bytes.into())
    }

    pub fn write(&mut self, mut sectors: Sectors, now: Duration, dice: &Dice) -> io::Result<()> {
        if self.strikes(Ailment::WriteErrors, now, dice) {
            self.platter.tear(sectors, dice);
            return Err(io_error());
        }
        if self.strikes(Ailment::HostFull, now, dice)
            && let Some(hole) = sectors.iter().position(|(sector, _)| self.platter.get(*sector).is_none())
        {
            sectors.truncate(hole);
            self.platter.land(sectors);
            return Err(io::ErrorKind::StorageFull.into());
        }
        if self.strikes(Ailment::LostWrites, now, dice) {
            return Ok(());
        }
        if self.strikes(Ailment::MisplacedWrites, now, dice) {
            let all = self.platter.sectors();
            let shift = if dice.percent(50) { dice.scaled(all - 1) } else { all - dice.scaled(all - 1) };
            sectors.iter_mut().for_each(|(sector, _)| *sector = (*sector + shift) % all);
        }
        if self.strikes(Ailment::FlippedWrites, now, dice) {
            let at = dice.below(sectors.len());
            let mut bytes = sectors[at].1.to_vec();
            flip(&mut bytes, dice);
            sectors[at].1 = bytes.into();
        }
        self.platter.land(sectors);
        Ok(())
    }

    pub fn flush(&mut self, now: Duration, dice: &Dice) -> io::Result<()> {
        if self.strikes(Ailment::WriteErrors, now, dice) {
            return Err(io_error());
        }
        self.platter.flush();
        Ok(())
    }

    /// Leaves the span as it was, or zeros, or garbage.
    pub fn discard(&mut self, span: Span, dice: &Dice) {
        assert!((span.offset_bytes as usize | span.length_bytes).is_multiple_of(SECTOR_BYTES));
        if dice.percent(60) {
            let left = dice.percent(40).then(|| garbage(dice));
            touched(&span).for_each(|sector| self.platter.set(sector, left.clone()));
        }
    }

    pub fn damage(&mut self, damage: Damage, sector: usize, dice: &Dice) {
        match damage {
            Damage::FlippedBit => self.platter.edit(sector, |bytes| flip(bytes, dice)),
            Damage::Garbage => self.platter.set(sector, Some(garbage(dice))),
            Damage::Unreadable => drop(self.platter.unreadable.insert(sector)),
        }
    }
}
