//! The node's side of a connection whose mount has proved its key.
//!
//! Invariants:
//! - A request is charged to its lane before it is received, and until its reply has been sent. One
//!   connection takes at most half of a lane's memory.
//! - No request begins once the mount may have given the connection up and repeated it elsewhere. So
//!   the connection ends if this node stalls or loses its lease.

use crate::frame::{ALIVE, Frame, Header, Inbox, MOST_BYTES, Outbox, malformed};
use crate::handshake::Channel;
use crate::message::{Ask, Lane, Reply, decode, encode};
use crate::scope::Scope;
use crate::service::Service;
use crate::{IDLE_TICKS, SILENT_TICKS, TICK};
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};
use varve_cluster::Lease;
use varve_io::{LocalFuture, Payload};
use varve_share::Fault;

const LEAST_MEMORY_BYTES: u64 = 16 << 20;
const MOST_CONNECTION_KIB: u32 = 32 << 10;
/// Charged to every request, which also bounds their number.
const REQUEST_KIB: u32 = 8;
/// How much larger a body can be once it is decoded.
const BODY_TIMES: u32 = 8;
/// How long a request may take to arrive, or a reply to leave, while it holds memory.
const TRANSFER_TICKS: u32 = 120;
/// How long a lease may be lapsed before mounts are better off with another node.
const LAPSED_TICKS: u32 = 4;

/// One lane's memory on all cores, in KiB.
pub struct Budget {
    room: Semaphore,
    connection_kib: u32,
}

impl Budget {
    pub fn new(lane: Lane, memory_bytes: u64) -> Self {
        let eighths = match lane {
            Lane::Control => 1,
            Lane::Quick => 2,
            Lane::Bulk => 5,
        };
        let kib = (memory_bytes.clamp(LEAST_MEMORY_BYTES, 1 << 40) / 8 * eighths / 1024) as u32;
        Self { room: Semaphore::new(kib as usize), connection_kib: (kib / 2).min(MOST_CONNECTION_KIB) }
    }

    fn cost_kib(&self, header: Header) -> u32 {
        let bytes = BODY_TIMES * header.body_bytes + header.data_bytes + header.reply_bytes;
        (REQUEST_KIB + bytes.div_ceil(1024)).min(self.connection_kib)
    }
}

type Charge<'a> = [SemaphorePermit<'a>; 2];
type Done<'a> = (u64, Charge<'a>, (Reply, Payload));

enum Intake<'a> {
    Idle,
    Waiting(LocalFuture<'a, Charge<'a>>),
    Receiving(Charge<'a>, u32),
}

struct Connection<'a> {
    channel: Channel,
    service: &'a Service,
    scope: &'a Rc<Scope>,
    budget: &'a Budget,
    own_room: &'a Semaphore,
    inbox: Inbox,
    intake: Intake<'a>,
    running: FuturesUnordered<LocalFuture<'a, Done<'a>>>,
    outbox: Outbox,
    /// Replies in the outbox: where each ends, and the tick at which it was made.
    unsent: VecDeque<(u64, u32, Charge<'a>)>,
    ticks: u32,
    last_request_tick: u32,
    lapsed_ticks: u32,
}

/// Serves the connection until it ends.
pub async fn carry(
    channel: Channel,
    service: &Service,
    scope: &Rc<Scope>,
    budget: &Budget,
    lease: &Lease,
) -> io::Result<()> {
    let own_room = Semaphore::new(budget.connection_kib as usize);
    let mut connection = Connection {
        inbox: Inbox::new(channel.is_summed),
        outbox: Outbox::new(channel.is_summed),
        channel,
        service,
        scope,
        budget,
        own_room: &own_room,
        intake: Intake::Idle,
        running: FuturesUnordered::new(),
        unsent: VecDeque::new(),
        ticks: 0,
        last_request_tick: 0,
        lapsed_ticks: 0,
    };
    let mut tick = pin!(sleep(TICK));
    let outcome = poll_fn(|context| {
        if lease.has_ended() || tick.deadline().elapsed() > TICK * (SILENT_TICKS - 3) {
            return Poll::Ready(Err(io::Error::other("this node has been away")));
        }
        while tick.as_mut().poll(context).is_ready() {
            tick.as_mut().reset(Instant::now() + TICK);
            connection.tick(lease)?;
        }
        connection.turn(context)?;
        Poll::Pending
    })
    .await;
    scope.close();
    // A change runs to its end, and must stay charged until then.
    let mut running = std::mem::take(&mut connection.running);
    drop(connection);
    while running.next().await.is_some() {}
    outcome
}

