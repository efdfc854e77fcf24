//! Merges runs, a bounded range of keys at a step.
//!
//! Between steps the output holds the keys below some point, and the inputs' floors are raised to
//! it. That is a valid index as it stands, so a crash needs no record of the merge.

use super::Upkeep;
use super::liveness::Tally;
use crate::cache::Item;
use crate::index::{Merge, Output, Page, Run, Section, Source};
use crate::key::{BLOCK_BYTES, Key};
use crate::tree::Tree;
use crate::view::Reader;
use std::ops::Range;
use std::rc::Rc;
use varve_io::{ErrorKind, Result, breathe};

/// How many entries are merged between breaths.
pub const BREATH_ENTRIES: usize = 1024;
/// A step that has done one such part of its work gives way to a checkpoint. With less, a busy
/// store's merges would get nowhere.
pub const LEAST_PART: usize = 16;

/// The runs of one merge: its output, then its inputs.
pub struct Merging(pub Range<usize>);

pub struct Cursor<'a> {
    floor: Key,
    sections: &'a [Section],
    leaves: Vec<u8>,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn at(run: &'a Run, key: Key) -> Self {
        Self { floor: key.max(run.floor), sections: run.from(key), leaves: vec![], at: 0 }
    }

    /// Sections are read past the cache, which a merge would only flood.
    pub async fn feed(&mut self, reader: &Reader<'_>, source: &mut Source) -> Result<()> {
        if self.at == self.leaves.len() {
            let Some(section) = self.sections.split_off_first() else {
                source.ended = true;
                return Ok(());
            };
            (self.leaves, self.at) = (reader.blob(section.blob).await?, 0);
            self.leaves.truncate(section.directory() as usize * BLOCK_BYTES);
        }
        let page = Page::parse(&self.leaves[self.at..self.at + BLOCK_BYTES])?;
        self.at += BLOCK_BYTES;
        (0..page.len()).for_each(|row| source.feed(page.get(row), self.floor));
        Ok(())
    }
}

/// The newest runs, from `free` on, if there are enough of a like size to be worth merging.
pub fn like_sized<R>(runs: &[R], free: usize, bytes: impl Fn(&R) -> u64) -> Option<Range<usize>> {
    let (mut first, mut newer_bytes) = (runs.len(), 0);
    while first > free && (newer_bytes == 0 || bytes(&runs[first - 1]) <= 2 * newer_bytes) {
        first -= 1;
        newer_bytes += bytes(&runs[first]);
    }
    if runs.len() - first >= 4 {
        return Some(first..runs.len());
    }
    (runs.len() - free > 12).then(|| runs.len() - 4..runs.len())
}

impl Upkeep {
    pub(super) fn page_shape(&self) -> (usize, usize) {
        (self.owner.resources.tuning.page_rows, self.owner.resources.tuning.section_leaves)
    }

    pub(super) async fn write_output(
        &mut self,
        draft: &mut Tree,
        merge: &mut Merge,
        run: &mut Run,
        tally: &mut Tally,
        cache: bool,
    ) -> Result<()> {
        let Output { sections, data } = merge.take_output();
        tally.extend(&data);
        for unwritten in sections {
            let bytes = unwritten.section.blob.bytes as usize;
            let blob = self.meta.put(draft, bytes, unwritten.pages.iter().map(Page::bytes)).await?;
            run.sections.push(Section { blob, ..unwritten.section });
            for (page, at) in unwritten.pages.into_iter().zip(0..).filter(|_| cache) {
                self.meta.cache(blob, at, Item::Page(Rc::new(page)));
            }
        }
        Ok(())
    }

    /// Takes the first step of a merge of `start`, or else the next of the newest one under way.
    pub(super) async fn merge(&mut self, start: Option<Range<usize>>) -> Result<()> {
        let under_way = || self.merges.last().expect("a merge is under way").0.start + 1;
        let (oldest, mut unread) = (start.as_ref().map_or_else(under_way, |inputs| inputs.start), None);
        let Err(error) = self.merge_step(start, &mut unread).await else { return Ok(()) };
        // For a chunk of the table, the inputs are left out one by one until none needs it.
        if let Some(input) = unread.or((error.kind == ErrorKind::Damaged).then_some(0)) {
            let mut draft = self.draft();
            let avoided = draft.runs[..=oldest + input].iter().filter(|run| !run.sections.is_empty());
            self.detour.avoid_runs(avoided.count());
            draft.runs.retain(|run| !run.sections.is_empty());
            self.owner.update(|view| view.tree = Rc::new(draft));
            self.merges.clear();
        }
        Err(error)
    }

    /// If an input cannot be read, `unread` says which, counting from the oldest.
    async fn merge_step(&mut self, start: Option<Range<usize>>, unread: &mut Option<usize>) -> Result<()> {
        let owner = self.owner.clone();
        let (reader, mut draft) = (owner.reader(), self.draft());
        let runs = match &start {
            Some(inputs) => {
                draft.runs.insert(inputs.start, Run::default());
                draft.released_blocks = if inputs.start == 0 { 0 } else { draft.released_blocks };
                inputs.start..inputs.end + 1
            }
            None => self.merges.last().expect("a merge is under way").0.clone(),
        };
        let inputs: Vec<_> = draft.runs[runs.start + 1..runs.end].iter().rev().cloned().collect();
        let mut cursors: Vec<_> = inputs.iter().map(|run| Cursor::at(run, Key::default())).collect();
        let bottom = runs.start == 0;
        let cache = !bottom || reader.view.tree.index_bytes() < owner.resources.cache.capacity_bytes / 2;
        let mut merge = Merge::new(inputs.len(), self.cut.catalog.clone(), bottom, false, self.page_shape());
        let (mut output, mut dead) = (std::mem::take(&mut draft.runs[runs.start]), Tally::default());
        let (most, mut entries, bytes_before) = (owner.resources.tuning.merge_stacks, 0, output.bytes());
        while !merge.is_done()
            && entries < most
            && !(entries > most / LEAST_PART && owner.awaits_checkpoint())
        {
            for (input, (cursor, source)) in cursors.iter_mut().zip(&mut merge.sources).rev().enumerate() {
                while source.is_hungry() {
                    cursor.feed(&reader, source).await.inspect_err(|_| *unread = Some(input))?;
                }
            }
            entries += merge.advance(BREATH_ENTRIES.min(most));
            self.write_output(&mut draft, &mut merge, &mut output, &mut dead, cache).await?;
            breathe().await;
        }
        merge.finish();
        self.write_output(&mut draft, &mut merge, &mut output, &mut dead, cache).await?;
        self.set_alive(&mut draft, dead, false).await?;

        let work_bytes = output.bytes() - bytes_before;
        draft.runs[runs.start] = output;
        let mut passed = Vec::new();
        for input in &mut draft.runs[runs.start + 1..runs.end] {
            input.floor = input.floor.max(merge.position);
            let count = input.sections.len() - input.from(input.floor).len();
            passed.extend(input.sections.drain(..count));
        }
        if merge.is_done() {
            let keep_output = !draft.runs[runs.start].sections.is_empty();
            draft.runs.drain(runs.start + usize::from(keep_output)..runs.end);
        }
        self.install(draft, work_bytes, 0).await?;
        passed.iter().for_each(|section| self.meta.uncache(section.blob));
        self.merges.extend(start.map(|_| Merging(runs)));
        if merge.is_done() {
            self.merges.pop();
            if bottom {
                self.detour.all_was_read();
            }
        }
        Ok(())
    }
}
