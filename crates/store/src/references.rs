//! Copying by reference: keys come to name blocks that other keys of the store name already.
//!
//! Invariant: in the journal's order, a reference comes while its source can still be read. A flush
//! that holds the end of the source therefore holds the reference too, and no merge can free the
//! blocks in between. The caller sees to that order. If it fails to, its transaction is refused, as
//! a reference to a dead block could never be flushed.

use crate::catalog::{Action, Moment};
use crate::key::{Address, Key};
use crate::owner::Owner;
use crate::store::Store;
use crate::table::chunk_of;
use crate::transaction::{Kind, Stretch, Transaction};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::{Rc, Weak};
use varve_io::{Result, fail};

/// [`Store::references`] answers for less than it was asked rather than find more pieces than this.
/// As many holes may lie between them.
const MOST_PIECES: usize = 512;
/// Counting a reference costs the next flush about as much as this much journal does.
const REFERENCE_BYTES: u64 = 16;

/// These keys now name blocks that exist, piece by piece. Address zero is a hole.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Referral {
    #[prost(message, required, tag = "1")]
    pub stretch: Stretch,
    #[prost(fixed64, repeated, tag = "2")]
    addresses: Vec<u64>,
    #[prost(uint64, repeated, tag = "3")]
    blocks: Vec<u64>,
}

impl Referral {
    pub fn effect(key: Key, pieces: impl IntoIterator<Item = (Address, u64)>) -> Kind {
        let (addresses, blocks): (_, Vec<_>) =
            pieces.into_iter().map(|(address, blocks)| (address.0, blocks)).unzip();
        Kind::Refer(Box::new(Self { stretch: Stretch::new(key, blocks.iter().sum()), addresses, blocks }))
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Key, u64, Address)> {
        self.addresses.iter().zip(&self.blocks).scan(self.stretch.key(), |next, (&address, &blocks)| {
            Some((std::mem::replace(next, next.plus(blocks)), blocks, Address(address)))
        })
    }
}

/// The keys that some references were taken from.
pub(crate) struct Source {
    keys: Range<Key>,
    moment: Moment,
}

impl Source {
    fn overlaps(&self, keys: Range<Key>) -> bool {
        self.moment == Moment::NOW && keys.start < self.keys.end && keys.end > self.keys.start
    }

    fn is_ended_by(&self, effect: &Kind) -> bool {
        match effect {
            Kind::Catalog(change) if change.dataset == self.keys.start.dataset().0 => match change.action {
                Some(Action::Delete(())) => true,
                Some(Action::RollBack(_)) => self.moment == Moment::NOW,
                Some(Action::DropSnapshot(generation)) => self.moment == Moment(generation),
                _ => false,
            },
            _ => effect
                .stretch()
                .is_some_and(|stretch| self.overlaps(stretch.key()..stretch.key().plus(stretch.blocks))),
        }
    }
}

/// The sources that someone holds references from, and that nothing queued since has changed.
#[derive(Default)]
pub(crate) struct Sources(RefCell<Vec<Weak<Source>>>);

impl Sources {
    pub fn watch(&self, keys: Range<Key>, moment: Moment) -> Rc<Source> {
        let (source, mut intact) = (Rc::new(Source { keys, moment }), self.0.borrow_mut());
        intact.retain(|source| source.strong_count() > 0);
        intact.push(Rc::downgrade(&source));
        source
    }

    pub fn is_intact(&self, source: &Rc<Source>) -> bool {
        self.0.borrow().iter().any(|known| known.as_ptr() == Rc::as_ptr(source))
    }

    /// Whether a change to these keys would end a source that is not one of `own`.
    pub fn has_other(&self, keys: Range<Key>, own: &[Rc<Source>]) -> bool {
        let is_other = |source: &Rc<Source>| !own.iter().any(|own| Rc::ptr_eq(own, source));
        self.0
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .any(|source| source.overlaps(keys.clone()) && is_other(&source))
    }

    /// Is shown each transaction as it joins the journal's queue, and may refuse it.
    pub fn vet(&self, transaction: &Transaction) -> Result<()> {
        if !transaction.sources.iter().all(|source| self.is_intact(source)) {
            fail!(Conflict, "the source of a copy has changed meanwhile; copy it again");
        }
        self.0.borrow_mut().retain(|source| {
            source
                .upgrade()
                .is_some_and(|source| !transaction.kinds().any(|effect| source.is_ended_by(effect)))
        });
        Ok(())
    }
}

/// What some consecutive keys name, for [`Transaction::refer`] in the same opening of the store.
pub struct References {
    source: Rc<Source>,
    pieces: Vec<(Address, u64)>,
}

impl References {
    /// How many keys it covers.
    pub fn blocks(&self) -> u64 {
        self.pieces.iter().map(|(_, blocks)| blocks).sum()
    }

    /// How many of them are not holes.
    pub fn data_blocks(&self) -> u64 {
        self.pieces.iter().filter(|(address, _)| !address.is_hole()).map(|(_, blocks)| blocks).sum()
    }
}

impl Transaction {
    /// Makes the keys from `to` a copy of the source, holes included, that takes no space for data.
    pub fn refer(mut self, to: Key, references: &References) -> Self {
        if references.pieces.is_empty() {
            return self;
        }
        self.sources.push(references.source.clone());
        self.with(Referral::effect(to, references.pieces.iter().copied()))
    }
}

impl Store {
    /// Looks up the whole range or a first part of it, once all that is queued has landed. It reads no data.
    ///
    /// From this call until its transaction is queued, the caller keeps the range from changing, and
    /// its snapshot from being dropped. Otherwise that transaction fails with `Conflict`.
    pub async fn references(&self, from: Key, mut blocks: u64, moment: Moment) -> Result<References> {
        let owner = &self.0;
        let source = owner.sources.watch(from..from.plus(blocks), moment);
        if blocks == 0 {
            return Ok(References { source, pieces: vec![] });
        }
        owner.drain_journal().await?;
        let exists = self.catalog().get(from.dataset()).is_some_and(|dataset| {
            moment == Moment::NOW || dataset.snapshots.iter().any(|snapshot| snapshot.generation == moment.0)
        });
        if !exists {
            fail!(NotFound, "the source of a copy has been deleted");
        }
        let found = loop {
            self.check()?;
            let found = owner.reader().search(from, blocks, moment, MOST_PIECES).await;
            match found.map_err(|error| self.explain(error))? {
                Some(found) => break found,
                None => blocks = (blocks / 16).max(MOST_PIECES as u64),
            }
        };
        // The next flush has to change these chunks. One that is damaged fails the copy instead.
        let data = found.iter().filter(|piece| !piece.address.is_hole());
        for number in data.map(|piece| chunk_of(piece.address.segment())).collect::<BTreeSet<_>>() {
            owner.reader().chunk(number).await.map_err(|error| self.explain(error))?;
        }
        Ok(References { source, pieces: found.iter().map(|piece| (piece.address, piece.blocks)).collect() })
    }
}

impl Owner {
    pub fn apply_referral(&self, referral: &Referral) {
        let layer = self.open_layer();
        for (key, blocks, address) in referral.pieces() {
            layer.put(key, blocks, address);
            if address.is_stored() {
                let mut fresh = self.fresh.borrow_mut();
                fresh.journal_bytes += blocks * REFERENCE_BYTES;
                fresh.charged_bytes += blocks * crate::BLOCK_BYTES as u64;
            }
        }
    }
}
