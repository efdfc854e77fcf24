//! Chooses the segments that the mover empties. No I/O.
//!
//! Space is reckoned in raw bytes, so that turning copies into stripes counts as a gain.

use super::Upkeep;
use super::clean::Move;
use crate::owner::Owner;
use crate::sizing;
use crate::tree::{Role, Segment};
use crate::view::View;
use std::rc::Rc;
use varve_pool::{Reserve, Shape, Tier};

const MOST_VICTIMS: usize = 64;
/// A striped segment takes more victims while padding would be over this share of it.
const PADDING: f64 = 0.04;
/// New data stays in the log tier for this long, as much of it is soon overwritten.
const RIPE_SECONDS: u64 = 20;
/// Data that has waited this long moves even if it does not fill a segment.
const OVERDUE_SECONDS: u64 = 120;

/// A segment that upkeep may empty, and the raw bytes that this would give back.
type Candidate<'a> = (&'a Rc<Segment>, u64);

impl Owner {
    /// The tier that a sealed segment belongs in, unless it is there in the form that it should have.
    pub fn bound_for(&self, shape: &Shape, segment: &Segment, now_unix: u64) -> Option<Tier> {
        let is_old = |after| now_unix.saturating_sub(segment.written_unix) >= after;
        let home = match segment.role() {
            Role::Meta => Tier::Log,
            _ if shape.cold_after_seconds.is_some_and(is_old) => Tier::Cold,
            _ => Tier::Capacity,
        };
        let is_astray = !self.pool().suits(&segment.layout, home) || self.is_out_of_line(segment, now_unix);
        (segment.live_cells > 0 && is_astray).then_some(home)
    }
}

/// The first of some candidates, as many as fill a new segment.
struct Batch {
    order: Move,
    live_cells: u64,
    freed_bytes: u64,
    is_full: bool,
}

impl Batch {
    fn gains(&self, shape: &Shape) -> bool {
        self.freed_bytes > sizing::raw_bytes(shape, self.order.to, self.live_cells)
    }
}

impl Upkeep {
    fn candidates<'a>(&'a self, view: &'a View, meta: bool) -> impl Iterator<Item = Candidate<'a>> {
        let shape = self.owner.shape.get();
        let free = move |segment: &&Rc<Segment>| {
            let number = segment.layout.number;
            let busy = view.journal.contains_key(&number)
                || self.meta.is_writing(number)
                || self.is_on_errand(number);
            (segment.role() == Role::Meta) == meta
                && segment.live_cells > 0
                && !busy
                && !self.owner.desk.skipped.borrow().contains(&number)
        };
        view.tree.segments.values().filter(free).map(move |segment| {
            // Pieces on drives that are down or leaving give nothing back.
            let (layout, others) =
                (&segment.layout, segment.layout.code().map_or(0, |code| code.data_shards - 1));
            let pieces = self
                .survey
                .copies(layout.number)
                .map_or(layout.places.len() as u32, |copies| copies + others);
            let pieces =
                if others == 0 { pieces.min(shape.form(Tier::Log).protection.width) } else { pieces };
            let staying = (layout.places.len() as u32).saturating_sub(self.survey.leaving(layout.number));
            let pieces = pieces.min(staying);
            (
                segment,
                layout.piece_bytes(segment.length_bytes).next_multiple_of(shape.extent_bytes)
                    * u64::from(pieces),
            )
        })
    }

    /// The data segments that take the room of this tier.
    fn occupants<'a>(&'a self, view: &'a View, tier: Tier) -> impl Iterator<Item = Candidate<'a>> {
        let shape = self.owner.shape.get();
        self.candidates(view, false).filter(move |(segment, _)| match shape.split {
            true => self.owner.pool().holder(&segment.layout) == tier,
            false => (segment.layout.medium() == varve_pool::Medium::Cold) == (tier == Tier::Cold),
        })
    }

    /// The room that the tier would gain if all its data were packed as `to` packs it.
    pub(super) fn garbage_bytes(&self, tier: Tier, to: Tier) -> u64 {
        let (shape, view) = (self.owner.shape.get(), self.owner.view());
        let garbage = |(segment, bytes): Candidate| {
            bytes.saturating_sub(shape.form(to).protection.raw_bytes(segment.live_bytes()))
        };
        shape.form(tier).protection.data_bytes(self.occupants(&view, tier).map(garbage).sum())
    }