impl<'a> Connection<'a> {
    fn tick(&mut self, lease: &Lease) -> io::Result<()> {
        self.ticks += 1;
        self.lapsed_ticks = if lease.holds() { 0 } else { self.lapsed_ticks + 1 };
        let is_idle = self.running.is_empty() && self.ticks - self.last_request_tick > 2 * IDLE_TICKS;
        let is_slow = self.unsent.front().is_some_and(|(_, tick, _)| self.ticks - tick > TRANSFER_TICKS)
            || matches!(self.intake, Intake::Receiving(_, tick) if self.ticks - tick > TRANSFER_TICKS);
        let reasons = [
            (self.scope.is_closed(), "its key has been revoked"),
            (self.lapsed_ticks > LAPSED_TICKS, "this node is cut off from the cluster"),
            (is_idle, "it is idle"),
            (is_slow, "it is too slow"),
        ];
        if let Some((_, why)) = reasons.into_iter().find(|(holds, _)| *holds) {
            return Err(io::Error::other(why));
        }
        // A mount's pings are not read while its next request waits for memory.
        let is_owed = std::mem::take(&mut self.inbox.heard) || matches!(self.intake, Intake::Waiting(_));
        if is_owed && self.outbox.is_empty() {
            self.outbox.push(ALIVE, 0, &[], &[]);
        }
        Ok(())
    }

    fn turn(&mut self, context: &mut Context) -> io::Result<()> {
        loop {
            while let Poll::Ready(Some(done)) = self.running.poll_next_unpin(context) {
                self.reply(done);
            }
            if self.poll_request(context)?.is_pending() {
                break;
            }
        }
        self.outbox.send(context, &mut self.channel.stream)?;
        while self.unsent.pop_front_if(|(end, ..)| *end <= self.outbox.sent_bytes).is_some() {}
        Ok(())
    }

    fn poll_request(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let stream = &mut self.channel.stream;
        let header = ready!(self.inbox.poll_header(context, stream))?;
        if header.call == ALIVE {
            return self.inbox.poll_frame(context, stream).map_ok(drop);
        }
        if let Intake::Idle = self.intake {
            let (kib, own, all) = (self.budget.cost_kib(header), self.own_room, &self.budget.room);
            self.intake = match (own.try_acquire_many(kib), all.try_acquire_many(kib)) {
                (Ok(own), Ok(all)) => Intake::Receiving([own, all], self.ticks),
                _ => Intake::Waiting(Box::pin(async move {
                    [own.acquire_many(kib).await, all.acquire_many(kib).await]
                        .map(|permit| permit.expect("it is never closed"))
                })),
            };
        }
        if let Intake::Waiting(charge) = &mut self.intake {
            self.intake = Intake::Receiving(ready!(charge.as_mut().poll(context)), self.ticks);
        }
        let Frame { body, data, .. } = ready!(self.inbox.poll_frame(context, stream))?;
        let Intake::Receiving(charge, _) = std::mem::replace(&mut self.intake, Intake::Idle) else {
            unreachable!("a request is charged before it is received")
        };
        let ask = decode::<Ask>(&body).filter(|ask| ask.reply_bytes() <= header.reply_bytes);
        let ask = ask.ok_or_else(|| malformed("a request is malformed"))?;
        let (service, scope) = (self.service, self.scope);
        self.running
            .push(Box::pin(async move { (header.call, charge, service.answer(scope, ask, data).await) }));
        self.last_request_tick = self.ticks;
        Poll::Ready(Ok(()))
    }

    fn reply(&mut self, (call, charge, (reply, data)): Done<'a>) {
        let mut body = encode(&reply);
        if body.len() > MOST_BYTES {
            body = encode(&Reply { outcome: Err(Fault::TooLarge), ..reply });
        }
        self.outbox.push(call, 0, &body, &data);
        self.unsent.push_back((self.outbox.pushed_bytes, self.ticks, charge));
    }
}
