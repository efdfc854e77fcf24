//! Makes a stream's frames at the owner. Nothing is kept between two of them, so any owner can go on.

use super::Span;
use super::desk::Desk;
use crate::attributes::{Attributes, Kind};
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use varve_client::Operation;
use varve_io::{Result, error};
use varve_rpc::Attached;
use varve_store::{Count, DatasetId, Key, Moment, Store};
use varve_stream::{Batch, Extent, Frame, Header, Position, Row};

/// A batch takes the owner's core for about a millisecond.
const BATCH_BLOCKS: u64 = 256;
const BATCH_EXTENTS: usize = 1024;
const BATCH_ROWS: usize = 2048;
const BATCH_ROW_BYTES: usize = 1 << 20;
/// Each may take 1 MiB, though few take more than 1 KiB.
const ROWS_AT_ONCE: usize = 16;
const BEYOND_ROWS: &[u8] = &[u8::MAX];

#[derive(Clone, Serialize, Deserialize)]
pub struct Introduce(pub Span);

impl Operation for Introduce {
    const METHOD: u16 = 454;
    const REPEATABLE: bool = true;
    type Reply = Vec<u8>;

    async fn run(self, store: &Store) -> Result<Vec<u8>> {
        let Span { dataset, base, stamp } = self.0;
        let desk = Desk::open(store, &dataset)?;
        let Count { items, bytes: item_bytes } = store.count(desk.dataset.id(), desk.moment(stamp)?);
        base.map(|base| desk.moment(base)).transpose()?;
        let snapshot = desk.find(stamp).expect("it has a moment");
        let Attributes { created_unix, size_bytes, .. } = Attributes::read(&snapshot.attributes)?;
        let Attributes { kind, traits, settings, .. } = desk.attributes.clone();
        let header = Header {
            kind,
            dataset,
            snapshot: snapshot.name.clone(),
            stamp,
            base,
            base_name: base
                .and_then(|base| desk.find(base))
                .map(|base| base.name.clone())
                .unwrap_or_default(),
            created_unix,
            size_bytes,
            items,
            item_bytes,
            traits,
            // The others' are exports and their secrets, which are each site's own.
            settings: if desk.attributes.kind() == Kind::Bucket { settings } else { vec![] },
        };
        Ok(Frame::Header(header).encode().into())
    }
}

/// The batch at a position. It replies with the frame, and the position after it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Export(pub Span, pub String);

impl Operation for Export {
    const METHOD: u16 = 455;
    const REPEATABLE: bool = true;
    type Reply = (Attached, String);

    fn reply_bytes(&self) -> usize {
        BATCH_ROW_BYTES
    }

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let (Span { dataset, base, stamp }, start) = (self.0, self.1.parse::<Position>()?);
        let look = || {
            let desk = Desk::open(store, &dataset)?;
            Ok((desk.dataset.id(), base.map(|base| desk.moment(base)).transpose()?, desk.moment(stamp)?))
        };
        let (id, from, to) = look()?;
        let stream = Header { stamp, base, ..Header::default() }.id();
        let batch = Batch { stream, start, end: Position::End, extents: vec![], rows: vec![] };
        let batch = Box::pin(Reading { store, id, from, to, batch }.fill()).await;
        // A snapshot that is still there has lost nothing.
        if look() != Ok((id, from, to)) {
            return Err(look()
                .err()
                .unwrap_or_else(|| error!(Unavailable, "{dataset} has changed meanwhile")));
        }
        let batch = batch?;
        let end = batch.end.to_string();
        Ok((Frame::Batch(batch).encode().into(), end))
    }
}

struct Reading<'a> {
    store: &'a Store,
    id: DatasetId,
    from: Option<Moment>,
    to: Moment,
    batch: Batch,
}

fn position(key: Key) -> Position {
    Position::Block { object: key.object(), block: key.block() }
}

impl Reading<'_> {
    async fn fill(mut self) -> Result<Batch> {
        self.batch.end = match self.batch.start.clone() {
            Position::Block { object, block } => {
                let end = self.list_extents(Key::new(self.id, object, block)).await?;
                end.map_or(Position::Row(vec![]), position)
            }
            Position::Row(start) => self.read_rows(&start).await?.map_or(Position::End, Position::Row),
            Position::End => Position::End,
        };
        Ok(self.batch)
    }

    async fn list_extents(&mut self, start: Key) -> Result<Option<Key>> {
        let (ranges, mut next) = self.store.changed_blocks(start, self.from, self.to).await?;
        let (mut found, mut left_blocks) = (Vec::new(), BATCH_BLOCKS);
        'full: for mut range in ranges {
            while !range.is_empty() {
                for stretch in
                    self.store.map(range.start, range.end.block() - range.start.block(), self.to).await?
                {
                    let blocks = if stretch.hole { stretch.blocks } else { stretch.blocks.min(left_blocks) };
                    // A full stream starts from nothing but holes.
                    found.extend((!stretch.hole || self.from.is_some()).then_some((
                        range.start,
                        blocks,
                        stretch.hole,
                    )));
                    range.start = range.start.plus(blocks);
                    left_blocks -= if stretch.hole { 0 } else { blocks };
                    if left_blocks == 0 || found.len() >= BATCH_EXTENTS {
                        next = Some(range.start);
                        break 'full;
                    }
                }
            }
        }
        let read = async |(key, blocks, is_hole): (Key, u64, bool)| {
            let data = if is_hole { vec![] } else { self.store.read(key, blocks, self.to).await?.concat() };
            Ok::<_, varve_io::Error>(Extent {
                object: key.object(),
                block: key.block(),
                blocks,
                data: data.into(),
            })
        };
        self.batch.extents = try_join_all(found.into_iter().map(read)).await?;
        Ok(next)
    }

    async fn read_rows(&mut self, start: &[u8]) -> Result<Option<Vec<u8>>> {
        let Some(from) = self.from else {
            let scanned = self.store.scan(self.id, start..BEYOND_ROWS, self.to, BATCH_ROWS).await?;
            self.batch
                .rows
                .extend(scanned.rows.into_iter().map(|(key, value)| Row { key, value: Some(value) }));
            return Ok(scanned.next);
        };
        let ((keys, next), mut bytes) = (self.store.changed_rows(self.id, start, from, self.to).await?, 0);
        for keys in keys.chunks(ROWS_AT_ONCE) {
            let values = try_join_all(keys.iter().map(|key| self.store.get(self.id, key, self.to))).await?;
            for (key, value) in keys.iter().cloned().zip(values) {
                if bytes >= BATCH_ROW_BYTES || self.batch.rows.len() >= BATCH_ROWS {
                    return Ok(Some(key.into()));
                }
                bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
                self.batch.rows.push(Row { key, value });
            }
        }
        Ok(next)
    }
}
