//! Finds the blocks that have been written between two moments.

use super::{Entry, Run};
use crate::catalog::Moment;
use crate::changes::{Filter, Newest};
use crate::key::Key;
use crate::view::Reader;
use std::ops::Range;
use varve_io::Result;

impl Reader<'_> {
    /// Adds the run's picked entries among `keys`, and returns the key up to which it has found all.
    async fn pick(
        &self,
        run: &Run,
        keys: Range<Key>,
        filter: &Filter<'_>,
        step: usize,
        found: &mut Vec<Entry>,
    ) -> Result<Key> {
        let (start, most, mut pages) = (keys.start.max(run.floor), found.len() + step, 0);
        for section in run.from(start).iter().take_while(|section| start.max(section.start) < keys.end) {
            if pages >= step && section.start > start {
                return Ok(section.start);
            }
            let directory = self.page(section.blob, section.directory()).await?;
            pages += 1;
            for leaf in directory.seek(start)..directory.len() {
                let last = directory.get(leaf);
                if filter.may_pick(Newest(last.generation as u32)) {
                    let page = self.page(section.blob, leaf as u32).await?;
                    if (pages >= step || found.len() >= most) && page.get(0).key > start {
                        return Ok(page.get(0).key.min(keys.end));
                    }
                    pages += 1;
                    let entries = (page.seek(start)..page.len()).map(|row| page.get(row));
                    let picked =
                        entries.filter(|entry| entry.key < keys.end && filter.picks(entry.generation));
                    found.extend(picked.map(|entry| entry.clip(start, keys.end)));
                }
                if last.key >= keys.end {
                    break;
                }
            }
        }
        Ok(keys.end)
    }

    pub async fn changed_blocks(
        &self,
        start: Key,
        from: Option<Moment>,
        to: Moment,
        step: usize,
    ) -> Result<(Vec<Range<Key>>, Option<Key>)> {
        let (id, mut found) = (start.dataset(), Vec::new());
        let mut end = Key::all_of(id).end;
        // What a clone reads through to is the same at all of its moments.
        let lineage = self.view.catalog.lineage(id, to).take(if from.is_some() { 1 } else { usize::MAX });
        for (dataset, to) in lineage {
            let (filter, mut keys) =
                (Filter::new(dataset, from, to), start.within(dataset.id())..end.within(dataset.id()));
            for layer in self.view.layers.iter().filter(|layer| filter.picks(layer.generation)) {
                let most = found.len() + step;
                layer.scan(keys.clone(), |entry| {
                    if found.len() >= most {
                        keys.end = entry.key;
                        return false;
                    }
                    found.push(entry.clip(keys.start, keys.end));
                    true
                });
            }
            for run in &self.view.tree.runs {
                keys.end = self.pick(run, keys.clone(), &filter, step, &mut found).await?;
            }
            end = keys.end.within(id);
        }
        let mut ranges =
            Vec::from_iter(found.iter().map(|entry| entry.key.within(id)..entry.end().within(id).min(end)));
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        });
        Ok((ranges, (end != Key::all_of(id).end).then_some(end)))
    }
}
