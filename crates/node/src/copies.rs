//! What the handle on a node does for streams and mirrors, and the records of other clusters.

use crate::api::Node;
use crate::control::Control;
use bytes::Bytes;
use std::sync::Arc;
use varve_client::Client;
use varve_cluster::{COPIES_FORMAT, Flash, Record, Revision, StoreId, StoreRecord};
use varve_dataset::copies::{self, Held, Link, Mirror, Span, Standing, Step, Turn};
use varve_dataset::{Attributes, Kind, check_name, loopback_only, manage};
use varve_io::{ErrorKind, Result, error, fail};
use varve_stream::{Frame, Header, Position};

/// Another cluster, by the name that this one has for it. It holds a secret, so the drives do not note it.
#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct PeerRecord {
    /// Of its admin ports.
    #[prost(string, repeated, tag = "1")]
    pub addresses: Vec<String>,
    /// The keys of both sides come from it.
    #[prost(bytes = "vec", tag = "2")]
    pub seed: Vec<u8>,
    #[prost(bool, tag = "3")]
    pub is_inviter: bool,
    /// Set while this is only an invitation.
    #[prost(uint64, optional, tag = "4")]
    pub expires_unix: Option<u64>,
}

impl Record for PeerRecord {
    const PREFIX: &'static str = "peer/";
}

/// Where a stream's dataset is made if it is not there, and on whose behalf.
#[derive(Clone, Default)]
pub struct Landing {
    pub pool: Option<String>,
    pub tenant: Option<String>,
    pub mirror: Option<Mirror>,
    /// Ends the clients' connections, and keeps changes since the stream's base in a snapshot.
    pub force: bool,
    /// See [`Held::attempt`].
    pub attempt: u64,
}

impl Node {
    pub(crate) async fn check_copies_format(&self) -> Result<()> {
        if self.map().format() < COPIES_FORMAT && self.newest_map().await?.format() < COPIES_FORMAT {
            fail!(Conflict, "that needs the upgrade to be finished; see `varve upgrade status`");
        }
        Ok(())
    }

    /// Returns how the dataset stands afterwards.
    pub async fn alter(&self, name: &str, step: Step) -> Result<Standing> {
        self.check_copies_format().await?;
        let name = name.to_owned();
        if let Step::Begin { force: false, link: None, .. }
        | Step::Mirror(Turn::Yield { force: false } | Turn::Rejoin { force: false, .. }) = step
            && let Ok(holders @ 1..) = self.share_holders(&name).await
        {
            fail!(Conflict, "{name} is in use by {holders} client(s); unmount it, or add --force");
        }
        self.run(async move |_, client| copies::alter(&client, &name, step).await).await
    }

    /// The datasets that are held, mirrored or being imported, in order of name and without their snapshots.
    /// With `only_own`, those that this node owns, which costs no I/O.
    pub async fn copies(&self, only_own: bool) -> Result<Vec<Standing>> {
        if self.map().format() < COPIES_FORMAT {
            return Ok(vec![]);
        }
        self.run(async move |_, client: Client| {
            let stores = match only_own {
                true => client.cores().routes().into_keys().collect(),
                false => client
                    .records()
                    .list::<StoreRecord>()
                    .await?
                    .iter()
                    .map(|found| StoreId(found.record.id))
                    .collect(),
            };
            Ok(copies::survey(&client, stores).await)
        })
        .await
    }

    pub async fn stream_header(&self, span: &Span) -> Result<Bytes> {
        self.check_copies_format().await?;
        let span = span.clone();
        self.run(async move |_, client| copies::header(&client, &span).await).await
    }

    /// The next frames, and the position after them.
    pub async fn stream_pack(&self, span: &Span, position: Position) -> Result<(Bytes, Position)> {
        self.check_copies_format().await?;
        let span = span.clone();
        self.run(async move |_, client| copies::pack(&client, &span, position).await).await
    }

    pub async fn load_pack(&self, name: &str, link: Link, pack: Bytes) -> Result<()> {
        self.check_copies_format().await?;
        let name = name.to_owned();
        self.run(async move |_, client| copies::load(&client, &name, link, pack).await).await
    }

