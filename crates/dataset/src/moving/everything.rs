//! Copies all of a dataset to another store: its rows, its blocks and its count. It never reads what
//! a row says, so it cannot miss a blob whose row is renamed while the copy is under way.
//!
//! Invariant: a row or a block that differs in the copy is yet to be scanned, or is among the
//! transfer's changes. One batch ends before the next changes are taken.

use super::{Copier, Source, is_much, take_batch};
use crate::{Kind, Target};
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use varve_client::{Attachment, Client, Operation};
use varve_io::{Result, breathe};
use varve_rpc::{Attached, Lane};
use varve_store::{
    BLOCK_BYTES, Changed, Count, Key, Moment, Placed, RequestId, Scanned, SessionId, Store, Survey,
    Transaction,
};

const BATCH_ROWS: usize = 512;
/// Changed rows are read this many at a time. Each may take 1 MiB, though few take more than 1 KiB.
const READ_ROWS: usize = 32;
const LOAD_BYTES: usize = 1 << 20;
const END: &[u8] = &[u8::MAX];

/// A kind of dataset that [`Everything`] can move. No key of its rows starts with byte 255.
pub trait WithRows: 'static {
    const KIND: Kind;
    /// See [`Copier::METHOD`].
    const METHOD: u16;
}

#[derive(Clone, Serialize, Deserialize)]
enum Item {
    Row {
        key: Vec<u8>,
        value: Option<Vec<u8>>,
    },
    /// They take the next of the load's data.
    Blocks {
        blob: u64,
        block: u64,
        blocks: u64,
    },
    Hole {
        blob: u64,
        block: u64,
        blocks: u64,
    },
    Count(Count),
}

/// Makes parts of the copy what they are in the original. Twice does no harm.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Load {
    session: SessionId,
    items: Vec<Item>,
    data: Attached,
}

impl Operation for Load {
    const METHOD: u16 = 430;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let (session, mut data) = (store.sessions().get(self.session)?, self.data.into_bytes());
        let (id, most_blocks, mut all) = (session.dataset, store.transaction_blocks(), Vec::new());
        let new = Transaction::default;
        for item in self.items {
            match item {
                Item::Row { key, value } => all.push(new().row(id, &key, value.map(Bytes::from))),
                Item::Blocks { blob, block, blocks } => {
                    for skip in (0..blocks).step_by(most_blocks) {
                        let part = data.split_to(most_blocks.min((blocks - skip) as usize) * BLOCK_BYTES);
                        all.push(new().write(Key::new(id, blob, block + skip), part));
                    }
                }
                Item::Hole { blob, block, blocks } => all.push(new().zero(Key::new(id, blob, block), blocks)),
                Item::Count(wanted) => {
                    let has = store.count(id, Moment::NOW);
                    let more = Count { items: wanted.items - has.items, bytes: wanted.bytes - has.bytes };
                    all.extend((wanted != has).then(|| new().count(id, more)));
                }
            }
        }
        let commits = all.into_iter().map(|transaction| store.commit(transaction, Some(&session)));
        futures_util::future::join_all(commits).await.into_iter().collect()
    }
}

/// Names blocks that the sender has put on the drives.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Commit {
    session: SessionId,
    id: RequestId,
    blob: u64,
    block: u64,
    placed: Placed,
}

impl Operation for Commit {
    const METHOD: u16 = 431;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let session = store.sessions().get(self.session)?;
        store
            .commit_placed(&session, self.id, Key::new(session.dataset, self.blob, self.block), self.placed)
            .await
    }
}

/// The parts of a change that still hold. The others have changed again, and the transfer knows of that.
async fn confirm(source: &Source, Changed { object, blocks, hole }: Changed) -> Result<Vec<Changed>> {
    let (mut block, mut parts) = (blocks.start, Vec::new());
    while block < blocks.end {
        for stretch in
            source.store.map(Key::new(source.dataset, object, block), blocks.end - block, Moment::NOW).await?
        {
            parts.extend((stretch.hole == hole).then_some(Changed {
                object,
                blocks: block..block + stretch.blocks,
                hole,
            }));
            block += stretch.blocks;
        }
    }
    Ok(parts)
}

