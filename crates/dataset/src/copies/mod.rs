//! Copies in other clusters: streams of snapshots, and the two ends of a mirror.
//!
//! A stream is written straight into its dataset, which is [`Held`] meanwhile. One transaction then takes
//! the snapshot, and one rollback undoes it all. A mirror's replica is held for good.
//!
//! Invariant: nothing but a stream changes the contents of a held dataset, and no client sees its present.

mod desk;
mod export;
mod mirror;
mod receive;
mod state;

pub(crate) use export::{Export, Introduce};
pub use mirror::{Turn, check_pace};
pub(crate) use receive::Load;
pub use state::{Held, Import, Mirror, News, Partial, Role, Stamped, Standing, held_back, note};
pub(crate) use state::{check_change, stand_in};

use crate::directory::STORES_AT_ONCE;
use crate::moving::{by_name, is_arriving};
use bytes::Bytes;
use desk::Desk;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use varve_client::{Client, Operation};
use varve_cluster::StoreId;
use varve_io::Result;
use varve_store::Store;
use varve_stream::Position;

/// A pack ends with the frame that takes it to this size, or with this many frames.
const PACK_BYTES: usize = 4 << 20;
const PACK_FRAMES: usize = 16;
pub const MOST_PACK_BYTES: usize = PACK_BYTES + varve_stream::MOST_FRAME_BYTES;

/// The link of the mirror on whose behalf a stream is received.
pub type Link = Option<u64>;

#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    Look,
    Note(News),
    /// Asks for a round of the mirror.
    Poke,
    /// Starts to receive the stream with this header frame, or goes on with it.
    Begin {
        header: Vec<u8>,
        link: Link,
        force: bool,
        attempt: u64,
    },
    /// Takes its snapshot. With `hold`, more streams are to follow.
    Finish {
        header: Vec<u8>,
        link: Link,
        hold: bool,
    },
    /// Leaves the dataset as it was before the stream, or deletes it if it was not there. Given an
    /// attempt, only while no other has taken the stream over.
    Abort {
        attempt: Option<u64>,
    },
    Mirror(Turn),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Alter(String, Step);

impl Operation for Alter {
    const METHOD: u16 = 452;
    type Reply = Standing;

    async fn run(self, store: &Store) -> Result<Standing> {
        let Self(name, step) = self;
        if matches!(
            step,
            Step::Begin { force: false, .. }
                | Step::Mirror(Turn::Yield { force: false } | Turn::Rejoin { force: false, .. })
        ) {
            store.await_sessions().await;
        }
        // That may read much of the index, so the catalog is not held for it.
        let step = match step {
            Step::Mirror(Turn::Mark { link }) if Desk::open(store, &name)?.is_unchanged(link).await? => {
                Step::Look
            }
            step => step,
        };
        let _catalog = match step {
            Step::Look | Step::Note(_) | Step::Poke => None,
            _ => Some(store.lock_catalog().await),
        };
        let mut desk = Desk::open(store, &name)?;
        match step {
            Step::Look => {}
            Step::Note(news) => {
                note(store, desk.dataset.id(), |old| *old = News { asked: old.asked, ..news })
            }
            Step::Poke => {
                note(store, desk.dataset.id(), |news| news.asked = news.asked.max(news.answered) + 1)
            }
            Step::Begin { header, link, force, attempt } => desk.begin(&header, link, force, attempt).await?,
            Step::Finish { header, link, hold } => desk.finish(&header, link, hold)?,
            Step::Abort { attempt } => desk.abort(attempt)?,
            Step::Mirror(turn) => desk.turn(turn).await?,
        }
        Standing::of(store, &*desk.close().await?, true)
    }
}

/// The datasets that are held, mirrored or being imported, without their snapshots.
#[derive(Clone, Serialize, Deserialize)]
pub struct Survey;

impl Operation for Survey {
    const METHOD: u16 = 453;
    const REPEATABLE: bool = true;
    const PATIENCE: Duration = Duration::ZERO;
    type Reply = Vec<Standing>;

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        store.check()?;
        let (catalog, mut all) = (store.catalog(), Vec::new());
        for dataset in catalog.all().filter(|dataset| !is_arriving(dataset)) {
            let found = crate::Attributes::read(&dataset.attributes)?;
            if found.departed.is_none()
                && (found.held.is_some() || found.mirror.is_some() || found.import.is_some())
            {
                all.push(Standing::of(store, dataset, false)?);
            }
        }
        Ok(all)
    }
}

async fn call<O: Operation>(client: &Client, name: &str, operation: O) -> Result<O::Reply> {
    by_name(client, None, name, async |store| client.call(store, operation.clone()).await).await
}

/// Returns how the dataset stands afterwards, or last stood.
pub async fn alter(client: &Client, name: &str, step: Step) -> Result<Standing> {
    let may_delete = matches!(step, Step::Abort { .. } | Step::Mirror(Turn::End));
    let standing = call(client, name, Alter(name.to_owned(), step)).await?;
    if may_delete && let Ok(Some(store)) = client.look_up(name).await {
        client.release_name(name, store).await;
    }
    Ok(standing)
}

/// In order of name. It leaves out the stores that are offline.
pub async fn survey(client: &Client, stores: Vec<StoreId>) -> Vec<Standing> {
    let ask = async |store| client.call(store, Survey).await.unwrap_or_default();
    let mut all = stream::iter(stores).map(ask).buffered(STORES_AT_ONCE).concat().await;
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

/// A stream, by the stamps of its snapshots.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    pub dataset: String,
    pub base: Option<u64>,
    pub stamp: u64,
}

/// The stream's first frame.
pub async fn header(client: &Client, span: &Span) -> Result<Bytes> {
    call(client, &span.dataset, Introduce(span.clone())).await.map(Bytes::from)
}

/// The stream's next frames, end to end, and the position after them.
pub async fn pack(client: &Client, span: &Span, mut position: Position) -> Result<(Bytes, Position)> {
    let mut pack = Vec::new();
    for _ in 0..PACK_FRAMES {
        let (frame, next) = call(client, &span.dataset, Export(span.clone(), position.to_string())).await?;
        frame.0.iter().for_each(|part| pack.extend_from_slice(part));
        position = next.parse()?;
        if position == Position::End || pack.len() >= PACK_BYTES {
            break;
        }
    }
    Ok((pack.into(), position))
}

/// Applies frames to the dataset that is receiving their stream. Twice does no harm.
pub async fn load(client: &Client, name: &str, link: Link, pack: Bytes) -> Result<()> {
    for frame in varve_stream::split_frames(pack)? {
        call(client, name, Load { name: name.to_owned(), link, frame: frame.into() }).await?;
    }
    Ok(())
}
