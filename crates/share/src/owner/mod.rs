//! What runs where a share's store is owned.

mod data;
mod draft;
mod holders;
mod live;
mod names;
mod place;
mod reading;
mod receipts;
mod rights;
mod snapshots;
mod tend;
pub(crate) mod whole;

pub(crate) use data::combine;
pub use place::place_of;
pub use tend::tend;

use crate::call::{Answer, Call, Request};
use crate::fault::{Fault, Outcome};
use crate::file::{Attr, Changed, Created, Renamed};
use place::Place;
use serde::{Deserialize, Serialize};
use varve_client::{Client, Operation};
use varve_dataset::Kind;
use varve_dataset::moving::{Everything, WithRows};
use varve_io::Result;
use varve_rpc::{Attached, Lane, Server};
use varve_store::{BLOCK_BYTES, Found, Placed, SessionId, Store, Transaction};

pub(crate) struct Moves;

impl WithRows for Moves {
    const KIND: Kind = Kind::Share;
    const METHOD: u16 = 620;
}

/// Lets other nodes run a share's operations on the client's core.
pub fn serve(server: &mut Server, client: &Client) {
    client.answer::<Ask<false>>(server);
    client.answer::<Ask<true>>(server);
    client.answer::<Read>(server);
    client.answer::<Write>(server);
    client.answer::<whole::Describe>(server);
    client.answer::<whole::Configure>(server);
    varve_dataset::moving::serve::<Everything<Moves>>(server, client);
}

/// With how many changes the share has had, or zero.
pub(crate) type Counted<T> = (u64, Outcome<T>);

fn counted<T>(at: Option<&Place<'_>>, outcome: Outcome<T>) -> Result<Counted<T>> {
    match outcome {
        // The session must hear of it, as it may have to be resumed.
        Err(Fault::Storage(error)) => Err(error),
        outcome => Ok((at.map_or(0, |at| at.live.decided.borrow().receipts.clock), outcome)),
    }
}

/// Runs `$work` with `$at` as the request's place.
macro_rules! at_place {
    ($operation:ident, $store:ident, $at:ident => $work:expr) => {
        match Place::new($store, $operation.session, $operation.request).await {
            Ok(place) => {
                let $at = &mut { place };
                let outcome = $work;
                counted(Some(&*$at), outcome)
            }
            Err(fault) => counted(None, Err(fault)),
        }
    };
}

/// A call that `WAITS` for room goes by the lane of writes, where it holds up no reader or delete.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ask<const WAITS: bool> {
    pub session: SessionId,
    pub request: Request,
    pub call: Call,
}

impl<const WAITS: bool> Ask<WAITS> {
    pub fn new(session: SessionId, (request, call): (Request, Call)) -> Self {
        Self { session, request, call }
    }
}

impl<const WAITS: bool> Operation for Ask<WAITS> {
    const METHOD: u16 = 600 + WAITS as u16;
    const LANE: Lane = if WAITS { Lane::Write } else { Lane::Store };
    type Reply = Counted<Answer>;

    fn reply_bytes(&self) -> usize {
        if let Call::List { most, .. } = self.call { most.min(1024) as usize * 400 } else { 0 }
    }

    fn run(self, store: &Store) -> impl Future<Output = Result<Self::Reply>> {
        ask(Ask::<false> { session: self.session, request: self.request, call: self.call }, store)
    }
}

async fn ask(ask: Ask<false>, store: &Store) -> Result<Counted<Answer>> {
    at_place!(ask, store, at => at.answer(ask.call).await)
}