    /// `must_gain` keeps a batch open until it frees more than it takes.
    fn batch<'a>(
        &self,
        candidates: impl IntoIterator<Item = Candidate<'a>>,
        to: Tier,
        reserve: Reserve,
        must_gain: bool,
    ) -> Option<Batch> {
        let (shape, room_bytes) = (self.owner.shape.get(), self.owner.pool().room_bytes(to, reserve));
        let (form, target_bytes) = (shape.form(to), sizing::target_bytes(&shape, to));
        let most_bytes = if form.protection.is_coded() { 2 * target_bytes } else { target_bytes / 2 * 3 };
        let mut batch =
            Batch { order: Move { victims: vec![], to }, live_cells: 0, freed_bytes: 0, is_full: false };
        let mut live_bytes = 0;
        for (segment, bytes) in candidates.into_iter().take(MOST_VICTIMS) {
            let with_it = live_bytes + segment.live_bytes();
            if with_it > room_bytes || (live_bytes > 0 && with_it > most_bytes) {
                batch.is_full = true;
                break;
            }
            live_bytes = with_it;
            batch.live_cells += segment.stored_cells();
            batch.freed_bytes += bytes;
            batch.order.victims.push(segment.layout.number);
            batch.is_full = live_bytes >= target_bytes / 4 * 3 || batch.order.victims.len() == MOST_VICTIMS;
            let filled = form.protection.raw_bytes(live_bytes) as f64
                / sizing::raw_bytes(&shape, to, batch.live_cells) as f64;
            if batch.is_full
                && (!form.protection.is_coded() || filled >= 1.0 - PADDING)
                && (!must_gain || batch.gains(&shape))
            {
                break;
            }
        }
        Some(batch).filter(|batch| form.open && batch.live_cells > 0 && (!must_gain || batch.gains(&shape)))
    }

    fn emptiest<'a>(
        &self,
        candidates: impl Iterator<Item = Candidate<'a>>,
        to: Tier,
        dead: f64,
    ) -> Vec<Candidate<'a>> {
        let protection = self.owner.shape.get().form(to).protection;
        let weigh = |candidate: Candidate<'a>| {
            (protection.raw_bytes(candidate.0.live_bytes()) as f64 / candidate.1 as f64, candidate)
        };
        let mut worthy: Vec<_> = candidates.map(weigh).filter(|(alive, _)| *alive <= 1.0 - dead).collect();
        worthy.sort_by(|a, b| a.0.total_cmp(&b.0));
        worthy.into_iter().map(|(_, candidate)| candidate).collect()
    }

    /// The emptiest segments of a tier that would shrink by at least the share `dead`.
    pub(super) fn to_clean(&self, tier: Tier, to: Tier, dead: f64) -> Option<Move> {
        let view = self.owner.view();
        Some(self.batch(self.emptiest(self.occupants(&view, tier), to, dead), to, Reserve::Move, true)?.order)
    }

    pub(super) fn to_compact(&self, dead: f64) -> Option<Vec<u64>> {
        let view = self.owner.view();
        let worthy = self.emptiest(self.candidates(&view, true), Tier::Log, dead);
        Some(self.batch(worthy, Tier::Log, Reserve::Move, true)?.order.victims)
    }

    /// The emptiest segments on the flash of a hybrid pool, whatever their age.
    pub(super) fn to_destage(&self) -> Option<Move> {
        let view = self.owner.view();
        let worthy = self.emptiest(self.occupants(&view, Tier::Log), Tier::Log, f64::NEG_INFINITY);
        Some(self.batch(worthy, Tier::Capacity, Reserve::Write, false)?.order)
    }

    /// The oldest segments that belong in `to`, and are not there or lack its form. Only metadata belongs
    /// in the log. Those that the cold tier has a part in are chosen only for an `errand`.
    pub(super) fn to_shift(&self, to: Tier, errand: bool, quiet: bool, idle: bool) -> Option<Move> {
        let (shape, view, now_unix) =
            (self.owner.shape.get(), self.owner.view(), (self.owner.resources.unix_seconds)());
        let age = |segment: &Segment| now_unix.saturating_sub(segment.written_unix);
        let is_degraded = |segment: &Segment| self.survey.copies(segment.layout.number).is_some();
        let is_due = |(segment, _): &Candidate| {
            let bound_for = match self.owner.bound_for(&shape, segment, now_unix) {
                // The cold tier may be away for long.
                Some(Tier::Cold) if !errand && !shape.form(Tier::Cold).open => {
                    self.owner.bound_for(&shape.without_cold(), segment, now_unix)
                }
                bound_for => bound_for,
            };
            bound_for == Some(to)
                && (to == Tier::Cold || segment.layout.is_outside()) == errand
                && (idle || errand || is_degraded(segment) || age(segment) >= RIPE_SECONDS)
        };
        let mut due: Vec<_> = self.candidates(&view, to == Tier::Log).filter(is_due).collect();
        due.sort_by_key(|(segment, _)| !is_degraded(segment));
        let (first, _) = *due.first()?;
        let batch =
            self.batch(due, to, if is_degraded(first) { Reserve::Repair } else { Reserve::Write }, false)?;
        (batch.is_full || quiet || is_degraded(first) || age(first) >= OVERDUE_SECONDS).then_some(batch.order)
    }
}
