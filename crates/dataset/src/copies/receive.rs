//! Takes a stream in, at the owner.
//!
//! Invariant: the position on record is raised only after all before it is durable, and every step holds
//! the catalog. So a batch that was held up cannot land in another stream, or after a promotion.

use super::Link;
use super::desk::{Desk, Drift};
use super::state::{Held, Partial, Role, held_back};
use crate::attributes::Kind;
use crate::manage::{self, check_not_moving};
use crate::rules::{check_name, check_size};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use varve_client::Operation;
use varve_io::{Result, error, fail};
use varve_rpc::{Attached, Lane};
use varve_store::{BLOCK_BYTES, Count, Key, MAX_KEY_BYTES, MAX_VALUE_BYTES, Moment, Store, Transaction};
use varve_stream::{Batch, Extent, Frame, Header, Position, Row};

/// A bucket's settings may take 512 KiB.
const MOST_SETTINGS_BYTES: usize = 513 << 10;
const MOST_TRAITS_BYTES: usize = 1 << 10;
const TRANSACTION_ROWS: usize = 64;
const SMALL_ROW_BYTES: usize = 1024;
/// No count comes near it, and sums of such cannot overflow.
const MOST_COUNT: i64 = 1 << 61;

impl Desk<'_> {
    fn check_link(&self, link: Link) -> Result<()> {
        let this = &self.dataset.name;
        match (&self.attributes.mirror, link) {
            (None, None) => Ok(()),
            (Some(mirror), Some(link)) if mirror.link == link && mirror.role() == Role::Replica => Ok(()),
            (_, Some(_)) => fail!(Conflict, "{this} is not the mirror's replica any more"),
            (_, None) => fail!(
                Conflict,
                "{this} is mirrored, and takes no other stream; see `varve mirror show {this}`"
            ),
        }
    }

    fn partial(&mut self) -> Result<&mut Partial> {
        let partial = self.attributes.held.as_mut().and_then(|held| held.partial.as_mut());
        partial
            .ok_or_else(|| error!(Conflict, "{} is not receiving a stream, or no longer", self.dataset.name))
    }

    fn check_header(&self, frame: &[u8]) -> Result<Header> {
        let (header, this, kind) =
            (Frame::decode(frame)?.header()?, &self.dataset.name, self.attributes.kind());
        if header.kind != self.attributes.kind {
            fail!(Conflict, "{this} is a {kind}, and the stream is not of one");
        }
        check_name("snapshot", &header.snapshot)?;
        header.base.map(|_| check_name("snapshot", &header.base_name)).transpose()?;
        (kind == Kind::Volume).then(|| check_size(header.size_bytes)).transpose()?;
        let is_long = header.settings.len() > MOST_SETTINGS_BYTES || header.traits.len() > MOST_TRAITS_BYTES;
        if is_long
            || header.stamp == 0
            || [header.items, header.item_bytes].iter().any(|count| !(0..MOST_COUNT).contains(count))
        {
            fail!(Invalid, "the stream is damaged: its header is malformed");
        }
        Ok(header)
    }

    pub(super) async fn begin(&mut self, frame: &[u8], link: Link, force: bool, attempt: u64) -> Result<()> {
        let (header, this) = (self.check_header(frame)?, self.dataset.name.clone());
        self.check_link(link)?;
        let old = self.attributes.held.as_deref().cloned();
        match old.as_ref().and_then(|held| held.partial.as_ref()) {
            Some(partial) if partial.stream == header.id() => {
                self.attributes.held = old.map(|held| Held { attempt, ..held }.into());
                return Ok(());
            }
            Some(_) if link.is_none() => return Err(held_back(&this, &self.attributes)),
            _ => {}
        }
        if header.base.is_none() && old.as_ref().is_none_or(|held| !held.is_new || held.shown.is_some()) {
            fail!(
                Conflict,
                "{this} exists; receive a full stream under a new name, or send an increment with --from"
            );
        } else if let Some(found) = self.find(header.stamp) {
            fail!(Conflict, "{this} has that snapshot already, as {this}@{}", found.name);
        } else if link.is_none() && self.dataset.snapshot(&header.snapshot).is_some() {
            fail!(Conflict, "{this} has another snapshot named {}; delete that first", header.snapshot);
        } else if header.base.is_some_and(|base| self.find(base).is_none()) {
            fail!(
                Conflict,
                "{this} lacks the snapshot {} that the stream starts from; receive that first",
                header.base_name
            );
        }
        let (mut held, is_at_base) = match (old, header.base) {
            (Some(held), base) => {
                (held.clone(), base.is_some() && held.shown == base && held.partial.is_none())
            }
            (None, base) => {
                self.hold(base.expect("a full stream has been refused"), &header.base_name, force).await?
            }
        };
        if !is_at_base {
            self.roll_back(header.base)?;
        }
        held.partial =
            Some(Partial { stream: header.id(), position: Position::START.to_string(), data_bytes: 0 });
        self.attributes.held = Some(Held { attempt, ..held }.into());
        Ok(())
    }

    /// Takes a dataset from its writers. Also returns whether it needs no rollback to the base. After
    /// `force` it does: that keeps its clients from resuming at a later owner.
    async fn hold(&mut self, base: u64, base_name: &str, force: bool) -> Result<(Held, bool)> {
        self.stop_writers(force).await?;
        let drift = self.drift(base).await?;
        if drift == Drift::Contents && !force {
            let this = &self.dataset.name;
            fail!(
                Conflict,
                "{this} has been changed since {base_name}; --force keeps that in a snapshot, and goes on"
            );
        }
        let undo = (drift > Drift::None).then(|| self.snapshot("diverged-")).transpose()?;
        let keeps_undo = undo.map(|_| drift == Drift::Contents);
        Ok((Held { shown: undo.or(Some(base)), keeps_undo, ..Held::default() }, undo.is_none() && !force))
    }

    pub(super) fn finish(&mut self, frame: &[u8], link: Link, hold: bool) -> Result<()> {
        let Header {
            stamp,
            created_unix,
            size_bytes,
            items,
            item_bytes,
            traits,
            settings,
            snapshot,
            base,
            ..
        } = self.check_header(frame)?;
        self.check_link(link)?;
        let partial = self.partial()?;
        if partial.stream != (Header { stamp, base, ..Header::default() }).id()
            || partial.position != Position::End.to_string()
        {
            fail!(Invalid, "the stream is cut short: it ends at {}", partial.position);
        }
        let (old, has) = (
            *self.attributes.held.take().expect("it has a partial"),
            self.store.count(self.dataset.id(), Moment::NOW),
        );
        self.count = Some(Count { items: items - has.items, bytes: item_bytes - has.bytes });
        let attributes = &mut self.attributes;
        (attributes.size_bytes, attributes.traits, attributes.revision) =
            (size_bytes, traits, attributes.revision + 1);
        if attributes.kind() == Kind::Bucket {
            attributes.settings = settings;
        }
        if let Some(mirror) = &mut attributes.mirror {
            mirror.common = Some(stamp);
        }
        let name = match self.dataset.snapshot(&snapshot) {
            Some(_) => format!("{snapshot:.100}-{:08x}", stamp as u32),
            None => snapshot,
        };
        self.actions.push(manage::snapshot(
            self.store,
            &self.dataset,
            attributes,
            (name, created_unix),
            Some(stamp),
        )?);
        if let Some(undo) = old.shown.filter(|_| old.keeps_undo == Some(false)) {
            self.drop_snapshot(self.moment(undo)?)?;
        }
        let is_new = old.is_new && link.is_none();
        self.show((link.is_some() || hold && is_new).then(|| Held {
            shown: Some(stamp),
            is_new,
            attempt: old.attempt,
            ..Held::default()
        }))
    }

    pub(super) fn abort(&mut self, attempt: Option<u64>) -> Result<()> {
        self.check_link(None)?;
        let this = &self.dataset.name;
        let held = self
            .attributes
            .held
            .clone()
            .ok_or_else(|| error!(Conflict, "{this} is not receiving a stream"))?;
        if attempt.is_some_and(|attempt| attempt != held.attempt) {
            fail!(Conflict, "another command is receiving {this} now");
        } else if held.is_new {
            return self.delete();
        }
        self.undo_partial()?;
        if let Some(undo) = held.shown.filter(|_| held.keeps_undo.is_some()) {
            self.drop_snapshot(self.moment(undo)?)?;
        }
        self.show(None)
    }

    fn transactions(&self, Batch { extents, rows, .. }: Batch) -> Result<Vec<Transaction>> {
        let (id, most_blocks, new, mut all) =
            (self.dataset.id(), self.store.transaction_blocks(), Transaction::default, Vec::new());
        for Extent { object, block, blocks, data } in extents {
            let key = Key::new(id, object, block);
            all.extend(data.is_empty().then(|| new().zero(key, blocks).trimming()));
            for (part, skip) in data.chunks(most_blocks * BLOCK_BYTES).zip((0..).step_by(most_blocks)) {
                all.push(new().write(key.plus(skip), data.slice_ref(part)));
            }
        }
        let bytes = |row: &Row| row.key.len() + row.value.as_ref().map_or(0, |value| value.len());
        let fits =
            |row: &Row| row.key.len() <= MAX_KEY_BYTES && bytes(row) - row.key.len() <= MAX_VALUE_BYTES;
        if !rows.iter().all(fits) {
            fail!(Invalid, "the stream is damaged: a row is too long");
        }
        for alike in rows.chunk_by(|a, b| bytes(a).max(bytes(b)) <= SMALL_ROW_BYTES) {
            // Copies, as a slice would hold on to its whole frame until the next checkpoint.
            let add = |all: Transaction, row: &Row| {
                all.row(id, &row.key, row.value.as_ref().map(|value| value.to_vec().into()))
            };
            all.extend(alike.chunks(TRANSACTION_ROWS).map(|rows| rows.iter().fold(new(), add)));
        }
        Ok(all)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub name: String,
    pub link: Link,
    pub frame: Attached,
}

