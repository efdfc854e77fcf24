//! Flushes and merges rows. As with the index, a merge goes a bounded range of keys at a step, and
//! leaves a valid tree after each.

use super::Upkeep;
use super::detour::Detour;
use super::merge::{BREATH_ENTRIES, LEAST_PART, like_sized};
use crate::index::{Layer, Sieve};
use crate::rows::{Row, Run, RunBuilder, Section, Unwritten, just_after};
use crate::tree::Tree;
use crate::view::Reader;
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use varve_io::{Result, breathe};

/// A row counts as one entry of the index, and one more for each so many bytes.
const ENTRY_BYTES: usize = 32;
/// How many rows of a layer are copied at a time.
const FEED_ROWS: usize = 512;

#[derive(Default)]
pub struct RowMerges {
    /// Those under way, from the oldest runs to the newest: each one's output, then its inputs.
    under_way: Vec<Range<usize>>,
    detour: Detour,
}

impl RowMerges {
    pub fn is_busy(&self) -> bool {
        !self.under_way.is_empty()
    }

    /// The runs of a merge that should start, or `Some(None)` for the next step of one.
    pub fn due(&self, tree: &Tree, calm: bool) -> Option<Option<Range<usize>>> {
        let free = self.under_way.last().map_or(0, |runs| runs.end).max(self.detour.runs());
        if free == 0 && !tree.rows.is_empty() {
            // Scans step over removals until a full merge drops them. Those of the oldest run are needed.
            let removals: u64 = tree.rows[1..].iter().map(|run| run.sum(|section| section.removals)).sum();
            let rows: u64 = tree.rows.iter().map(|run| run.sum(|section| section.rows)).sum();
            let is_owed = tree.released_rows || tree.rows.iter().any(|run| !run.floor.is_empty());
            if (calm && is_owed) || removals * if calm { 16 } else { 4 } > rows {
                return Some(Some(0..tree.rows.len()));
            }
        }
        let runs = like_sized(&tree.rows, free, Run::bytes);
        (runs.is_some() || !self.under_way.is_empty()).then_some(runs)
    }
}

enum Input<'a> {
    /// With the key to go on from.
    Layer(&'a Layer, Option<Vec<u8>>),
    /// With its floor.
    Run(&'a [Section], &'a [u8]),
}

struct Source<'a> {
    input: Input<'a>,
    rows: VecDeque<Row>,
}

impl Source<'_> {
    /// Afterwards it has rows unless it has ended. Sections are read past the cache.
    async fn fill(&mut self, reader: &Reader<'_>) -> Result<()> {
        while self.rows.is_empty() {
            match &mut self.input {
                Input::Layer(layer, next) => {
                    let Some(from) = next else { break };
                    self.rows = layer.rows_from(from, FEED_ROWS).into();
                    *next = self.rows.back().map(|last| just_after(&last.key));
                }
                Input::Run(sections, floor) => {
                    let Some(section) = sections.split_off_first() else { break };
                    self.rows = section.unpack(reader.blob(section.blob).await?.into())?.into();
                    self.rows.retain(|row| row.key >= *floor);
                }
            }
        }
        Ok(())
    }
}

/// One flush, or one step of a merge.
struct Pass<'a> {
    reader: &'a Reader<'a>,
    /// Newest first.
    sources: Vec<Source<'a>>,
    sieve: Sieve,
    /// The source that could not be read.
    unread: Option<usize>,
}

impl<'a> Pass<'a> {
    fn new(reader: &'a Reader<'a>, inputs: impl Iterator<Item = Input<'a>>, sieve: Sieve) -> Self {
        let sources = inputs.map(|input| Source { input, rows: VecDeque::new() }).collect();
        Self { reader, sources, sieve, unread: None }
    }

    /// Takes all the versions of the next key. There are none at the end.
    async fn gather(&mut self, stack: &mut Vec<Row>) -> Result<()> {
        stack.clear();
        for (at, source) in self.sources.iter_mut().enumerate().filter(|(_, source)| source.rows.is_empty()) {
            source.fill(self.reader).await.inspect_err(|_| self.unread = Some(at))?;
        }
        let least = self.sources.iter().filter_map(|source| Some(&source.rows.front()?.key)).min();
        let Some(key) = least.cloned() else { return Ok(()) };
        for (at, source) in self.sources.iter_mut().enumerate() {
            while let Some(row) = source.rows.pop_front_if(|row| row.key == key) {
                stack.push(row);
                source.fill(self.reader).await.inspect_err(|_| self.unread = Some(at))?;
            }
        }
        Ok(())
    }
}

