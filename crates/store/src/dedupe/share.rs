//! One step of a pass: each block becomes a witness, or comes to share a witness's block.

use super::{Witness, counted};
use crate::catalog::Moment;
use crate::key::{Address, DatasetId, Key};
use crate::references::{Referral, Source};
use crate::store::Store;
use crate::transaction::Transaction;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::collections::BTreeMap;
use std::rc::Rc;
use varve_io::{ErrorKind, Result};

const LOOKS_AT_ONCE: usize = 16;

pub struct Block {
    pub witness: Witness,
    pub data: Bytes,
    /// A snapshot has it too, so sharing another would free nothing.
    pub is_held: bool,
}

enum Finding {
    /// No row names an equal block. It says whether there is a row at all.
    First {
        has_row: bool,
    },
    Same(Witness),
}

/// Consecutive keys that are to name what other consecutive keys name.
struct Match {
    copy: Witness,
    original: Witness,
    blocks: u64,
}

impl Witness {
    fn is_after(self, earlier: Self, blocks: u64) -> bool {
        (self.key, self.address) == (earlier.key.plus(blocks), earlier.address.plus(blocks))
    }
}

impl Store {
    async fn look_for(&self, block: &Block, row: &[u8]) -> Result<Finding> {
        let value = self.get(DatasetId::OWN, row, Moment::NOW).await?;
        let first = Finding::First { has_row: value.is_some() };
        let Some(witness) = value.and_then(|value| Witness::parse(&value)) else { return Ok(first) };
        if self.address_of(witness.key).await? != witness.address {
            return Ok(first);
        }
        if witness.address == block.witness.address {
            return Ok(Finding::Same(witness));
        }
        match self.0.reader().read(witness.key, 1, Moment::NOW).await {
            Ok(data) if data[0] == block.data => Ok(Finding::Same(witness)),
            Err(error) if error.kind != ErrorKind::Damaged => Err(error),
            _ => Ok(first),
        }
    }

    pub(super) async fn share(&self, blocks: Vec<Block>) -> Result<()> {
        let look = async |block: Block| {
            let row = Witness::row(&block.data);
            self.look_for(&block, &row).await.map(|finding| (block, row, finding))
        };
        let findings: Vec<_> = stream::iter(blocks).map(look).buffered(LOOKS_AT_ONCE).try_collect().await?;
        let (mut firsts, mut matches, mut new_rows) = (BTreeMap::<_, &Block>::new(), Vec::<Match>::new(), 0);
        for (block, row, finding) in &findings {
            let original = match (finding, firsts.get(row)) {
                (Finding::Same(witness), _) => *witness,
                (_, Some(first)) if first.data == block.data => first.witness,
                (_, Some(_)) => continue,
                (Finding::First { has_row }, None) => {
                    firsts.insert(row, block);
                    new_rows += i64::from(!has_row);
                    continue;
                }
            };
            let copy = block.witness;
            match matches.last_mut() {
                _ if block.is_held || copy.address == original.address => {}
                Some(run)
                    if copy.is_after(run.copy, run.blocks) && original.is_after(run.original, run.blocks) =>
                {
                    run.blocks += 1
                }
                _ => matches.push(Match { copy, original, blocks: 1 }),
            }
        }
        if !firsts.is_empty() {
            let put = |rows: Transaction, (row, block): (&&Vec<u8>, &&Block)| {
                rows.row(DatasetId::OWN, row, Some(block.witness.bytes()))
            };
            self.commit(counted(firsts.iter().fold(Transaction::default(), put), new_rows).zeroing(), None)
                .await?;
        }
        if matches.is_empty() { Ok(()) } else { self.redirect(matches).await }
    }

    async fn still_names(&self, key: Key, blocks: u64, address: Address) -> Result<bool> {
        let reader = self.0.reader();
        let pieces = reader.search(key, blocks, Moment::NOW, usize::MAX).await?.expect("there is no limit");
        Ok(reader.view.catalog.get(key.dataset()).is_some()
            && pieces.iter().all(|piece| piece.address == address.plus(piece.offset)))
    }

    /// An address names one content for ever, so it is enough that the keys still have theirs.
    async fn redirect(&self, matches: Vec<Match>) -> Result<()> {
        let sources = &self.0.sources;
        let keys = |witness: Witness, blocks| witness.key..witness.key.plus(blocks);
        let watch = |run: &Match| {
            [run.copy, run.original].map(|side| sources.watch(keys(side, run.blocks), Moment::NOW))
        };
        let watched: Vec<[Rc<Source>; 2]> = matches.iter().map(watch).collect();
        self.0.drain_journal().await?;
        let mut sound = Vec::new();
        for (run, sides) in matches.iter().zip(&watched) {
            if self.still_names(run.copy.key, run.blocks, run.copy.address).await?
                && self.still_names(run.original.key, run.blocks, run.original.address).await?
            {
                sound.push((run, sides));
            }
        }
        let mut transaction = Transaction::default().zeroing();
        let admitted = self.admit(&transaction).await?;
        for (run, sides) in sound {
            // Someone else's copy of those keys would be refused.
            let is_wanted = sources.has_other(keys(run.copy, run.blocks), watched.as_flattened());
            if sides.iter().all(|side| sources.is_intact(side)) && !is_wanted {
                transaction =
                    transaction.with(Referral::effect(run.copy.key, [(run.original.address, run.blocks)]));
            }
        }
        match transaction.effects.is_empty() {
            true => Ok(()),
            false => self.submit(admitted, transaction, None)?.await,
        }
    }
}