/// What makes `old` into `new`, as far as both scans have come, and where they go on.
fn compare(old: Scanned, new: Scanned) -> (BTreeMap<Bytes, Option<Bytes>>, Option<Vec<u8>>) {
    let next = old.next.into_iter().chain(new.next).min();
    let is_covered = |(key, _): &(Bytes, Bytes)| next.as_ref().is_none_or(|next| key < next);
    let (mut gone, mut changes) =
        (BTreeMap::from_iter(old.rows.into_iter().filter(is_covered)), BTreeMap::new());
    for (key, value) in new.rows.into_iter().filter(is_covered) {
        if gone.remove(&key).as_ref() != Some(&value) {
            changes.insert(key, Some(value));
        }
    }
    changes.extend(gone.into_keys().map(|key| (key, None)));
    (changes, next)
}

/// A session with the copy.
struct Loader(Attachment);

pub struct Everything<K>(Loader, PhantomData<K>);

impl Loader {
    async fn load(&self, items: Vec<Item>, data: Bytes) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        self.0.ask(|session| Load { session, items: items.clone(), data: data.clone().into() }).await
    }

    async fn load_rows(&self, rows: impl IntoIterator<Item = (Bytes, Option<Bytes>)>) -> Result<()> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (key, value) in rows {
            bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
            items.push(Item::Row { key: key.into(), value: value.map(Vec::from) });
            if bytes >= LOAD_BYTES {
                self.load(std::mem::take(&mut items), Bytes::new()).await?;
                bytes = 0;
            }
        }
        self.load(items, Bytes::new()).await
    }

    async fn load_count(&self, source: &Source, moment: Moment) -> Result<()> {
        source.check_exists()?;
        self.load(vec![Item::Count(source.store.count(source.dataset, moment))], Bytes::new()).await
    }

    /// Sends a large stretch by the bulk path. Any other is returned, to share a load.
    async fn prepare(
        &self,
        source: &Source,
        changed: Changed,
        moment: Moment,
    ) -> Result<Option<(Item, Bytes)>> {
        let (blob, block, blocks) =
            (changed.object, changed.blocks.start, changed.blocks.end - changed.blocks.start);
        if changed.hole {
            return Ok(Some((Item::Hole { blob, block, blocks }, Bytes::new())));
        }
        let data = Bytes::from(
            source.store.read(Key::new(source.dataset, blob, block), blocks, moment).await?.concat(),
        );
        source.transfer.copied_bytes.update(|bytes| bytes + data.len() as u64);
        if !self.0.is_bulk(block * BLOCK_BYTES as u64, data.len() as u64) {
            return Ok(Some((Item::Blocks { blob, block, blocks }, data)));
        }
        let at = |skip_bytes: u64| block + skip_bytes / BLOCK_BYTES as u64;
        let commit = |session, id, skip, placed| Commit { session, id, blob, block: at(skip), placed };
        let write = |session, _, skip, data: Bytes| {
            let item = Item::Blocks { blob, block: at(skip), blocks: (data.len() / BLOCK_BYTES) as u64 };
            Load { session, items: vec![item], data: data.into() }
        };
        Box::pin(self.0.write_in_bulk(data, commit, write)).await.map(|()| None)
    }

    async fn copy_batch(&self, source: &Source, mut batch: Vec<Changed>, moment: Moment) -> Result<()> {
        source.check_exists()?;
        // Else a blob that was freed since it was listed would be written as zeros, and stay for ever.
        if moment == Moment::NOW {
            batch = try_join_all(batch.into_iter().map(|changed| confirm(source, changed))).await?.concat();
        }
        // A write that is dropped may still land, but after an error the copy is not used.
        let rest =
            try_join_all(batch.into_iter().map(|changed| self.prepare(source, changed, moment))).await?;
        let (items, data): (Vec<_>, Vec<_>) = rest.into_iter().flatten().unzip();
        self.load(items, data.concat().into()).await
    }
}

