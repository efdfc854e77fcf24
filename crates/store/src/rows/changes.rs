//! Finds the rows that have been set or removed between two moments.

use super::{DATASET_BYTES, Run, full_key};
use crate::catalog::Moment;
use crate::changes::{Filter, Newest};
use crate::key::DatasetId;
use crate::view::Reader;
use bytes::Bytes;
use std::collections::BTreeSet;
use std::ops::Range;
use varve_io::Result;

impl Reader<'_> {
    /// Adds the run's picked keys, and returns the key up to which it has found all.
    async fn pick_rows(
        &self,
        run: &Run,
        Range { start, end }: Range<Bytes>,
        filter: &Filter<'_>,
        step: usize,
        found: &mut BTreeSet<Bytes>,
    ) -> Result<Bytes> {
        let (start, most, mut pages) = (start.max(run.floor.clone()), found.len() + step, 0);
        for section in run.from(&start) {
            let directory = self.leaf(section.blob, section.directory..section.blob.pages()).await?;
            pages += 1;
            for at in directory.seek(&start)..directory.len() {
                let (last, is_enough) = (directory.get(at), pages >= step || found.len() >= most);
                let newest = last.value.and_then(|value| Some(u32::from_le_bytes(*value.first_chunk()?)));
                if is_enough || filter.may_pick(Newest(newest.unwrap_or(0))) {
                    let leaf = self.listed_leaf(section, &directory, at).await?;
                    if is_enough && leaf.get(0).key > start {
                        return Ok(end.min(leaf.get(0).key));
                    }
                    pages += 1;
                    let rows = (leaf.seek(&start)..leaf.len()).map(|row| leaf.get(row));
                    // A copy, as the key would hold on to its leaf.
                    found.extend(
                        rows.filter(|row| filter.picks(row.generation))
                            .map(|row| Bytes::copy_from_slice(&row.key)),
                    );
                }
                if last.key >= end {
                    return Ok(end);
                }
            }
        }
        Ok(end)
    }

    pub async fn changed_rows(
        &self,
        id: DatasetId,
        start: &[u8],
        from: Moment,
        to: Moment,
        step: usize,
    ) -> Result<(Vec<Bytes>, Option<Vec<u8>>)> {
        let Some(dataset) = self.view.catalog.get(id) else { return Ok((vec![], None)) };
        let (start, beyond) =
            (Bytes::from(full_key(id, start)), Bytes::from(full_key(DatasetId(id.0 + 1), &[])));
        let (filter, mut end, mut found) =
            (Filter::new(dataset, Some(from), to), beyond.clone(), BTreeSet::new());
        for layer in self.view.layers.iter().filter(|layer| filter.picks(layer.generation)) {
            let rows = layer.rows_from(&start, step + 1);
            end = rows.get(step).map_or(&end, |unread| (&unread.key).min(&end)).clone();
            found.extend(rows.into_iter().map(|row| row.key));
        }
        for run in &self.view.tree.rows {
            end = self.pick_rows(run, start.clone()..end, &filter, step, &mut found).await?;
        }
        let keys = found.into_iter().take_while(|key| *key < end).map(|key| key.slice(DATASET_BYTES..));
        Ok((keys.collect(), (end != beyond).then(|| end[DATASET_BYTES..].to_vec())))
    }
}
