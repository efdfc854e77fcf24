//! Begins imports of volumes, and lets their owners read the sources.
//!
//! A path or a URL means something only on the node that was given it, so that node does all the reading.

use crate::api::Node;
use crate::control::Control;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use varve_client::Client;
use varve_cluster::{Flash, NodeId};
use varve_dataset::copies::Import;
use varve_dataset::{DatasetInfo, Kind, check_name};
use varve_image::{Images, Likeness};
use varve_io::{Error, ErrorKind, LocalFuture, Result, fail};
use varve_pool::Reach;
use varve_rpc::{Attached, Lane, Request, Server};
use varve_store::Store;
use varve_volume::import::{self, Sources};

const DEFAULT_BYTES_PER_SECOND: u64 = 100 << 20;

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewImport {
    pub name: String,
    /// An absolute path or an NBD URL, as this node reaches it.
    pub source: String,
    pub pool: Option<String>,
    pub tenant: Option<String>,
    /// Of the copy that runs behind. Zero is no limit.
    pub bytes_per_second: Option<u64>,
    /// Takes the bytes as they are, even if they look like an image in another format.
    #[serde(default)]
    pub raw: bool,
}

#[derive(Clone, Serialize, Deserialize)]
enum Want {
    Read(Range<u64>),
    SeekData(u64),
    Release,
}

#[derive(Serialize, Deserialize)]
struct AskSource(Import, Want);

impl Request for AskSource {
    const METHOD: u16 = 320;
    /// A store's requests wait for it.
    const LANE: Lane = Lane::Drive;
    /// Data, or an offset.
    type Reply = Result<(Attached, u64)>;

    fn reply_bytes(&self) -> usize {
        if let Want::Read(bytes) = &self.1 { bytes.end.saturating_sub(bytes.start) as usize } else { 0 }
    }
}

impl AskSource {
    async fn run(self, images: &Images) -> <Self as Request>::Reply {
        let Self(Import { source, size_bytes, digest, modified, .. }, want) = self;
        let likeness = Likeness { size_bytes, digest, modified };
        Ok(match want {
            Want::Read(bytes) => (images.read(&source, likeness, bytes).await?.into(), 0),
            Want::SeekData(offset_bytes) => {
                (Bytes::new().into(), images.seek_data(&source, likeness, offset_bytes).await?)
            }
            Want::Release => {
                images.release(&source);
                (Bytes::new().into(), 0)
            }
        })
    }
}

pub fn serve(server: &mut Server, images: &Arc<Images>) {
    let images = images.clone();
    server.answer(move |ask: AskSource| {
        let images = images.clone();
        async move { ask.run(&images).await }
    });
}

struct Reader {
    reach: Reach,
    images: Arc<Images>,
    /// A source that hangs then holds little of the lane that it shares with the drives.
    turns: Rc<tokio::sync::Semaphore>,
}

impl Reader {
    fn ask(&self, import: &Import, want: Want) -> impl Future<Output = Result<(Attached, u64)>> + use<> {
        let (reach, images, turns) = (self.reach.clone(), self.images.clone(), self.turns.clone());
        let (node, ask) = (NodeId(import.node), AskSource(import.clone(), want));
        async move {
            if node == reach.shelf.this {
                return ask.run(&images).await;
            }
            let _turn = turns.acquire().await;
            let reply = reach.call(reach.peer(node), &ask).await;
            reply.map_err(|silence| Error::from(silence).about(format!("cannot read {:?}", ask.0.source)))?
        }
    }
}

impl Sources for Reader {
    fn read(&self, import: &Import, bytes: Range<u64>) -> LocalFuture<'static, Result<Bytes>> {
        let reply = self.ask(import, Want::Read(bytes));
        Box::pin(async { Ok(reply.await?.0.into_bytes()) })
    }

    fn seek_data(&self, import: &Import, offset_bytes: u64) -> LocalFuture<'static, Result<u64>> {
        let reply = self.ask(import, Want::SeekData(offset_bytes));
        Box::pin(async { Ok(reply.await?.1) })
    }

    fn release(&self, import: &Import) -> LocalFuture<'static, ()> {
        let reply = self.ask(import, Want::Release);
        Box::pin(async { drop(reply.await) })
    }
}

pub fn resume(client: &Client, store: &Store, images: Arc<Images>) {
    let turns = Rc::new(tokio::sync::Semaphore::new(4));
    import::resume(
        store,
        client.companion(|| Rc::new(Reader { reach: client.reach().clone(), images, turns })),
    );
}

impl Control {
    async fn examine(&self, source: String, as_raw: bool) -> Result<Import> {
        let Likeness { size_bytes, digest, modified } = self.images.examine(&source, as_raw).await?;
        Ok(Import { source, node: self.this().0, size_bytes, digest, modified, ..Import::default() })
    }
}

impl Node {
    /// Returns at once, with the volume in service.
    pub async fn import_volume(&self, new: NewImport) -> Result<DatasetInfo> {
        let name = new.name.clone();
        check_name("volume", &name)?;
        self.check_copies_format().await?;
        match self.dataset(None, &name).await {
            Err(error) if error.kind == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
            Ok(found) => fail!(
                Conflict,
                "the {} {name} already exists; choose another name, or see `varve import list`",
                found.kind
            ),
        }
        let begin = async move |control: Arc<Control>, client: Client| {
            let turn = control.turn.lock().await;
            let store = control.place(new.pool.as_deref(), new.tenant.as_deref(), Flash::Auto).await?;
            drop(turn);
            let bytes_per_second = new.bytes_per_second.unwrap_or(DEFAULT_BYTES_PER_SECOND);
            let import = Import { bytes_per_second, ..control.examine(new.source.clone(), new.raw).await? };
            let _turn = control.turn.lock().await;
            let begun =
                import::begin(&client, store, &new.name, import, control.platform.unix_seconds()).await;
            begun.inspect_err(|_| control.images.release(&new.source))
        };
        self.run(begin).await?;
        self.dataset(Some(Kind::Volume), &name).await
    }

    /// A new `source` must be the same image, and is read through this node.
    pub async fn amend_import(
        &self,
        name: &str,
        source: Option<String>,
        bytes_per_second: Option<u64>,
    ) -> Result<()> {
        self.check_copies_format().await?;
        let name = name.to_owned();
        self.run(async move |control, client| {
            let source = match source {
                Some(source) => Some(control.examine(source, true).await?),
                None => None,
            };
            let amended = import::amend(&client, &name, source.clone(), bytes_per_second).await;
            amended.inspect_err(|_| source.iter().for_each(|wrong| control.images.release(&wrong.source)))
        })
        .await
    }
}
