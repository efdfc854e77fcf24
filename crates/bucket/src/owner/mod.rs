//! What runs where a bucket's store is owned.
//!
//! Invariant: each change is one transaction, decided under the locks of the name and the blob that
//! it touches. Locks are taken all at once, so that a wait for the whole bucket cannot come between.

pub(crate) mod content;
pub(crate) mod drafts;
mod edit;
pub(crate) mod listing;
mod live;
pub(crate) mod objects;
mod place;
mod tend;
pub(crate) mod uploads;
pub(crate) mod whole;

pub use tend::tend;
pub use whole::{create, delete_if_empty};

use crate::fault::{Fault, Outcome};
use place::Place;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varve_client::{Client, Operation};
use varve_io::Result;
use varve_rpc::{Lane, Server};
use varve_store::{RequestId, SessionId, Store};

/// A request of a session.
pub(crate) trait Task: Clone + Serialize + DeserializeOwned + Send + 'static {
    const METHOD: u16;
    const LANE: Lane = Lane::Store;
    const REPLY_BYTES: usize = 0;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    async fn run(self, at: &Place<'_>) -> Outcome<Self::Reply>;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sent<T> {
    pub session: SessionId,
    /// A change has one.
    pub request: Option<RequestId>,
    /// The gateway's clock.
    pub now_ms: u64,
    pub task: T,
}

impl<T: Task> Operation for Sent<T> {
    const METHOD: u16 = T::METHOD;
    const LANE: Lane = T::LANE;
    type Reply = Outcome<T::Reply>;

    fn reply_bytes(&self) -> usize {
        T::REPLY_BYTES
    }

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let at = Place::new(store, self.session, self.request, self.now_ms)?;
        match Box::pin(self.task.run(&at)).await {
            // The session must hear of it, as it may have to be resumed.
            Err(Fault::Storage(error)) => Err(error),
            outcome => Ok(outcome),
        }
    }
}

/// Lets other nodes run a bucket's operations on the client's core.
pub fn serve(server: &mut Server, client: &Client) {
    client.answer::<Sent<whole::Check>>(server);
    client.answer::<Sent<whole::Configure>>(server);
    client.answer::<whole::Remove>(server);
    client.answer::<Sent<objects::Head>>(server);
    client.answer::<Sent<objects::Put>>(server);
    client.answer::<Sent<objects::Update>>(server);
    client.answer::<Sent<objects::Delete>>(server);
    client.answer::<Sent<listing::List>>(server);
    client.answer::<Sent<content::Get>>(server);
    client.answer::<Sent<content::Release>>(server);
    client.answer::<content::Read>(server);
    client.answer::<Sent<drafts::Begin>>(server);
    client.answer::<Sent<drafts::Discard>>(server);
    client.answer::<drafts::Fill>(server);
    client.answer::<drafts::Commit>(server);
    client.answer::<Sent<uploads::Begin>>(server);
    client.answer::<Sent<uploads::Show>>(server);
    client.answer::<Sent<uploads::PutPart>>(server);
    client.answer::<Sent<uploads::Complete>>(server);
    client.answer::<Sent<uploads::Abort>>(server);
}
