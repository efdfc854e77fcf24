//! Group commit. Whatever waits when a frame can leave goes in it.

use super::frame::{self, Contents, Framer, Outline};
use super::muster::Muster;
use super::prints::Prints;
use super::reduce::{Reduced, Reducer};
use super::{Position, Use, Waiting};
use crate::compress::Recipe;
use crate::groups::FIRST_BORN;
use crate::key::{Address, BLOCK_BYTES};
use crate::media::PATIENCE;
use crate::owner::{Owner, add};
use crate::transaction::Effect;
use bytes::Bytes;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until};
use varve_io::sabotage::{Fault, broken};
use varve_io::{Result, error};
use varve_pool::{Layout, Outcome, PoolError};

/// A frame takes no more transactions once it is this long.
const FRAME_BYTES: u64 = 1 << 20;
/// A frame leaves while others are under way only if it is at least this long. A smaller one would
/// spend a flush on writes that can as well wait and share the next.
const EAGER_BYTES: u64 = 256 << 10;
const MOST_FLIGHTS: usize = 4;
/// A frame has fewer blocks than are left after this place.
const LAST_PLACE: u32 = 64_000;

struct Open {
    layout: Rc<Layout>,
    framer: Framer,
    /// Of the next compressed block.
    next_place: u32,
    previous: Position,
    /// Where the next frame goes.
    next: Position,
    durable_bytes: u64,
}

/// A frame on its way to the drives.
struct Flight {
    append: Outcome<'static, ()>,
    batch: Vec<Waiting>,
    /// In place of its transactions' own.
    reduced: Option<Vec<Effect>>,
    outline: Outline,
    launched: Instant,
}

struct Writer {
    owner: Rc<Owner>,
    open: Option<Open>,
    flights: VecDeque<Flight>,
    flying_bytes: u64,
    muster: Muster,
    stuck_since: Option<Instant>,
    prints: Option<Prints>,
    /// What is known of the drives. A block that was written before that changed may be in danger.
    prints_basis: (u64, u64),
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.keep_prints(false);
    }
}

pub async fn write(owner: Rc<Owner>) {
    let mut writer = Writer {
        owner: owner.clone(),
        open: None,
        flights: VecDeque::new(),
        flying_bytes: 0,
        muster: Muster::default(),
        stuck_since: None,
        prints: None,
        prints_basis: (0, 0),
    };
    while owner.check().is_ok() {
        while writer.launch() {}
        if let Some(oldest) = writer.flights.front_mut() {
            tokio::select! {
                biased;
                outcome = &mut oldest.append => writer.land(outcome),
                () = owner.journal.wake.notified() => {}
            }
        } else if owner.journal.queue.borrow().is_empty() {
            owner.journal.wake.notified().await;
        } else if let Some(deadline) = writer.muster.deadline() {
            tokio::select! {
                biased;
                () = owner.journal.wake.notified() => {}
                () = sleep_until(deadline) => {}
            }
        } else {
            tokio::select! {
                biased;
                () = owner.journal.wake.notified() => {}
                () = sleep(Duration::from_millis(100)) => {}
            }
            writer.give_up_if_stuck();
        }
    }
}

