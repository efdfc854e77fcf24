//! One etcd member: its connection, and the calls that are meant for it alone.

use crate::endpoint::Endpoint;
use crate::grpc::{self, Channel, Failure};
use crate::messages::{self as m, Member, Status};
use bytes::Bytes;
use prost::Message;
use std::sync::Arc;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::Instant;
use varve_io::{Result, error};

pub const ATTEMPT_TIME: Duration = Duration::from_secs(1);
const CHANGE_TIME: Duration = Duration::from_secs(5);
/// For the calls that rewrite the member's file.
const REWRITE_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Server(Arc<Inner>);

struct Inner {
    runtime: Handle,
    endpoint: Endpoint,
    /// Held while connecting, so that callers share one handshake.
    channel: Mutex<Option<Channel>>,
}

impl Inner {
    async fn channel(&self) -> Result<Channel, Failure> {
        let mut slot = self.channel.lock().await;
        if let Some(open) = slot.as_ref().filter(|channel| !channel.is_closed()) {
            return Ok(open.clone());
        }
        Ok(slot.insert(self.endpoint.connect().await.map_err(Failure::broken)?).clone())
    }

    async fn call(&self, method: &str, framed: Bytes, limit: Duration) -> Result<Bytes, Failure> {
        let deadline = Instant::now() + limit;
        let silent = |_| Failure::broken("no answer");
        let channel = tokio::time::timeout_at(deadline, self.channel()).await.map_err(silent)??;
        let call = channel.call(method, method.starts_with("KV/"), framed);
        let outcome = tokio::time::timeout_at(deadline, call).await.map_err(silent).flatten();
        // TCP backs off for minutes after a partition. A new connection finds out at once that it is over.
        if let (Err(Failure::Broken(_)), Ok(mut slot)) = (&outcome, self.channel.try_lock()) {
            slot.take_if(|kept| kept.is(&channel));
        }
        outcome
    }
}

impl Server {
    /// Connects when it is first used, and again after a failure.
    pub fn new(runtime: Handle, endpoint: Endpoint) -> Server {
        Server(Arc::new(Inner { runtime, endpoint, channel: Mutex::new(None) }))
    }

    pub fn url(&self) -> String {
        self.0.endpoint.url()
    }

    pub(crate) fn is(&self, other: &Server) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) async fn attempt<T: Message + Default>(
        &self,
        method: &'static str,
        framed: Bytes,
        limit: Duration,
    ) -> Result<T, Failure> {
        let inner = self.0.clone();
        let call = self.0.runtime.spawn(async move { inner.call(method, framed, limit).await });
        T::decode(call.await.map_err(Failure::broken)??).map_err(Failure::broken)
    }

    async fn ask<T: Message + Default>(
        &self,
        method: &'static str,
        request: impl Message,
        limit: Duration,
    ) -> Result<T> {
        let reply = self.attempt(method, grpc::frame(&request), limit).await;
        reply.map_err(|failure| error!(Unavailable, "etcd at {}: {failure}", self.url()))
    }

    async fn order(&self, method: &'static str, request: impl Message, limit: Duration) -> Result<()> {
        self.ask(method, request, limit).await.map(|m::Empty {}| ())
    }

    pub async fn status(&self) -> Result<Status> {
        self.ask("Maintenance/Status", m::Empty {}, ATTEMPT_TIME).await
    }

    /// As far as this member has applied the log. A learner does not answer.
    pub async fn members(&self) -> Result<Vec<Member>> {
        let list: m::MemberList = self.ask("Cluster/MemberList", m::Empty {}, ATTEMPT_TIME).await?;
        Ok(list.members)
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<()> {
        let request = m::MemberAdd { peer_urls: vec![peer_url], learner: true };
        self.order("Cluster/MemberAdd", request, CHANGE_TIME).await
    }

    /// Fails until the learner has caught up.
    pub async fn promote(&self, id: u64) -> Result<()> {
        self.order("Cluster/MemberPromote", m::MemberId { id }, CHANGE_TIME).await
    }

    pub async fn remove(&self, id: u64) -> Result<()> {
        self.order("Cluster/MemberRemove", m::MemberId { id }, CHANGE_TIME).await
    }

    /// Only the leader can.
    pub async fn move_leader(&self, id: u64) -> Result<()> {
        self.order("Maintenance/MoveLeader", m::MemberId { id }, CHANGE_TIME).await
    }

    /// Drops the history before `revision`, on all members.
    pub async fn compact(&self, revision: u64) -> Result<()> {
        self.order("KV/Compact", m::Compact { revision, physical: true }, REWRITE_TIME).await
    }

    /// Shrinks this member's file. It answers no read or write meanwhile.
    pub async fn defragment(&self) -> Result<()> {
        self.order("Maintenance/Defragment", m::Empty {}, REWRITE_TIME).await
    }

    /// Lets etcd take writes again. Other alarms stay.
    pub async fn clear_space_alarms(&self) -> Result<()> {
        let request = m::AlarmRequest { action: m::ACTION_GET, member: 0, alarm: m::ALARM_NOSPACE };
        let raised: m::AlarmList = self.ask("Maintenance/Alarm", request, CHANGE_TIME).await?;
        for m::Alarm { member, alarm } in raised.alarms {
            let request = m::AlarmRequest { action: m::ACTION_DEACTIVATE, member, alarm };
            self.order("Maintenance/Alarm", request, CHANGE_TIME).await?;
        }
        Ok(())
    }
}
