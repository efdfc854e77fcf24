//! Closes the difference between where segments are and where they should be.
//!
//! Repair, draining and rebalancing are one step: write new pieces from checked cells, then switch
//! the layout. A piece that is half built is in no layout, so it never counts as a copy.

use super::Upkeep;
use super::clean::Move;
use super::filler::Filler;
use crate::cell::{BATCH_CELLS, CELL_BYTES, Wanted};
use crate::media::Miss;
use crate::owner::{Owner, add};
use crate::striped::by_stripe;
use futures_util::StreamExt;
use std::collections::{BTreeMap, VecDeque};
use tokio::time::Instant;
use varve_io::{Result, breathe};
use varve_pool::{Layout, Stripes, Tier};

/// What the last look at all segments found.
#[derive(Default)]
pub struct Survey {
    /// The pool's version and the count of marks at that time.
    pub basis: Option<(u64, u64)>,
    pub view_serial: u64,
    /// New marks alone call for no other survey before this, or a large store would do nothing else.
    pub rests_until: Option<Instant>,
    /// Fewest copies first.
    pub urgent: VecDeque<u64>,
    pub misplaced: VecDeque<u64>,
    /// A journal segment is unfit. It must be sealed and leave the record before it can be repaired.
    pub seal_wanted: bool,
    /// Some segment needs work that could not be done then.
    pub unfinished: bool,
    /// Some segment is in the wrong tier or form.
    pub astray: bool,
    degraded: BTreeMap<u64, u32>,
    leaving: BTreeMap<u64, u32>,
}

impl Survey {
    /// How many copies a segment had, if too few.
    pub fn copies(&self, number: u64) -> Option<u32> {
        self.degraded.get(&number).copied()
    }

    /// How many of a segment's pieces were on drives that take no new segments.
    pub fn leaving(&self, number: u64) -> u32 {
        self.leaving.get(&number).copied().unwrap_or(0)
    }

    /// The next repair is of a segment that has lost two copies and has one left.
    pub fn is_dire(&self, width: u32) -> bool {
        width > 2 && self.urgent.front().and_then(|number| self.copies(*number)) == Some(1)
    }

    pub fn after_sealing(&mut self) {
        (self.seal_wanted, self.basis) = (false, None);
    }
}

impl Upkeep {
    pub(super) async fn survey(&mut self) -> Result<()> {
        let owner = self.owner.clone();
        let (pool, version) = (owner.pool(), owner.pool().version());
        if owner.desk.noted_version.get() != Some(version) {
            owner.recorder.take().await.note(pool).await?;
            owner.desk.noted_version.set(Some(version));
            owner.desk.skipped.take();
            owner.desk.sweep_wanted.set(true);
        }
        let (view, began) = (owner.view(), Instant::now());
        let mut survey = Survey { basis: Some(owner.basis()), view_serial: view.serial, ..Survey::default() };
        let assess = |layout: &Layout, bytes| pool.assess(layout, bytes, &owner.media.bad(layout.number));
        survey.seal_wanted =
            view.journal.values().any(|layout| !assess(layout, 0).appendable || !owner.has_key(layout));
        let shape = owner.shape.get().without_cold();
        survey.seal_wanted |= view
            .journal
            .values()
            .any(|layout| !pool.suits(layout, Tier::Log) && !pool.suits(layout, Tier::Capacity));
        if self
            .meta
            .open()
            .is_some_and(|(layout, bytes)| !owner.can_append(layout, bytes, &owner.media.bad(layout.number)))
        {
            self.meta.close();
            self.unpublished.get_or_insert(0);
        }
        let mut urgent = Vec::new();
        for (n, (&number, segment)) in
            view.tree.segments.iter().filter(|(number, _)| !view.journal.contains_key(number)).enumerate()
        {
            let assessment = assess(&segment.layout, segment.length_bytes);
            survey.degraded.extend((!assessment.protected).then_some((number, assessment.copies)));
            survey.leaving.extend((assessment.leaving > 0).then_some((number, assessment.leaving)));
            survey.astray |= owner.bound_for(&shape, segment, 0).is_some() && !segment.layout.is_outside();
            survey.unfinished |= !assessment.appendable;
            match assessment.plan {
                Some(_) if owner.desk.skipped.borrow().contains(&number) => {}
                Some(plan) if plan.urgent => urgent.push((assessment.copies, number)),
                Some(_) if !self.meta.is_writing(number) => survey.misplaced.push_back(number),
                _ => {}
            }
            if n % 64 == 63 {
                breathe().await;
            }
        }
        urgent.sort_unstable();
        survey.urgent = urgent.into_iter().map(|(_, number)| number).collect();
        survey.rests_until = Some(Instant::now() + began.elapsed() * 8);
        self.survey = survey;
        Ok(())
    }