impl Writer {
    /// Returns whether to try again at once.
    fn launch(&mut self) -> bool {
        let owner = self.owner.clone();
        let journal = &owner.journal;
        if journal.seal_wanted.get() {
            if !self.flights.is_empty() {
                return false;
            }
            self.seal();
            self.pass_over_unfit_spares(true);
            journal.seal_wanted.set(false);
            owner.progress.notify_waiters();
        }
        let Some(first_bytes) = journal.queue.borrow().front().map(|first| first.transaction.bytes()) else {
            return false;
        };
        let eager = journal.queued_bytes.get() - self.flying_bytes >= EAGER_BYTES;
        if self.flights.len() >= if eager { MOST_FLIGHTS } else { 1 } {
            return false;
        }
        if self.muster.holds(Instant::now(), journal.enqueued.get(), eager) {
            return false;
        }
        let Some(open) = &mut self.open else { return self.take_spare() };
        let padding_bytes = 3 * BLOCK_BYTES as u64;
        let room_bytes =
            owner.shape.get().segment_bytes.saturating_sub(open.next.offset_bytes + padding_bytes);
        let is_full =
            (first_bytes > room_bytes && open.next.offset_bytes > 0) || open.next_place > LAST_PLACE;
        if is_full || !owner.has_key(&open.layout) {
            // The next segment's frames must give this one's final length.
            let landed = self.flights.is_empty();
            if landed {
                self.seal();
            }
            return landed;
        }

        let mut queue = journal.queue.borrow_mut();
        let mut bytes = 0;
        let fits = |waiting: &&Waiting| {
            let fits =
                bytes == 0 || (bytes < FRAME_BYTES && bytes + waiting.transaction.bytes() <= room_bytes);
            bytes += if fits { waiting.transaction.bytes() } else { 0 };
            fits
        };
        let count = queue.iter().take_while(fits).count();
        let batch: Vec<_> = queue.drain(..count).collect();
        let (data, outline, reduced) = self.encode(&batch);
        let open = self.open.as_mut().expect("it is still open");
        let append = owner.pool().append(&open.layout, open.next.offset_bytes, data);
        open.next =
            Position { offset_bytes: outline.end_bytes, sequence: open.next.sequence + 1, ..open.next };
        self.flying_bytes += bytes;
        self.flights.push_back(Flight { append, batch, reduced, outline, launched: Instant::now() });
        true
    }

    fn keep_prints(&mut self, is_wanted: bool) {
        if self.prints.is_some() != is_wanted {
            self.owner
                .resources
                .deduping_stores
                .update(|stores| if is_wanted { stores + 1 } else { stores - 1 });
            self.prints = is_wanted.then(Prints::default);
        }
    }

    fn encode(&mut self, batch: &[Waiting]) -> (Bytes, Outline, Option<Vec<Effect>>) {
        let terms = self.owner.terms.get();
        // The cache must see each deletion that is not yet in the catalog, so it begins between frames.
        self.keep_prints(terms.dedupe && (self.prints.is_some() || self.flights.is_empty()));
        let (owner, open) = (&self.owner, self.open.as_mut().expect("frames go in an open segment"));
        let transactions = batch.iter().map(|waiting| &waiting.transaction);
        if !terms.reduces() {
            let contents = Contents {
                effects: transactions.clone().flat_map(|transaction| &transaction.effects),
                effects_bytes: transactions.clone().map(|transaction| transaction.effects_bytes).sum(),
                cells: transactions.clone().map(|transaction| transaction.blocks).sum(),
                blocks: transactions
                    .flat_map(|transaction| &transaction.data)
                    .flat_map(|data| data.chunks(BLOCK_BYTES)),
            };
            let (data, outline) =
                frame::encode(&open.framer, open.next, open.previous, open.durable_bytes, contents);
            return (data, outline, None);
        }
        if let Some(prints) = &mut self.prints {
            let basis = (owner.pool().version(), owner.media.marks());
            if std::mem::replace(&mut self.prints_basis, basis) != basis {
                prints.clear();
            }
            prints.begin_frame(owner.view().catalog.clone(), owner.resources.print_entries());
        }
        let reducer = Reducer {
            recipe: Recipe::quick(terms.compression),
            prints: self.prints.as_mut(),
            segment: open.next.segment,
            offset_bytes: open.next.offset_bytes,
            tag_bytes: open.framer.tag_bytes(),
            next_place: &mut open.next_place,
        };
        let Reduced { effects, cells } = reducer.reduce(transactions);
        let contents = Contents {
            effects: effects.iter(),
            effects_bytes: effects.iter().map(Effect::bytes).sum(),
            blocks: cells.iter().map(|block| &block[..]),
            cells: cells.len(),
        };
        let (data, outline) =
            frame::encode(&open.framer, open.next, open.previous, open.durable_bytes, contents);
        assert!(outline.first_slot + cells.len() as u32 <= FIRST_BORN);
        (data, outline, Some(effects))
    }

