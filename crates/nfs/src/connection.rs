//! One connection: records in, a task for each call, and replies out in the order that they are ready.
//!
//! Invariants: a call that has begun runs to its end, whatever becomes of the connection. It keeps its
//! charge until the last byte of its reply is sent. All replies that are ready share a system call,
//! and their data is never copied here.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use smallvec::SmallVec;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use varve_cluster::Lease;

use crate::budget::{Account, Charge, Room};
use crate::programs::Service;
use crate::rpc::{self, Call, Header, LAST_FRAGMENT, MAX_RECORD_BYTES, Refusal};
use crate::xdr::{Reader, Writer};

/// The most calls between arrival and reply. Further ones wait in the socket.
pub const MAX_IN_FLIGHT: usize = 256;
/// How long a shutdown waits for calls to finish and clients to take their replies.
pub const STOP_TIME: Duration = Duration::from_secs(5);
/// For how long a change in doubt is tried again.
const RETRY_TIME: Duration = Duration::from_secs(60);
const MAX_FRAGMENTS: usize = 4096;
/// Short records are copied out of this buffer, so none pins more than it is charged for. Long ones
/// bypass it.
const RECEIVE_BYTES: usize = 16 << 10;
/// After moving this much, a connection lets the core's other tasks run.
const TURN_BYTES: usize = 256 << 10;
const MAX_SLICES: usize = 512;

/// Waits are counted in these, so that a request sets no timer.
const TICK: Duration = Duration::from_secs(5);
/// For the rest of a record to come, or for a reply to be taken.
const STALL_TICKS: u32 = 6;
/// Clients close their own idle connections after five minutes.
const IDLE_TICKS: u32 = 72;

pub struct Connection {
    service: Rc<dyn Service>,
    account: Rc<Account>,
    peer: IpAddr,
    local: IpAddr,
    /// The node's, when the connection came.
    lease: Lease,
    in_flight: Cell<usize>,
    has_room: Notify,
    /// The last part of a reply carries its room.
    outbox: RefCell<VecDeque<(Bytes, Option<Room>)>>,
    sender: Cell<Option<Waker>>,
    takes_calls: Cell<bool>,
    is_closed: Cell<bool>,
    /// For how long the present record has been coming, if one is.
    receiving_ticks: Cell<Option<u32>>,
    /// For how long the first reply has been going.
    sending_ticks: Cell<u32>,
    idle_ticks: Cell<u32>,
}

impl Connection {
    pub fn new(
        service: Rc<dyn Service>,
        account: Rc<Account>,
        peer: IpAddr,
        local: IpAddr,
        lease: Lease,
    ) -> Rc<Self> {
        Rc::new(Self {
            service,
            account,
            peer,
            local,
            lease,
            in_flight: Cell::new(0),
            has_room: Notify::new(),
            outbox: RefCell::default(),
            sender: Cell::new(None),
            takes_calls: Cell::new(true),
            is_closed: Cell::new(false),
            receiving_ticks: Cell::new(None),
            sending_ticks: Cell::new(0),
            idle_ticks: Cell::new(0),
        })
    }

    /// Once the client has sent its last, or `stop` has come, it finishes the calls that it has.
    pub async fn serve(
        self: Rc<Self>,
        source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let mut stop = std::pin::pin!(stop);
        let receive = async {
            let has_stopped = tokio::select! {
                biased;
                () = &mut stop => true,
                ended = self.receive(BufReader::with_capacity(RECEIVE_BYTES, source)) => ended.map(|()| false)?,
            };
            self.takes_calls.set(false);
            self.receiving_ticks.set(None);
            if !has_stopped {
                stop.await;
            }
            sleep(STOP_TIME).await;
            Ok(())
        };
        let outcome = tokio::select! {
            biased;
            outcome = receive => outcome,
            outcome = poll_fn(|context| self.poll_send(context, &mut sink)) => outcome,
            outcome = self.watch() => outcome,
        };
        // Calls that still run may be waiting for the room that these replies hold.
        self.is_closed.set(true);
        self.outbox.take();
        outcome
    }

    async fn receive(self: &Rc<Self>, mut source: BufReader<impl AsyncRead + Unpin>) -> io::Result<()> {
        while !source.fill_buf().await?.is_empty() {
            while self.in_flight.get() == MAX_IN_FLIGHT {
                self.has_room.notified().await;
            }
            let (record, charge) = self.read_record(&mut source).await?;
            self.await_lease().await?;
            let is_long = record.len() >= TURN_BYTES;
            self.start(Reader::new(record.into()), Room::new(charge))?;
            if is_long {
                varve_io::breathe().await;
            }
        }
        Ok(())
    }