impl Operation for Load {
    const METHOD: u16 = 456;
    const REPEATABLE: bool = true;
    const LANE: Lane = Lane::Write;
    type Reply = ();

    async fn run(self, store: &Store) -> Result<()> {
        let batch = Frame::decode(&self.frame.into_bytes())?.batch()?;
        // In a pool that is short of room, the wait is best done before the catalog is held.
        if let Some(extent) = batch.extents.iter().find(|extent| !extent.data.is_empty()) {
            store
                .admit(&Transaction::default().write(Key::default(), extent.data.slice(..BLOCK_BYTES)))
                .await?;
        }
        let _catalog = store.lock_catalog().await;
        let mut desk = Desk::open(store, &self.name)?;
        desk.check_link(self.link)?;
        check_not_moving(store, &desk.dataset)?;
        let partial = desk.partial()?;
        if !batch.continues(partial.stream, &partial.position.parse()?)? {
            return Ok(());
        }
        (partial.position, partial.data_bytes) =
            (batch.end.to_string(), partial.data_bytes + batch.data_bytes());
        let commits =
            desk.transactions(batch)?.into_iter().map(|transaction| store.commit(transaction, None));
        join_all(commits).await.into_iter().collect::<Result<()>>()?;
        desk.close().await.map(drop)
    }
}
