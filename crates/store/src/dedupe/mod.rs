//! Finds, in the background, the duplicates that the journal's cache of fingerprints has missed.
//!
//! The store's own rows map the start of a fingerprint to a *witness*: a key, and the address that it
//! named. They are only hints. Two blocks are shared once both have been read and found equal, and by
//! an ordinary reference, which is refused if either key has changed since.

mod share;

use crate::catalog::Moment;
use crate::counts::Count;
use crate::index::Piece;
use crate::key::{Address, BLOCK_BYTES, DatasetId, Key};
use crate::owner::Owner;
use crate::store::Store;
use crate::transaction::Transaction;
use crate::upkeep::REST_FACTOR;
use bytes::{Buf, Bytes};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_io::{Result, breathe, fail};
use varve_pool::{Reserve, Tier};

const TICK: Duration = Duration::from_secs(2);
/// A pass reads the whole index, so it waits for this many times as much new data.
const WORTH: u64 = 8;
/// With that much, it waits this long for writes to pause. With less, it begins after the second time.
const BUSY_WAIT: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const STEP_BLOCKS: usize = 256;

/// The row with the first segment whose blocks have not all been looked at.
const CURSOR: &[u8] = b"c";
const WITNESSES: std::ops::Range<&[u8]> = b"w"..b"x";
const HINT_BYTES: usize = 10;
/// What a witness adds to a run of rows.
const ROW_BYTES: i64 = 44;

#[derive(Clone, Copy)]
struct Witness {
    key: Key,
    address: Address,
}

impl Witness {
    fn row(block: &[u8]) -> Vec<u8> {
        [WITNESSES.start, &blake3::hash(block).as_bytes()[..HINT_BYTES]].concat()
    }

    fn bytes(self) -> Bytes {
        [&self.key.0.to_be_bytes()[..], &self.address.0.to_be_bytes()].concat().into()
    }

    fn parse(mut value: &[u8]) -> Option<Self> {
        Some(Self { key: Key(value.try_get_u128().ok()?), address: Address(value.try_get_u64().ok()?) })
    }
}

fn counted(transaction: Transaction, rows: i64) -> Transaction {
    transaction.count(DatasetId::OWN, Count { items: rows, bytes: rows * ROW_BYTES })
}

pub async fn dedupe(owner: Rc<Owner>) {
    let (store, written) = (Store(owner.clone()), || owner.totals.written_bytes.get());
    // An earlier owner may have left work.
    let (mut passed_bytes, mut passed, mut weeded) = (None, Instant::now(), None);
    loop {
        let before = written();
        sleep(TICK).await;
        let (is_on, tree) = (owner.terms.get().dedupe, owner.view().tree.clone());
        let (live_blocks, index_bytes, is_quiet) =
            (tree.live_blocks(), tree.index_bytes(), written() == before);
        drop(tree);
        let witnesses = store.count(DatasetId::OWN, Moment::NOW).items as u64;
        let is_due = match passed_bytes.map_or(u64::MAX, |passed| written() - passed) {
            0 => false,
            new_bytes if new_bytes >= WORTH * index_bytes => is_quiet || passed.elapsed() >= BUSY_WAIT,
            _ => passed.elapsed() >= LONGEST_WAIT,
        };
        let outcome = if is_on && is_due {
            (passed_bytes, passed) = (Some(written()), Instant::now());
            store.dedupe_pass().await.inspect_err(|_| passed_bytes = None)
        } else if witnesses > live_blocks * if is_on { 2 } else { 0 }
            && weeded != Some((witnesses, live_blocks))
        {
            store.weed().await.inspect(|()| weeded = Some((witnesses, live_blocks)))
        } else {
            Ok(())
        };
        if let Err(error) = outcome {
            tracing::debug!("{}: deduplication will be tried again: {error}", store.id());
            sleep(BUSY_WAIT / 4).await;
        }
    }
}

impl Store {
    /// What a key names now.
    async fn address_of(&self, key: Key) -> Result<Address> {
        let reader = self.0.reader();
        if reader.view.catalog.get(key.dataset()).is_none() {
            return Ok(Address::HOLE);
        }
        Ok(reader.search(key, 1, Moment::NOW, usize::MAX).await?.expect("there is no limit")[0].address)
    }

    /// Rests if clients have been at the store since `before`.
    async fn give_way(&self, began: Instant, before: (u64, u64)) {
        match self.0.client_bytes() == before {
            true => breathe().await,
            false => sleep(began.elapsed() * REST_FACTOR).await,
        }
    }