impl Upkeep {
    /// Adds to `run` until `enough` entries' worth is done. Returns the key that it stopped before,
    /// unless the sources have ended.
    async fn write_rows(
        &mut self,
        draft: &mut Tree,
        pass: &mut Pass<'_>,
        run: &mut Run,
        enough: impl Fn(usize) -> bool,
    ) -> Result<Option<Bytes>> {
        let mut builder = RunBuilder::new(self.page_shape());
        let (mut stack, mut kept, mut entries, mut breathed) = (Vec::new(), Vec::new(), 0, 0);
        loop {
            pass.gather(&mut stack).await?;
            if let Some(newest) = stack.first() {
                entries += pass.sieve.sift(&stack, &mut kept);
                entries += (newest.key.len() + newest.value.as_ref().map_or(0, Bytes::len)) / ENTRY_BYTES;
                kept.drain(..).for_each(|row| builder.push(row));
            }
            let stops = stack.is_empty() || enough(entries);
            if stops {
                builder.end_section();
            }
            for Unwritten { section, bytes } in std::mem::take(&mut builder.done) {
                run.sections.push(Section { blob: self.meta.put_bytes(draft, &bytes).await?, ..section });
            }
            if stops {
                return Ok(stack.first().map(|row| just_after(&row.key).into()));
            }
            if entries - breathed >= BREATH_ENTRIES {
                breathed = entries;
                breathe().await;
            }
        }
    }

    /// Adds the rows of the reader's layers to `draft`, as one run.
    pub(super) async fn flush_rows(&mut self, draft: &mut Tree, reader: &Reader<'_>) -> Result<()> {
        let inputs = reader.view.layers.iter().rev().map(|layer| Input::Layer(layer, Some(vec![])));
        let sieve = Sieve::new(reader.view.catalog.clone(), draft.rows.is_empty());
        let mut run = Run::default();
        self.write_rows(draft, &mut Pass::new(reader, inputs, sieve), &mut run, |_| false).await?;
        draft.rows.extend((!run.sections.is_empty()).then_some(run));
        Ok(())
    }

    /// Takes the first step of a merge of `start`, or else the next of the newest one under way.
    pub(super) async fn merge_rows(&mut self, start: Option<Range<usize>>) -> Result<()> {
        let owner = self.owner.clone();
        let (reader, mut draft) = (owner.reader(), self.draft());
        let runs = match &start {
            Some(inputs) => {
                draft.rows.insert(inputs.start, Run::default());
                draft.released_rows &= inputs.start > 0;
                inputs.start..inputs.end + 1
            }
            None => self.row_merges.under_way.last().expect("a merge is under way").clone(),
        };
        let inputs = draft.rows[runs.start + 1..runs.end].to_vec();
        let sources = inputs.iter().rev().map(|run| Input::Run(&run.sections, &run.floor));
        let mut pass = Pass::new(&reader, sources, Sieve::new(self.cut.catalog.clone(), runs.start == 0));
        let mut output = draft.rows[runs.start].clone();
        let (most, bytes_before) = (owner.resources.tuning.merge_stacks, output.bytes());
        let enough = |entries| entries >= most || (entries > most / LEAST_PART && owner.awaits_checkpoint());
        let outcome = self.write_rows(&mut draft, &mut pass, &mut output, enough).await;
        if let Some(unread) = pass.unread {
            self.avoid_rows(&draft.rows[..runs.end - unread]);
        }
        let position = outcome?;

        let (work_bytes, mut passed) = (output.bytes() - bytes_before, Vec::new());
        for input in &mut draft.rows[runs.start + 1..runs.end] {
            let left = position.as_ref().map_or(0, |position| {
                input.floor = position.max(&input.floor).clone();
                input.from(position).len()
            });
            passed.extend(input.sections.drain(..input.sections.len() - left));
        }
        draft.rows[runs.start] = output;
        if position.is_none() {
            let keep_output = !draft.rows[runs.start].sections.is_empty();
            draft.rows.drain(runs.start + usize::from(keep_output)..runs.end);
        }
        self.install(draft, work_bytes, 0).await?;
        passed.iter().for_each(|section| self.meta.uncache(section.blob));
        let RowMerges { under_way, detour } = &mut self.row_merges;
        under_way.extend(start.map(|_| runs));
        if position.is_none() && under_way.pop().is_some_and(|runs| runs.start == 0) {
            detour.all_was_read();
        }
        Ok(())
    }

    /// Gives up the merges under way, and leaves these oldest runs alone for a time.
    fn avoid_rows(&mut self, avoided: &[Run]) {
        self.row_merges.detour.avoid_runs(avoided.iter().filter(|run| !run.sections.is_empty()).count());
        self.row_merges.under_way.clear();
        self.owner.update(|view| Rc::make_mut(&mut view.tree).rows.retain(|run| !run.sections.is_empty()));
    }
}
