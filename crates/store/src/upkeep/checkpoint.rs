//! Takes an exact cut of the journal without stopping writes, and publishes roots.

use super::Upkeep;
use super::liveness::Tally;
use crate::compress::{Effort, Recipe};
use crate::groups::Groups;
use crate::index::{Merge, Run};
use crate::key::Key;
use crate::manifest::{self, Cut, Root};
use crate::requests::StoredRequests;
use crate::tree::{Role, Tree};
use crate::view::Reader;
use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;
use varve_io::sabotage::{Fault, broken};
use varve_io::{ErrorKind, Result, breathe};
use varve_pool::Layout;

/// How many entries of a layer are handed to a merge at a time.
const FEED_ENTRIES: usize = 512;
/// Of the callers that have no live session, this many may still repeat their requests.
const ABSENT_CALLERS: usize = 64;
const MOST_CALLERS: usize = 4096;
const RESUME_TIME: Duration = Duration::from_secs(600);

impl Upkeep {
    /// Completes a takeover: the replayed journal becomes ordinary segments, whole on every copy.
    pub(super) async fn settle(&mut self) -> Result<()> {
        let owner = self.owner.clone();
        owner.recorder.take().await.note(owner.pool()).await?;
        self.sweep().await?;
        self.take_turn().await;
        self.flush().await?;
        let last_meta = owner.view().tree.manifest.segment;
        let inherited: Vec<_> = self.retiring.iter().copied().chain([last_meta]).collect();
        for &number in inherited.iter().filter(|number| !owner.media.bad(**number).is_empty()) {
            match self.repair(number).await {
                // The segment cannot be read whole. Its marks go in the root, and it stays degraded.
                Err(error)
                    if error.kind != ErrorKind::Conflict && owner.desk.skipped.borrow().contains(&number) => {
                }
                outcome => outcome?,
            }
        }
        self.publish().await?;
        let view = owner.view();
        for segment in inherited.iter().filter_map(|number| view.tree.segments.get(number)) {
            tokio::task::spawn_local(owner.pool().seal(owner.epoch, &segment.layout, segment.length_bytes));
        }
        owner.media.release_held();
        owner.desk.settled.set(true);
        Ok(())
    }

    pub(super) async fn checkpoint(&mut self, seal: bool) -> Result<()> {
        let asked = self.owner.desk.asked.get();
        if seal {
            self.owner.seal_journal().await?;
        }
        self.flush().await?;
        self.publish().await?;
        if seal {
            self.owner.desk.checkpointed.set(asked);
            self.survey.after_sealing();
        }
        Ok(())
    }

    fn cut_requests(&self) -> StoredRequests {
        let (owner, mut requests) = (&self.owner, self.owner.requests.borrow_mut());
        // After a takeover all callers look gone, until they have had time to resume.
        let kept = if owner.opened.get().elapsed() < RESUME_TIME { MOST_CALLERS } else { ABSENT_CALLERS };
        requests.forget(kept, |caller| !owner.sessions.is_live(caller));
        requests.stored()
    }

    /// Turns the layers into a run, and moves the cut to the journal's end.
    async fn flush(&mut self) -> Result<()> {
        let owner = self.owner.clone();
        let (reader, used) = (owner.reader(), owner.journal.used.borrow().clone());
        let view = &reader.view;
        let (cut, (journal_bytes, charged_bytes), released) = {
            let mut fresh = owner.fresh.borrow_mut();
            fresh.layer_open = false;
            (
                Cut {
                    position: fresh.position,
                    catalog: view.catalog.clone(),
                    requests: self.cut_requests(),
                    counts: owner.counts.borrow().stored(),
                },
                (fresh.journal_bytes, fresh.charged_bytes),
                fresh.released.clone(),
            )
        };
        let mut draft = self.draft();
        for (number, used) in &used {
            let known = draft.segments.get(number).map(|known| known.length_bytes);
            draft.extend_segment(&view.journal[number], Role::Birth, used.length_bytes);
            if known.is_none_or(|length_bytes| length_bytes < used.length_bytes) {
                draft.segment_mut(*number).written_unix = (owner.resources.unix_seconds)();
            }
            if known.is_none() && Recipe::quick(owner.terms.get().compression).is_some() {
                draft.segment_mut(*number).set_effort(Effort::Quick);
            }
        }
        self.flush_groups(&mut draft, &reader).await?;

        let mut merge = Merge::new(
            view.layers.len(),
            cut.catalog.clone(),
            draft.runs.is_empty(),
            true,
            self.page_shape(),
        );
        let mut cursors = vec![Key::default(); view.layers.len()];
        let (mut run, mut born) = (Run::default(), Tally::default());
        while !merge.is_done() {
            for ((source, layer), cursor) in
                merge.sources.iter_mut().zip(view.layers.iter().rev()).zip(&mut cursors)
            {
                if source.is_hungry() {
                    let mut fed = 0;
                    layer.scan(*cursor..Key::END, |entry| {
                        source.feed(entry, *cursor);
                        (*cursor, fed) = (entry.end(), fed + 1);
                        fed < FEED_ENTRIES
                    });
                    source.ended = fed < FEED_ENTRIES;
                }
            }
            merge.advance(FEED_ENTRIES);
            self.write_output(&mut draft, &mut merge, &mut run, &mut born, true).await?;
            breathe().await;
        }
        merge.finish();
        self.write_output(&mut draft, &mut merge, &mut run, &mut born, true).await?;
        draft.runs.extend((!run.sections.is_empty()).then_some(run));
        self.set_alive(&mut draft, born, true).await?;
        for dataset in released.iter().collect::<BTreeSet<_>>() {
            draft.released_blocks += view.tree.blocks.get(dataset).unwrap_or(&0);
        }
        draft.released_rows |= !released.is_empty() && !draft.rows.is_empty();
        self.flush_rows(&mut draft, &reader).await?;
        self.install(draft, journal_bytes, view.layers.len()).await?;

        self.cut = cut;
        self.retiring.extend(used.iter().filter(|(_, used)| used.sealed).map(|(number, _)| *number));
        let mut fresh = owner.fresh.borrow_mut();
        fresh.journal_bytes -= journal_bytes;
        fresh.charged_bytes -= charged_bytes;
        fresh.released.drain(..released.len());
        owner.progress.notify_waiters();
        Ok(())
    }

