//! Reads every copy of every living cell. Bad copies are marked, and upkeep replaces them.

use crate::cell::{CELL_BYTES, Wanted, offset_of};
use crate::media::{Media, Miss, neighbours};
use crate::owner::Owner;
use crate::store::Store;
use crate::striped::{by_stripe, cell_in};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use tokio::time::Instant;
use varve_io::{ErrorKind, Result};
use varve_pool::Layout;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Scrubbed {
    /// Living data, counted once.
    pub checked_bytes: u64,
    /// Copies of segments that were found damaged.
    pub damaged: u64,
    pub unrepaired: u64,
    pub lost_blocks: u64,
}

impl Owner {
    /// Blocks that could not be read count only until their segment has been repaired or emptied.
    pub fn lost_blocks(&self) -> u64 {
        let unreadable = self.totals.unreadable_blocks.borrow();
        let unmended = unreadable.iter().filter(|(number, _)| !self.media.bad(**number).is_empty());
        self.totals.lost_blocks.get() + unmended.map(|(_, blocks)| blocks).sum::<u64>()
    }
}

impl Store {
    /// Returns when all that can be repaired has been. `checked` is told of each step's bytes.
    pub async fn scrub(&self, checked: impl Fn(u64)) -> Result<Scrubbed> {
        let owner = &self.0;
        owner.ask_upkeep(false).await?;
        let (mut scrubbed, mut unreadable) = (Scrubbed::default(), BTreeMap::new());
        let mut unchecked = false;
        // Segments that are made from here on are written from cells that have just been checked.
        let numbers: Vec<_> = owner.view().tree.segments.keys().copied().collect();
        for number in numbers {
            owner.check()?;
            let (began, activity) = (Instant::now(), owner.activity());
            match self.scrub_segment(number, &mut scrubbed, &mut unreadable, &checked).await {
                // The chunk that says what is alive in it cannot be read. That counts with the chunk's segment.
                Err(error) if error.kind == ErrorKind::Damaged => unchecked = true,
                // Its drives are away, which the store's health reports for as long as it lasts.
                Err(error) if error.kind == ErrorKind::Unavailable => {}
                outcome => outcome?,
            }
            if owner.activity() != activity {
                tokio::time::sleep(began.elapsed() * crate::upkeep::REST_FACTOR).await;
            }
        }
        owner.totals.lost_blocks.set(scrubbed.lost_blocks);
        scrubbed.lost_blocks =
            (scrubbed.lost_blocks + unreadable.values().sum::<u64>()).max(unchecked.into());
        owner.totals.unreadable_blocks.replace(unreadable);
        owner.ask_upkeep(true).await?;
        scrubbed.unrepaired = self.health().await.damaged_copies;
        Ok(scrubbed)
    }

    async fn scrub_segment(
        &self,
        number: u64,
        scrubbed: &mut Scrubbed,
        unreadable: &mut BTreeMap<u64, u64>,
        checked: &impl Fn(u64),
    ) -> Result<()> {
        let (reader, media) = (self.0.reader(), &self.0.media);
        let Some(segment) = reader.view.tree.segments.get(&number) else { return Ok(()) };
        let (layout, salt) = (&segment.layout, reader.salt_of(segment));
        let mut damaged = media.bad(number);
        let living = reader.living(segment).await?;
        let groups: Vec<_> = match layout.stripes {
            // Reading a bucket costs money, and it checks itself. One cell shows that an object is there.
            Some(units) if layout.is_outside() => {
                by_stripe(units, &living).map(|(_, cells)| &cells[..1]).collect()
            }
            Some(code) => by_stripe(code, &living).map(|(_, cells)| cells).collect(),
            None => neighbours(&living).collect(),
        };
        for wanted in groups {
            for (cell, good) in wanted.iter().zip(read_everywhere(media, layout, salt, wanted).await) {
                if !good {
                    match media.read(layout, salt, &[*cell]).await[0] {
                        Err(Miss::Unreadable) if !layout.is_outside() => {
                            *unreadable.entry(number).or_default() += 1
                        }
                        Err(Miss::Lost | Miss::Unreadable) => scrubbed.lost_blocks += 1,
                        _ => {}
                    }
                }
            }
            damaged.extend(media.bad(number));
            damaged.sort_unstable();
            damaged.dedup();
            scrubbed.checked_bytes += (wanted.len() * CELL_BYTES) as u64;
            checked((wanted.len() * crate::BLOCK_BYTES) as u64);
        }
        scrubbed.damaged += damaged.len() as u64;
        Ok(())
    }
}

/// Reads the cells from every place, and says of each whether that gave it.
async fn read_everywhere(media: &Media, layout: &Layout, salt: u64, wanted: &[Wanted]) -> Vec<bool> {
    if let Some(code) = layout.code() {
        let units = media.read_stripe(layout, code, code.locate(offset_of(wanted[0].slot)).0, true).await;
        let read = units.and_then(|units| Ok((units, media.coder(layout, salt)?)));
        let is_good =
            |cell| read.as_ref().is_ok_and(|(units, coder)| cell_in(code, units, coder, cell).is_ok());
        return wanted.iter().map(is_good).collect();
    }
    let copies =
        join_all(layout.places.iter().map(|place| media.read_from(layout, *place, salt, wanted))).await;
    (0..wanted.len()).map(|at| copies.iter().any(|copy| copy[at].is_ok())).collect()
}