    pub(super) async fn repair(&mut self, number: u64) -> Result<()> {
        let owner = self.owner.clone();
        let reader = owner.reader();
        let Some(segment) = reader.view.tree.segments.get(&number) else { return Ok(()) };
        let old = &segment.layout;
        let Some(mut plan) = owner.pool().assess(old, segment.length_bytes, &owner.media.bad(number)).plan
        else {
            return Ok(());
        };
        if self.meta.is_writing(number) {
            self.meta.close();
        }
        if segment.live_cells == 0 {
            // The next root condemns it.
            self.unpublished.get_or_insert(0);
            return Ok(());
        }
        let living = reader.living(segment).await.inspect_err(|_| owner.desk.skip(number))?;
        let added = match plan.add.is_empty() {
            true => None,
            false => {
                self.last_serial += 1;
                Some(owner.pool().rebuild(old, &plan, owner.epoch, self.last_serial).await?)
            }
        };
        // If nothing is copied, this checks that the pieces which stay can do without the others.
        let (kept, salt) = (old.at(plan.keep.clone()), reader.salt_of(segment));
        let from = if added.is_some() { old } else { &kept };
        let length_bytes = match old.code() {
            None => copy_cells(&owner, from, added.as_ref(), salt, &living).await?,
            Some(code) => match copy_stripes(&owner, from, added.as_ref(), code, &living).await? {
                Some(length_bytes) => length_bytes,
                None if added.is_none() => return Ok(()),
                None => {
                    // A stripe is beyond repair. Its cells that can be read are saved in another segment.
                    owner.desk.sweep_wanted.set(true);
                    self.drop_errand();
                    return self.clean(Move { victims: vec![number], to: Tier::Capacity }).await;
                }
            },
        };
        if let Some(added) = added {
            add(&owner.totals.rebuilt_bytes, added.piece_bytes(length_bytes) * added.places.len() as u64);
            plan.keep.extend(&added.places);
        } else if owner.pool().assess(old, segment.length_bytes, &owner.media.bad(number)).plan.as_ref()
            != Some(&plan)
        {
            return Ok(());
        }
        let mut draft = self.draft();
        draft.segment_mut(number).layout = old.at(plan.keep);
        self.install(draft, length_bytes, 0).await?;
        owner.desk.superseded.borrow_mut().push(old.clone());
        self.survey.degraded.remove(&number);
        self.survey.leaving.remove(&number);
        Ok(())
    }
}

/// Returns the length that it has written.
async fn copy_cells(
    owner: &Owner,
    from: &Layout,
    to: Option<&Layout>,
    salt: u64,
    living: &[Wanted],
) -> Result<u64> {
    let mut cells = std::pin::pin!(owner.stream(from, salt, living));
    let Some(to) = to else {
        while cells.next().await.is_some() {}
        return Ok(0);
    };
    let mut filler = Filler::new(owner, to, salt)?;
    while let Some((wanted, cell)) = cells.next().await {
        // Dead cells and old frame headers become zeros.
        while crate::cell::offset_of(wanted.slot) >= filler.length_bytes + (BATCH_CELLS * CELL_BYTES) as u64 {
            filler.buffer.pad_to(BATCH_CELLS * CELL_BYTES);
            filler.send().await?;
        }
        filler.buffer.pad_to(wanted.slot as usize % BATCH_CELLS * CELL_BYTES);
        filler.add(wanted, cell, from).await?;
    }
    filler.finish().await
}

/// The same for the stripes that have a living cell. `None` if one of them has too few good shards.
async fn copy_stripes(
    owner: &Owner,
    from: &Layout,
    to: Option<&Layout>,
    code: Stripes,
    living: &[Wanted],
) -> Result<Option<u64>> {
    let (mut length_bytes, mut under_way) = (0, None);
    for (stripe, _) in by_stripe(code, living) {
        let units = match owner.media.read_stripe(from, code, stripe, to.is_none()).await {
            Ok(units) => units,
            Err(Miss::Lost | Miss::Unreadable) => return Ok(None),
            Err(miss) => {
                owner.desk.skip(from.number);
                return Err(miss.into());
            }
        };
        let Some(to) = to else { continue };
        length_bytes = (stripe + 1) * code.stripe_bytes();
        let append = owner.pool().append(to, stripe * code.stripe_bytes(), units.concat().into());
        if let Some(earlier) = under_way.replace(append) {
            earlier.await?;
        }
    }
    if let Some((to, last)) = to.zip(under_way) {
        last.await?;
        owner.pool().seal(owner.epoch, to, length_bytes).await;
    }
    Ok(Some(length_bytes))
}