    fn land(&mut self, outcome: Result<(), PoolError>) {
        match outcome {
            Err(PoolError::Fenced) => return self.owner.halt_fenced(),
            Err(_) if !broken(Fault::DropFailedFrames) => return self.abandon(),
            _ => self.stuck_since = None,
        }
        let Flight { batch, reduced, outline, launched, .. } =
            self.flights.pop_front().expect("the oldest has landed");
        let answered = if self.flights.is_empty() { batch.len() as u64 } else { 0 };
        self.muster.landed(launched, Instant::now(), self.owner.journal.enqueued.get(), answered);
        let (owner, open) = (&*self.owner, self.open.as_mut().expect("frames fly in an open segment"));
        let segment = open.layout.number;
        let mut cells = Address::new(segment, outline.first_slot);
        owner.apply(reduced.as_deref().unwrap_or_default(), &mut cells);
        for waiting in batch {
            if reduced.is_none() {
                owner.apply(&waiting.transaction.effects, &mut cells);
            }
            add(&owner.totals.written_bytes, (waiting.transaction.blocks * BLOCK_BYTES) as u64);
            add(&owner.totals.relayed_bytes, (waiting.transaction.blocks * BLOCK_BYTES) as u64);
            self.flying_bytes -= waiting.transaction.bytes();
            answer(owner, waiting, Ok(()));
        }
        {
            let mut fresh = owner.fresh.borrow_mut();
            fresh.journal_bytes += outline.end_bytes - open.durable_bytes;
            fresh.position =
                Position { segment, offset_bytes: outline.end_bytes, sequence: fresh.position.sequence + 1 };
        }
        open.durable_bytes = outline.end_bytes;
        owner
            .journal
            .used
            .borrow_mut()
            .insert(segment, Use { length_bytes: outline.end_bytes, sealed: false });
        if owner.backlog_reaches(1) {
            owner.desk.wake.notify_one();
        }
        owner.progress.notify_waiters();
    }

    /// Gives up the segment, and queues again all that was not acknowledged in it.
    fn abandon(&mut self) {
        for flight in self.flights.drain(..).rev() {
            let mut queue = self.owner.journal.queue.borrow_mut();
            flight.batch.into_iter().rev().for_each(|waiting| queue.push_front(waiting));
        }
        self.flying_bytes = 0;
        self.keep_prints(false);
        self.seal();
        self.give_up_if_stuck();
    }

    fn seal(&mut self) {
        let Some(Open { layout, durable_bytes, .. }) = self.open.take() else { return };
        self.owner
            .journal
            .used
            .borrow_mut()
            .insert(layout.number, Use { length_bytes: durable_bytes, sealed: true });
        if !broken(Fault::IgnoreSealedLength) {
            tokio::task::spawn_local(self.owner.pool().seal(self.owner.epoch, &layout, durable_bytes));
        }
        self.owner.desk.wake.notify_one();
    }

    /// Drives may have come or gone since a spare was made. Checks them `all`, or up to a fit one.
    fn pass_over_unfit_spares(&self, all: bool) {
        let journal = &self.owner.journal;
        let mut found_fit = false;
        journal.spares.borrow_mut().retain(|spare| {
            let fit = (found_fit && !all) || self.owner.can_append(spare, 0, &[]);
            if !fit {
                journal.used.borrow_mut().insert(spare.number, Use { length_bytes: 0, sealed: true });
            }
            found_fit |= fit;
            fit
        });
        journal.spare_taken.notify_one();
    }

    fn take_spare(&mut self) -> bool {
        self.pass_over_unfit_spares(false);
        let Some(layout) = self.owner.journal.spares.borrow_mut().pop_front() else { return false };
        let Ok(framer) = self.owner.framer(&layout).map_err(|error| self.owner.halt(error)) else {
            return false;
        };
        let previous = self.owner.fresh.borrow().position;
        let next = Position { segment: layout.number, offset_bytes: 0, sequence: previous.sequence };
        self.open = Some(Open { layout, framer, next_place: FIRST_BORN, previous, next, durable_bytes: 0 });
        true
    }

    fn give_up_if_stuck(&mut self) {
        if self.stuck_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
            return;
        }
        self.stuck_since = None;
        add(&self.owner.journal.failures, 1);
        for waiting in self.owner.journal.queue.take() {
            let error = error!(
                Unavailable,
                "the pool's drives have taken no write for {} seconds; see `varve status`",
                PATIENCE.as_secs()
            );
            answer(&self.owner, waiting, Err(error));
        }
        self.owner.progress.notify_waiters();
    }
}

fn answer(owner: &Owner, waiting: Waiting, outcome: Result<()>) {
    owner.journal.queued_bytes.set(owner.journal.queued_bytes.get() - waiting.transaction.bytes());
    add(&owner.journal.answered, 1);
    // Its client may have gone.
    let _ = waiting.done.send(outcome);
}
