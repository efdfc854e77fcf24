//! One initiator's session on an exported volume.
//!
//! Invariant: the owner enforces reservations. The profile kept here only words replies and notices.

use crate::{Fabric, Link, Portal, names};
use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;
use varve_client::Client;
use varve_io::{Error, ErrorKind, Result, fail};
use varve_volume::reservations::{Refusal, Request, Reservations};
use varve_volume::{Identity, Profile, Protocol, Target, Volume};

/// How late a session learns of a resize, a move, or the end of its export.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Who is asking, and through which portal.
#[derive(Clone)]
pub struct Visitor {
    pub fabric: Arc<Fabric>,
    pub protocol: Protocol,
    pub initiator: String,
    pub peer: IpAddr,
    pub local: SocketAddr,
}

impl Visitor {
    pub fn new(link: &Link, initiator: String) -> Self {
        let (fabric, protocol) = (link.fabric().clone(), link.protocol());
        Self { fabric, protocol, initiator, peer: link.peer().ip(), local: link.local() }
    }

    pub fn may_use(&self, profile: &Profile) -> bool {
        profile.settings.export(self.protocol).is_some_and(|export| export.admits(&self.initiator))
            && varve_volume::allows(&profile.allow, self.peer)
    }

    pub fn target_name(&self, volume: &str) -> String {
        names::target(self.protocol, self.fabric.site.cluster(), volume)
    }

    /// The volume behind a target's name. One that this visitor may not use is refused as `ReadOnly`.
    pub async fn find(&self, client: &Client, target: &str) -> Result<(Profile, Target)> {
        let Self { protocol, initiator, peer, .. } = self;
        let Some(name) = names::volume(*protocol, self.fabric.site.cluster(), target) else {
            fail!(NotFound, "there is no target {target:?}");
        };
        // In this order, a volume that has since taken the name fails the check of identity at `attach`.
        let profile = varve_volume::configure(client, &name, None).await?;
        if profile.settings.export(*protocol).is_none() {
            fail!(NotFound, "volume {name} is not exported over {protocol}; see `varve volume export`");
        }
        if !self.may_use(&profile) {
            let advice = "see `varve volume allow`, and `varve volume export --initiator`";
            fail!(ReadOnly, "volume {name} does not admit {initiator:?} at {peer}; {advice}");
        }
        Ok((profile, varve_volume::find(client, &name).await?))
    }

    /// The exports that it may use, with their secrets.
    pub async fn discover(&self, client: &Client) -> Result<Vec<Profile>> {
        let mut profiles = varve_volume::exported(client).await?;
        profiles.retain(|profile| self.may_use(profile));
        Ok(profiles)
    }

    pub fn offered(&self) -> Vec<Portal> {
        self.fabric.site.offered(self.protocol, self.local)
    }
}

pub struct Unit {
    pub volume: Volume,
    pub target: Target,
    pub client: Client,
    pub visitor: Visitor,
    pub portal: Portal,
    /// What reservations know it by.
    pub nexus: String,
    profile: RefCell<Rc<Profile>>,
    /// Keeps an older answer from replacing a newer.
    refreshing: Mutex<()>,
    is_revoked: Cell<bool>,
    /// The sessions on other volumes that work for this one.
    helpers: RefCell<Vec<Weak<Unit>>>,
}

impl Unit {
    /// Ends any older session of the same identity first, and waits for its writes.
    pub async fn attach(
        client: &Client,
        visitor: Visitor,
        (found, mut target): (Profile, Target),
        identity: Identity,
    ) -> Result<Rc<Self>> {
        let nexus = identity.name.clone();
        target.client = Some(identity);
        let volume = Volume::attach(client, &target).await?;
        let profile = volume.inspect().await?;
        if profile.identity != found.identity || !visitor.may_use(&profile) {
            fail!(Unavailable, "volume {} changed during the login", found.name);
        }
        Ok(Rc::new(Self {
            portal: visitor.fabric.site.portal(visitor.protocol, visitor.local),
            profile: Rc::new(profile).into(),
            client: client.clone(),
            refreshing: Mutex::new(()),
            is_revoked: false.into(),
            helpers: RefCell::default(),
            volume,
            target,
            visitor,
            nexus,
        }))
    }

    /// Writes that have not yet entered a journal fail from now on, its helpers' too.
    pub fn fence(&self) {
        self.is_revoked.set(true);
        self.volume.fence();
        self.helpers.take().iter().filter_map(Weak::upgrade).for_each(|helper| helper.fence());
    }

    pub fn employ(&self, helper: &Rc<Unit>) {
        self.helpers.borrow_mut().retain(|helper| helper.strong_count() > 0);
        self.helpers.borrow_mut().push(Rc::downgrade(helper));
        if self.is_revoked.get() {
            helper.fence();
        }
    }

    /// As of the last refresh.
    pub fn profile(&self) -> Rc<Profile> {
        self.profile.borrow().clone()
    }

    pub fn sector_bytes(&self) -> u64 {
        self.profile.borrow().sector_bytes.into()
    }

    pub fn sectors(&self) -> u64 {
        self.profile.borrow().size_bytes / self.sector_bytes()
    }

    /// Sectors as an offset and a length in bytes, unless they reach past the end. That may have moved.
    pub async fn range(&self, first: u64, count: u64) -> Result<Option<(u64, u64)>> {
        let fits = || first.checked_add(count).is_some_and(|end| end <= self.sectors());
        if !fits() {
            Box::pin(self.refresh()).await?;
        }
        Ok(fits().then(|| (first * self.sector_bytes(), count * self.sector_bytes())))
    }

    pub fn world_wide_name(&self) -> u64 {
        names::world_wide(self.visitor.fabric.site.cluster(), self.profile.borrow().identity)
    }

    /// Whether commands through `portal` are served without a further hop.
    pub fn is_best(&self, portal: &Portal) -> bool {
        self.profile.borrow().owner.is_none_or(|owner| owner == portal.node)
    }

    /// The initiator must log in again, or use another path.
    pub fn is_lost(&self) -> bool {
        self.is_revoked.get() || self.volume.has_ended()
    }

    /// Whether a command that failed so should get no answer, but lose its connection.
    pub fn is_lost_by(&self, error: &Error) -> bool {
        self.is_lost() || matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound)
    }

    pub async fn refresh(&self) -> Result<Rc<Profile>> {
        let _turn = self.refreshing.lock().await;
        let profile = self.volume.inspect().await?;
        if !self.visitor.may_use(&profile) || profile.sector_bytes != self.profile().sector_bytes {
            self.fence();
            fail!(Conflict, "volume {} is no longer exported to it", profile.name);
        }
        self.profile.replace(Rc::new(profile));
        Ok(self.profile())
    }

    pub async fn reservations(&self) -> Result<Reservations> {
        Ok(self.refresh().await?.settings.reservations.clone())
    }

    pub async fn reserve(&self, request: Request) -> Result<Option<Refusal>> {
        self.volume.reserve(request).await
    }

    /// Refreshes, and calls `refreshed`, until `until` or the loss of the session, which it returns.
    pub async fn watch(&self, until: impl Future<Output = ()>, refreshed: impl Fn()) -> Option<Error> {
        let mut until = std::pin::pin!(until);
        while tokio::time::timeout(REFRESH_INTERVAL, &mut until).await.is_err() {
            match self.refresh().await {
                Ok(_) => refreshed(),
                Err(error) if self.is_lost_by(&error) => return Some(error),
                Err(_) => {}
            }
        }
        None
    }
}