impl Place<'_> {
    async fn answer(&mut self, call: Call) -> Outcome<Answer> {
        self.once = self.once.filter(|_| call.is_change());
        let changed = |changed: Changed| Answer::Changed(changed.into());
        // Boxed, so that no call pays for the size of the others' futures.
        Ok(match call {
            Call::Stat => Answer::Attr(self.inode(self.file).await?.attr(self.file)),
            Call::Access => self.access().await?,
            Call::LookUp { name } => Answer::Found(Box::pin(self.look_up(&name)).await?.into()),
            Call::List { after, most, with_attrs } => {
                Answer::Listing(Box::pin(self.list(after, most, with_attrs)).await?.into())
            }
            Call::ReadLink => Answer::Bytes(self.read_link().await?),
            Call::Seek { offset, hole } => Answer::Offset(Box::pin(self.seek(offset, hole)).await?),
            Call::Space => Answer::Space(self.space()),
            Call::GetXattr { name } => Answer::Bytes(Box::pin(self.get_xattr(&name)).await?),
            Call::ListXattrs => Answer::Names(Box::pin(self.list_xattrs()).await?),
            Call::TestLock(lock) => Answer::Conflict(self.test_lock(lock).await?),
            Call::Locks(holder) => Answer::Locks(self.locks(holder).await?),
            Call::Open(holder) => Answer::Attr(self.open(holder).await?),
            Call::Close(holder) => self.close(holder).await.map(|()| Answer::Done)?,
            Call::Renew(renewal) => Answer::Standing(Box::pin(self.renew(renewal)).await?),
            Call::Leave(holder) => Box::pin(self.leave(holder, false)).await.map(|()| Answer::Done)?,
            Call::Lock { lock, wait } => Answer::Conflict(Box::pin(self.lock(lock, wait)).await?),
            Call::Edit(edit) => changed(Box::pin(self.edit(edit)).await?),
            Call::Allocate { offset, length, zero, grow } => {
                changed(Box::pin(self.allocate(offset, length, zero, grow)).await?)
            }
            Call::Copy { offset, from, from_offset, length } => {
                let (changed, bytes) = Box::pin(self.copy(offset, (from, from_offset), length)).await?;
                Answer::Copied(changed.into(), bytes)
            }
            call => Box::pin(self.change_rows(call)).await?,
        })
    }

    /// Those that change no blocks.
    async fn change_rows(&self, call: Call) -> Outcome<Answer> {
        self.check_writable()?;
        let _moves = self.hold_moves().await;
        if let Some(result) = self.earlier((0, 0))? {
            return Box::pin(self.repeat(call, result)).await;
        }
        let transaction = match call {
            Call::Remove { .. } => Transaction::default().freeing_space(),
            // Clients rename a file in order to delete it.
            Call::Rename { .. } | Call::SetXattr { value: None, .. } => Transaction::default().trimming(),
            _ => Transaction::default(),
        };
        let mut draft = match call {
            Call::SetXattr { .. } => self.heavy_draft(transaction, &self.live.xattr_changes).await?,
            _ => self.draft(transaction, (0, 0)).await?,
        };
        if let Some(result) = self.earlier((0, 0))? {
            drop(draft);
            return Box::pin(self.repeat(call, result)).await;
        }
        let (created, changed) =
            (|one: Created| Answer::Created(one.into()), |one: Changed| Answer::Changed(one.into()));
        let outcome = match call {
            Call::Create { name, new } => draft.create(&name, &new).await.map(created),
            Call::Link { inode, name } => draft.link(inode, &name).await.map(created),
            Call::Remove { name, directory } => draft.remove(&name, directory).await.map(changed),
            Call::SetXattr { name, value, mode } => draft.set_xattr(name, value, mode).await.map(changed),
            Call::Rename { name, to, to_name, how } => {
                draft.rename(&name, (to, &to_name), how).await.map(|renamed| Answer::Renamed(renamed.into()))
            }
            _ => unreachable!("the others have been answered"),
        };
        draft.finish(outcome).await
    }

    /// The answer to a change that has taken effect before, from the files as they are now.
    async fn repeat(&self, call: Call, result: u64) -> Outcome<Answer> {
        self.settle().await?;
        let directory = self.unchanged(self.file.inode).await?;
        if let Call::Create { new, .. } = &call {
            new.open.map_or(Ok(()), |holder| self.note_open(holder, result))?;
        }
        Ok(match call {
            Call::Create { .. } | Call::Link { .. } => Answer::Created(
                Created { file: self.attr_or_ghost(result).await?, is_new: true, directory }.into(),
            ),
            Call::Rename { to, .. } => {
                Answer::Renamed(Renamed { from: directory, to: self.unchanged(to).await? }.into())
            }
            _ => Answer::Changed(directory.into()),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Read {
    pub session: SessionId,
    pub request: Request,
    pub offset: u64,
    pub length: u32,
    pub may_locate: bool,
}

impl Operation for Read {
    const METHOD: u16 = 602;
    type Reply = Counted<(Attr, u64, Found)>;

    fn reply_bytes(&self) -> usize {
        Found::most_bytes(u64::from(self.length) / BLOCK_BYTES as u64 + 2, self.may_locate)
    }

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        at_place!(self, store, at => at.read(self.offset, self.length, self.may_locate).await)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Content {
    Bytes(Attached),
    Placed(Placed),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Write {
    pub session: SessionId,
    pub request: Request,
    pub offset: u64,
    pub content: Content,
}

impl Operation for Write {
    const METHOD: u16 = 603;
    const LANE: Lane = Lane::Write;
    type Reply = Counted<Changed>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        at_place!(self, store, at => match self.content {
            Content::Bytes(data) => Box::pin(at.write(self.offset, data.into_bytes())).await,
            Content::Placed(placed) => Box::pin(at.write_placed(self.offset, placed)).await,
        })
    }
}