    /// Fails unless a dataset could be made there.
    pub async fn check_landing(&self, pool: Option<&str>, tenant: &str) -> Result<()> {
        let map = self.newest_map().await?;
        crate::tenants::check_exists(&map, tenant)?;
        crate::pools::named(&map, pool.unwrap_or(crate::pools::DEFAULT_POOL)).map(drop)
    }

    async fn make_landing(&self, name: &str, header: &Header, landing: Landing) -> Result<()> {
        let kind = Kind::try_from(header.kind)
            .map_err(|_| error!(Invalid, "the stream is of a kind that this release does not know"))?;
        if header.base.is_some() {
            fail!(
                NotFound,
                "there is no {kind} named {name}, and the stream is an increment; receive a full one first"
            );
        } else if kind == Kind::Bucket {
            varve_bucket::check_s3_name(name)?;
        }
        let attributes = Attributes {
            kind: header.kind,
            created_unix: self.control.platform.unix_seconds(),
            allow: if kind == Kind::Bucket { vec![] } else { loopback_only() },
            held: Some(Held { is_new: true, ..Held::default() }.into()),
            mirror: landing.mirror.map(Box::new),
            ..Attributes::default()
        };
        let name = name.to_owned();
        self.run(async move |control: Arc<Control>, client: Client| {
            let _turn = control.turn.lock().await;
            let store =
                control.place(landing.pool.as_deref(), landing.tenant.as_deref(), Flash::Auto).await?;
            manage::create(&client, store, &name, attributes).await
        })
        .await
    }

    /// Starts to receive the stream with this header frame, or goes on with it.
    pub async fn begin_stream(&self, name: &str, header: Bytes, landing: Landing) -> Result<Standing> {
        let (found, link) =
            (Frame::decode(&header)?.header()?, landing.mirror.as_ref().map(|mirror| mirror.link));
        let begin =
            Step::Begin { header: header.into(), link, force: landing.force, attempt: landing.attempt };
        match self.alter(name, Step::Look).await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.make_landing(name, &found, landing).await?
            }
            Err(error) => return Err(error),
            Ok(old)
                if link.is_none() && landing.tenant.as_ref().is_some_and(|tenant| *tenant != old.tenant) =>
            {
                fail!(Conflict, "{name} exists, and belongs to the tenant {}", old.tenant)
            }
            Ok(_) => return self.alter(name, begin).await,
        }
        let begun = self.alter(name, begin).await;
        if begun.as_ref().is_err_and(|error| error.kind == ErrorKind::Invalid) {
            let _ = self.alter(name, Step::Abort { attempt: Some(0) }).await;
        }
        begun
    }

    /// In order of name.
    pub async fn peers(&self) -> Result<Vec<(String, PeerRecord)>> {
        let list = async |_, client: Client| client.records().list::<PeerRecord>().await;
        Ok(self.run(list).await?.into_iter().map(|found| (found.name, found.record)).collect())
    }

    pub async fn peer(&self, name: &str) -> Result<PeerRecord> {
        check_name("peer", name)?;
        let owned = name.to_owned();
        let found = self.run(async move |_, client| client.records().get::<PeerRecord>(&owned).await).await?;
        found
            .map(|found| found.record)
            .ok_or_else(|| error!(NotFound, "there is no peer named {name}; see `varve peer list`"))
    }

    /// Replaces or removes a peer. With `expected`, only while it has that seed.
    pub async fn set_peer(
        &self,
        name: &str,
        expected: Option<Vec<u8>>,
        record: Option<PeerRecord>,
    ) -> Result<()> {
        check_name("peer", name)?;
        self.check_copies_format().await?;
        let name = name.to_owned();
        self.run(async move |_, client| {
            let old = client.records().get::<PeerRecord>(&name).await?;
            if expected.is_some() && expected.as_ref() != old.as_ref().map(|old| &old.record.seed) {
                fail!(Conflict, "the invitation has been used or replaced");
            }
            client
                .records()
                .swap(&name, old.map_or(Revision::default(), |old| old.revision), record.as_ref())
                .await
                .map(drop)
        })
        .await
    }
}