impl<K: WithRows> Everything<K> {
    async fn catch_up(&self, source: &Source, to: Moment) -> Result<()> {
        if to == Moment::NOW {
            Box::pin(source.catch_up(self)).await?;
        }
        breathe().await;
        source.check_exists()
    }
}

impl<K: WithRows> Copier for Everything<K> {
    const KIND: Kind = K::KIND;
    const METHOD: u16 = K::METHOD;
    /// Blocks, and the keys of rows.
    type Changes = (Vec<Changed>, Vec<Bytes>);

    async fn begin(client: &Client, copy: &Target) -> Result<Self> {
        Ok(Self(Loader(crate::attach(client, copy).await?), PhantomData))
    }

    async fn copy_moment(&self, source: &Source, from: Option<Moment>, to: Moment) -> Result<()> {
        let Source { store, dataset, transfer } = source;
        if to == Moment::NOW {
            transfer.watch();
        }
        let mut survey = Survey::of(*dataset);
        while let Some(mut changes) = store.next_differences(&mut survey, from, to).await? {
            changes.reverse();
            loop {
                self.0.copy_batch(source, take_batch(&mut changes), to).await?;
                self.catch_up(source, to).await?;
                if changes.is_empty() {
                    break;
                }
            }
        }
        let mut next = Some(Vec::new());
        while let Some(start) = next {
            let old = match from {
                Some(from) => store.scan(*dataset, &start[..]..END, from, BATCH_ROWS).await?,
                None => Scanned::default(),
            };
            let changes;
            (changes, next) = compare(old, store.scan(*dataset, &start[..]..END, to, BATCH_ROWS).await?);
            self.0.load_rows(changes).await?;
            self.catch_up(source, to).await?;
        }
        self.0.load_count(source, to).await
    }

    fn take_changes(&self, source: &Source) -> Self::Changes {
        (source.transfer.take_changes(), source.transfer.take_rows())
    }

    fn is_much((blocks, rows): &Self::Changes) -> bool {
        is_much(blocks) || rows.len() > 2 * BATCH_ROWS
    }

    async fn copy_changes(&self, source: &Source, (mut blocks, keys): Self::Changes) -> Result<()> {
        if blocks.is_empty() && keys.is_empty() {
            return Ok(());
        }
        blocks.reverse();
        while !blocks.is_empty() {
            self.0.copy_batch(source, take_batch(&mut blocks), Moment::NOW).await?;
        }
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for keys in keys.chunks(READ_ROWS) {
            let values =
                try_join_all(keys.iter().map(|key| source.store.get(source.dataset, key, Moment::NOW)))
                    .await?;
            bytes += values.iter().flatten().map(Bytes::len).sum::<usize>();
            rows.extend(keys.iter().cloned().zip(values));
            if bytes >= LOAD_BYTES || rows.len() >= BATCH_ROWS {
                self.0.load_rows(std::mem::take(&mut rows)).await?;
                bytes = 0;
            }
        }
        self.0.load_rows(rows).await?;
        // The count never changes without a row.
        self.0.load_count(source, Moment::NOW).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scanned(rows: &[(&'static str, &'static str)], next: Option<&str>) -> Scanned {
        let rows = rows.iter().map(|(key, value)| (Bytes::from(*key), Bytes::from(*value))).collect();
        Scanned { rows, next: next.map(Vec::from) }
    }

    #[test]
    fn scans_are_compared_as_far_as_the_shorter_goes() {
        let old = scanned(&[("a", "1"), ("b", "1"), ("c", "1"), ("x", "1")], None);
        let (changes, next) = compare(old, scanned(&[("a", "1"), ("b", "2"), ("d", "1")], Some("e")));
        let expected = [("b", Some("2")), ("c", None), ("d", Some("1"))];
        assert_eq!(changes, expected.map(|(key, value)| (Bytes::from(key), value.map(Bytes::from))).into());
        assert_eq!(next, Some(b"e".to_vec()));
    }
}