    async fn flush_groups(&mut self, draft: &mut Tree, reader: &Reader<'_>) -> Result<()> {
        let mut new = BTreeMap::<u64, Vec<_>>::new();
        for layer in &reader.view.layers {
            layer
                .groups
                .borrow()
                .iter()
                .for_each(|((segment, _), group)| new.entry(*segment).or_default().push(*group));
        }
        for (segment, groups) in new {
            let groups = [&reader.groups(segment).await?.groups[..], &groups].concat();
            self.put_groups(draft, segment, Groups { groups }).await?;
        }
        Ok(())
    }

    /// Publishes the installed tree. That condemns every segment in which nothing is alive.
    pub(super) async fn publish(&mut self) -> Result<()> {
        let (owner, mut draft) = (self.owner.clone(), self.draft());
        let journal: BTreeSet<_> = owner.view().journal.keys().copied().collect();
        let in_use = |number: &u64| {
            (journal.contains(number) && !self.retiring.contains(number)) || self.meta.is_writing(*number)
        };
        draft.groups.retain(|number, _| draft.segments[number].live_cells > 0 || in_use(number));
        draft.count_blobs();
        let dead =
            draft.segments.extract_if(.., |number, segment| segment.live_cells == 0 && !in_use(number));
        let mut condemned: Vec<_> = dead.map(|(_, segment)| segment.layout.clone()).collect();
        for old in owner.desk.superseded.borrow().iter() {
            let kept = draft.segments.get(&old.number).map_or(&[][..], |segment| &segment.layout.places);
            condemned
                .push(old.at(old.places.iter().filter(|place| !kept.contains(place)).copied().collect()));
        }
        if broken(Fault::DeleteBeforePublish) {
            let _ = owner.pool().delete(owner.epoch, condemned.clone()).await;
        }

        let encoded = manifest::encode(&draft, &self.cut, &owner);
        draft.manifest = self.meta.put_bytes(&mut draft, &encoded).await?;
        self.meta.sync(&mut draft).await?;
        let (layout, length_bytes) = self.meta.open().expect("the manifest has just been written");
        let root =
            Root { format: manifest::FORMAT, layout: layout.clone(), length_bytes, manifest: draft.manifest };
        let stays = |encoded: &Vec<u8>| {
            Layout::decode(&encoded[..]).is_ok_and(|layout| !self.retiring.contains(&layout.number))
        };
        // Publishing can wait for as long as the pool is down, and other pools' stores must not.
        self.turn = None;
        let mut pen = owner.recorder.take().await;
        pen.publish(owner.pool(), |record| {
            record.vault = owner.terms.get().vault;
            record.root = root.encode_to_vec();
            record.journal.retain(stays);
            record.grants.retain(stays);
        })
        .await?;

        let retired = std::mem::take(&mut self.retiring);
        owner.journal.used.borrow_mut().retain(|number, _| !retired.contains(number));
        let serial = owner.update(|view| {
            view.tree = Rc::new(draft);
            view.journal.retain(|number, _| !retired.contains(number));
        });
        let view = owner.view();
        owner.media.retain_marks(|number, place| {
            view.layout(number).is_some_and(|layout| layout.places.contains(place))
        });
        owner.desk.superseded.take();
        self.condemned.extend((!condemned.is_empty()).then_some((serial, condemned)));
        self.unpublished = None;
        Ok(())
    }
}