    /// A node that wakes from a long stop finds calls in its sockets that their clients have since made
    /// elsewhere, perhaps so long ago that the share has forgotten them. Those must not run again.
    async fn await_lease(&self) -> io::Result<()> {
        while !self.lease.holds() {
            if self.lease.has_ended() {
                return Err(io::Error::other("this node has been out of touch with its cluster"));
            }
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    async fn read_record(&self, source: &mut (impl AsyncRead + Unpin)) -> io::Result<(Vec<u8>, Charge)> {
        let too_long = || io::Error::other("it sent a record that is too long, or does not speak RPC");
        let parse = |mark: u32| ((mark & !LAST_FRAGMENT) as usize, mark & LAST_FRAGMENT != 0);
        let (mut end, mut is_last) = parse(source.read_u32().await?);
        if end > MAX_RECORD_BYTES {
            return Err(too_long());
        }
        let most = if is_last { end } else { MAX_RECORD_BYTES };
        let mut charge = self.account.charge_call(most).await;
        self.receiving_ticks.set(Some(0));
        let mut record = Vec::with_capacity(most);
        for _ in 0..MAX_FRAGMENTS {
            while let left @ 1.. = end - record.len() {
                if source.read_buf(&mut (&mut record).limit(left)).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            if is_last {
                self.receiving_ticks.set(None);
                if end < most {
                    record.shrink_to_fit();
                    charge.give_back(most - end);
                }
                return Ok((record, charge));
            }
            let (length, last) = parse(source.read_u32().await?);
            (end, is_last) = (end + length, last);
            if end > most {
                break;
            }
        }
        Err(too_long())
    }

    fn start(self: &Rc<Self>, mut record: Reader, room: Room) -> io::Result<()> {
        let header = rpc::read_header(&mut record, self.peer);
        match header.map_err(|_| io::Error::other("it does not speak RPC"))? {
            Header::Reply => return Ok(()),
            Header::Refused { xid, why } => self.post(rpc::refuse(xid, why), room),
            Header::Call(call) => {
                tokio::task::spawn_local(
                    self.clone().answer(Call { room, local: self.local, ..call }, record),
                );
            }
        }
        self.in_flight.update(|count| count + 1);
        self.idle_ticks.set(0);
        Ok(())
    }

    async fn answer(self: Rc<Self>, call: Call, args: Reader) {
        let began = Instant::now();
        loop {
            let mut out = rpc::accept(call.xid);
            match self.service.answer(&call, args.clone(), &mut out).await {
                Ok(()) => return self.post(out, call.room),
                Err(Refusal::InDoubt) => sleep(Duration::from_secs(1)).await,
                Err(why) => return self.post(rpc::refuse(call.xid, why), call.room),
            }
            if self.is_closed.get() || !self.lease.holds() || began.elapsed() > RETRY_TIME {
                self.is_closed.set(true);
                return self.wake_sender();
            }
        }
    }

    fn post(&self, mut reply: Writer, room: Room) {
        if self.is_closed.get() {
            return;
        }
        rpc::seal(&mut reply);
        let mut outbox = self.outbox.borrow_mut();
        reply.into_parts(|part| outbox.push_back((part, None)));
        outbox.back_mut().expect("a reply has a header").1 = Some(room);
        self.wake_sender();
    }

    fn wake_sender(&self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }

    /// Ready when the last reply has gone.
    fn poll_send(&self, context: &mut Context, sink: &mut (impl AsyncWrite + Unpin)) -> Poll<io::Result<()>> {
        if self.is_closed.get() {
            return Poll::Ready(Err(io::Error::other("its change waits for a share; see `varve status`")));
        }
        let mut outbox = self.outbox.borrow_mut();
        let mut turn_bytes = 0;
        while !outbox.is_empty() {
            if turn_bytes >= TURN_BYTES {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let slices: SmallVec<[IoSlice; 64]> =
                outbox.iter().take(MAX_SLICES).map(|(part, _)| IoSlice::new(part)).collect();
            let mut sent = ready!(Pin::new(&mut *sink).poll_write_vectored(context, &slices))?;
            drop(slices);
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            turn_bytes += sent;
            while let Some((part, room)) = outbox.pop_front_if(|(part, _)| part.len() <= sent) {
                sent -= part.len();
                if room.is_some() {
                    self.note_sent();
                }
            }
            if let Some((part, _)) = outbox.front_mut() {
                part.advance(sent);
            }
        }
        if !self.takes_calls.get() && self.in_flight.get() == 0 {
            return Poll::Ready(Ok(()));
        }
        self.sender.set(Some(context.waker().clone()));
        Poll::Pending
    }

    fn note_sent(&self) {
        if self.in_flight.replace(self.in_flight.get() - 1) == MAX_IN_FLIGHT {
            self.has_room.notify_one();
        }
        self.sending_ticks.set(0);
        self.idle_ticks.set(0);
    }

    /// Ends when the client has stalled, or has long been idle.
    async fn watch(&self) -> io::Result<()> {
        loop {
            sleep(TICK).await;
            self.receiving_ticks.update(|ticks| ticks.map(|ticks| ticks + 1));
            self.sending_ticks.update(|ticks| ticks + u32::from(!self.outbox.borrow().is_empty()));
            self.idle_ticks.update(|ticks| ticks + u32::from(self.in_flight.get() == 0));
            if self.receiving_ticks.get() > Some(STALL_TICKS) {
                return Err(io::Error::other("it has stalled in the middle of a call"));
            }
            if self.sending_ticks.get() > STALL_TICKS {
                return Err(io::Error::other("it does not take its replies"));
            }
            if self.idle_ticks.get() > IDLE_TICKS {
                return Ok(());
            }
        }
    }
}