    async fn dedupe_pass(&self) -> Result<()> {
        let cursor = self.get(DatasetId::OWN, CURSOR, Moment::NOW).await?;
        let from = cursor.and_then(|mut value| value.try_get_u64().ok()).unwrap_or(0);
        let (next, mut has_found) = (self.0.first_open_segment(), false);
        let datasets: Vec<_> = self.catalog().all().map(|dataset| dataset.id()).collect();
        for dataset in datasets {
            let (mut key, mut span) = (Key::all_of(dataset).start, u64::MAX);
            loop {
                let (began, before) = (Instant::now(), self.0.client_bytes());
                if !self.0.terms.get().dedupe || !self.has_room_for_hints() {
                    fail!(Unavailable, "it is turned off, or the pool is full");
                }
                let Some(blocks) = self.next_blocks(&mut key, &mut span, from).await? else { break };
                has_found |= !blocks.is_empty();
                self.share(blocks).await?;
                self.give_way(began, before).await;
            }
        }
        if has_found && next > from {
            let moved =
                Transaction::default().row(DatasetId::OWN, CURSOR, Some(next.to_be_bytes().to_vec().into()));
            self.commit(moved.zeroing(), None).await?;
        }
        Ok(())
    }

    fn has_room_for_hints(&self) -> bool {
        self.0.pool().room_bytes(Tier::Log, Reserve::Repair) > self.0.shape.get().segment_bytes
    }

    /// Reads some more of a dataset's own blocks, of those that were born in segment `from` or later.
    async fn next_blocks(
        &self,
        key: &mut Key,
        span: &mut u64,
        from: u64,
    ) -> Result<Option<Vec<share::Block>>> {
        self.check()?;
        let Some(start) = self.0.reader().first_entry(*key).await? else { return Ok(None) };
        let reader = self.0.reader();
        let catalog = &reader.view.catalog;
        let Some(dataset) = catalog.get(start.dataset()) else { return Ok(None) };
        let covered = (Key::all_of(start.dataset()).end.0 - start.0).min((*span).into()) as u64;
        let Some(pieces) = reader.search(start, covered, Moment::NOW, 4 * STEP_BLOCKS).await? else {
            *span = (covered / 16).max(STEP_BLOCKS as u64);
            return Ok(Some(vec![]));
        };
        let inherited = dataset.parent.map(|parent| parent.generation);
        let kept = catalog.moments(dataset).into_iter().find(|moment| *moment != Moment::NOW);
        let is_new = |piece: &&Piece| {
            piece.address.is_stored() && piece.address.segment() >= from && Some(piece.generation) > inherited
        };
        let (mut blocks, mut taken, mut room) = (Vec::new(), Vec::new(), STEP_BLOCKS as u64);
        (*key, *span) = (start.plus(covered), covered.saturating_mul(2));
        for piece in pieces.iter().filter(is_new) {
            taken.push(Piece { blocks: piece.blocks.min(room), ..*piece });
            room -= piece.blocks.min(room);
            if room == 0 {
                let done = piece.offset + taken[taken.len() - 1].blocks;
                (*key, *span) = (start.plus(done), done.saturating_mul(2));
                break;
            }
        }
        // What is damaged stays as it is.
        let data = match reader.read_pieces(&taken).await {
            Err(error) if error.kind == varve_io::ErrorKind::Damaged => return Ok(Some(vec![])),
            data => data?,
        };
        let mut data =
            data.iter().flat_map(|bytes| bytes.chunks(BLOCK_BYTES).map(|block| bytes.slice_ref(block)));
        for piece in taken {
            let is_held = kept.is_some_and(|moment| piece.generation <= moment.0);
            for (at, data) in (0..piece.blocks).zip(&mut data) {
                let witness = Witness { key: start.plus(piece.offset + at), address: piece.address.plus(at) };
                blocks.push(share::Block { witness, data, is_held });
            }
        }
        Ok(Some(blocks))
    }

    /// Removes the witnesses that no longer hold, or all of them once deduplication is turned off.
    async fn weed(&self) -> Result<()> {
        let mut next = Some(WITNESSES.start.to_vec());
        while let Some(from) = next {
            let (began, before, is_on) = (Instant::now(), self.0.client_bytes(), self.0.terms.get().dedupe);
            let scanned =
                self.scan(DatasetId::OWN, &from[..]..WITNESSES.end, Moment::NOW, 4 * STEP_BLOCKS).await?;
            let (mut removals, mut rows) = (Transaction::default(), 0);
            for (row, value) in scanned.rows {
                match Witness::parse(&value).filter(|_| is_on) {
                    Some(witness) if self.address_of(witness.key).await? == witness.address => {}
                    _ => (removals, rows) = (removals.row(DatasetId::OWN, &row, None), rows + 1),
                }
            }
            if rows > 0 {
                removals = if is_on { removals } else { removals.row(DatasetId::OWN, CURSOR, None) };
                self.commit(counted(removals, -rows).freeing_space(), None).await?;
            }
            self.give_way(began, before).await;
            next = scanned.next;
        }
        Ok(())
    }
}

impl Owner {
    fn client_bytes(&self) -> (u64, u64) {
        (self.totals.written_bytes.get(), self.totals.read_bytes.get())
    }

    /// No block will be born in an earlier one.
    fn first_open_segment(&self) -> u64 {
        let used = self.journal.used.borrow();
        let is_open = |number: &u64| used.get(number).is_none_or(|used| !used.sealed);
        self.view().journal.keys().copied().find(is_open).unwrap_or(self.last_number.get() + 1)
    }
}
