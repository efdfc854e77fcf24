//! Closes the difference between where segments are and where they should be.
//!
//! Repair, draining and rebalancing are one step: write new pieces from checked cells, then switch
//! the layout. A piece that is half built is in no layout, so it never counts as a copy.

use super::Upkeep;
use super::clean::Filler;
use crate::cell::{BATCH_CELLS, CELL_BYTES};
use crate::owner::add;
use futures_util::StreamExt;
use std::collections::{BTreeMap, VecDeque};
use tokio::time::Instant;
use varve_io::{Result, breathe};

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
    degraded: BTreeMap<u64, u32>,
}

impl Survey {
    /// How many copies a segment had, if too few.
    pub fn copies(&self, number: u64) -> Option<u32> {
        self.degraded.get(&number).copied()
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
        let mut survey = Survey {
            basis: Some((version, owner.media.marks())),
            view_serial: view.serial,
            ..Survey::default()
        };
        let assess =
            |layout: &varve_pool::Layout, bytes| pool.assess(layout, bytes, &owner.media.bad(layout.number));
        survey.seal_wanted = view.journal.values().any(|layout| !assess(layout, 0).appendable);
        if self.meta.open().is_some_and(|(layout, bytes)| !assess(layout, bytes).appendable) {
            self.meta.close();
            self.unpublished.get_or_insert(0);
        }
        let mut urgent = Vec::new();
        for (n, (&number, segment)) in
            view.tree.segments.iter().filter(|(number, _)| !view.journal.contains_key(number)).enumerate()
        {
            let assessment = assess(&segment.layout, segment.length_bytes);
            survey.degraded.extend((!assessment.protected).then_some((number, assessment.copies)));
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
        let mut length_bytes = 0;
        if !plan.add.is_empty() {
            self.last_serial += 1;
            let added = owner.pool().rebuild(old, &plan.add, owner.epoch, self.last_serial).await?;
            let (salt, mut filler) = (reader.salt_of(segment), Filler::new(&owner, &added));
            let mut cells = std::pin::pin!(owner.stream(old, salt, &living));
            while let Some((wanted, cell)) = cells.next().await {
                // Dead cells and old frame headers become zeros.
                while crate::cell::offset_of(wanted.slot)
                    >= filler.length_bytes + (BATCH_CELLS * CELL_BYTES) as u64
                {
                    filler.buffer.pad_to(BATCH_CELLS * CELL_BYTES);
                    filler.send().await?;
                }
                filler.buffer.pad_to(wanted.slot as usize % BATCH_CELLS * CELL_BYTES);
                filler.add(salt, wanted, cell, number).await?;
            }
            length_bytes = filler.finish().await?;
            add(&owner.totals.rebuilt_bytes, length_bytes * added.places.len() as u64);
            plan.keep.extend(&added.places);
        } else {
            // Nothing is copied, so check that the copies which stay can do without the others.
            let kept = old.at(plan.keep.clone());
            let mut cells = std::pin::pin!(owner.stream(&kept, reader.salt_of(segment), &living));
            while cells.next().await.is_some() {}
            if owner.pool().assess(old, segment.length_bytes, &owner.media.bad(number)).plan.as_ref()
                != Some(&plan)
            {
                return Ok(());
            }
        }
        let mut draft = self.draft();
        draft.segment_mut(number).layout = old.at(plan.keep);
        self.install(draft, length_bytes, 0).await?;
        owner.desk.superseded.borrow_mut().push(old.clone());
        self.survey.degraded.remove(&number);
        Ok(())
    }
}
