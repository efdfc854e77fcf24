//! The transmission phase of one connection: one task that receives, runs and answers its requests.
//!
//! Invariants:
//! - A request that storage has seen runs to its end, whatever becomes of the client.
//! - A connection that ends other than by `NBD_CMD_DISC` or a shutdown is fenced first, so that its
//!   writes do not land after those of the client's next connection. That holds too while requests
//!   wait for admission, and the socket is not being read.
//! - The requests that one `recv` brought all start before the task yields, as far as slots and
//!   budget go. That is what lets their writes share a journal frame.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::AsyncWrite;
use tokio::task::{coop, yield_now};

use crate::arena::Arenas;
use crate::budget::Account;
use crate::export::{Device, Failure};
use crate::farewell::{self, Lookout};
use crate::flight::{Flight, KEPT_SLOTS_PER_CORE, MAX_IN_FLIGHT};
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::reply::{MAX_EXTENTS, Reply};
use crate::request::{Job, MAX_PAYLOAD_BYTES, Request, Terms};
use crate::server::Gateway;
use crate::socket::Stream;
use crate::stall::StallWatch;

/// Charged to every request beside its data: for its state, an error message, and the whole blocks
/// that an unaligned read pins.
const REQUEST_OVERHEAD_BYTES: u32 = 8 << 10;
/// A refused write up to this long is skipped, and the connection goes on. A longer one ends it.
const MAX_SKIPPED_BYTES: u32 = 2 * MAX_PAYLOAD_BYTES;

/// The memory that the connections of one core share.
pub(crate) struct CoreMemory {
    arenas: RefCell<Arenas>,
    slot_allowance: Cell<usize>,
}

impl CoreMemory {
    pub fn new(arena_bytes: usize) -> Self {
        Self {
            arenas: RefCell::new(Arenas::new(arena_bytes)),
            slot_allowance: Cell::new(KEPT_SLOTS_PER_CORE),
        }
    }
}

/// Serves `stream` until it ends. An error says why it did not end in good order.
pub(crate) async fn serve(
    gateway: &Gateway,
    memory: &CoreMemory,
    stream: Stream,
    device: &impl Device,
    terms: Terms,
    name: &str,
) -> io::Result<()> {
    let session = Session {
        device,
        structured: terms.structured,
        name,
        warned: Cell::new(false),
        ended: Cell::new(None),
    };
    // Polled once, to be woken by a shutdown. Each turn then only has to read a flag.
    let mut stopped = pin!(gateway.stopped());
    let task = poll_fn(|cx| {
        let _ = stopped.as_mut().poll(cx);
        Poll::Ready(cx.waker().clone())
    })
    .await;
    let mut connection = Connection {
        gateway,
        device,
        ended: &session.ended,
        perform: |order| session.perform(order),
        stream,
        terms,
        intake: Intake::Header,
        inbox: Inbox::new(&memory.arenas),
        flight: Flight::new(task, &memory.slot_allowance),
        outbox: Outbox::default(),
        account: Account::new(&gateway.budget),
        stall: StallWatch::new(gateway.limits.stall_time),
        lookout: Lookout::default(),
        leaving: false,
        mute: false,
        fault: None,
    };
    // A turn is bounded already. Tokio's own limit would only cut batches short.
    while coop::unconstrained(poll_fn(|cx| connection.poll_turn(cx))).await == Turn::More {
        yield_now().await;
    }
    connection.fault.map_or(Ok(()), Err)
}

/// A request that has its place in the budget.
#[derive(Clone, Copy)]
struct Ticket {
    request: Request,
    charge: u32,
}

/// A valid request, whole.
struct Order {
    ticket: Ticket,
    job: Job,
    payload: Bytes,
}

/// The storage side of a connection.
struct Session<'a, D> {
    device: &'a D,
    structured: bool,
    name: &'a str,
    warned: Cell<bool>,
    /// A failure that came of the session's end, until the connection has acted on it.
    ended: Cell<Option<Failure>>,
}

impl<D: Device> Session<'_, D> {
    async fn perform(&self, Order { ticket, job, payload }: Order) -> (Reply, u32) {
        let (device, request, structured) = (self.device, &ticket.request, self.structured);
        let (offset, length) = (request.offset, request.length);
        let done = |()| Reply::done(request, structured);
        let outcome = match job {
            Job::Read => device.read(offset, length).await.map(|data| Reply::data(request, structured, data)),
            Job::Write => device.write(offset, payload).await.map(done),
            Job::Zero => device.zero(offset, length.into()).await.map(done),
            Job::Status { one } => {
                device.extents(offset, length.into()).await.map(|found| Reply::status(request, one, &found))
            }
            Job::Nothing => Ok(done(())),
        };
        let reply = outcome.unwrap_or_else(|failure| {
            if device.has_ended() {
                self.ended.set(Some(failure.clone()));
            } else if !self.warned.replace(true) {
                // Clients with simple replies never see the message, but a flood of them helps nobody.
                tracing::warn!("an NBD request to {} failed: {failure}", self.name);
            }
            Reply::failed(request, structured, &failure)
        });
        (reply, ticket.charge)
    }
}

/// How far the next request has been taken in.
enum Intake {
    Header,
    /// Waiting for a slot and for budget.
    Admission(Ticket, Result<Job, Failure>),
    Payload(Ticket),
    /// Skipping what is left of a refused request's payload.
    Refused(Ticket, Failure, usize),
    /// No more requests are taken.
    Closed,
}

#[derive(PartialEq, Eq)]
enum Turn {
    More,
    Last,
}

struct Connection<'a, D, P, F> {
    gateway: &'a Gateway,
    device: &'a D,
    ended: &'a Cell<Option<Failure>>,
    perform: P,
    stream: Stream,
    terms: Terms,
    intake: Intake,
    inbox: Inbox<'a>,
    flight: Flight<'a, F>,
    outbox: Outbox,
    account: Account<'a>,
    stall: StallWatch,
    lookout: Lookout,
    /// The client has closed its end, and `NBD_CMD_DISC` waits behind its other requests.
    leaving: bool,
    /// Replies are dropped, as the client cannot be reached.
    mute: bool,
    fault: Option<io::Error>,
}

impl<D: Device, P: Fn(Order) -> F, F: Future<Output = (Reply, u32)>> Connection<'_, D, P, F> {
    /// Does a bounded amount of work. `Pending` if there is no more until a wake-up.
    fn poll_turn(&mut self, cx: &mut Context) -> Poll<Turn> {
        if self.gateway.is_stopping() {
            self.close_intake();
        }
        // Replies first: the client can work on them while its next requests are taken in.
        self.flight.advance(|(reply, charge)| self.outbox.push(reply, charge));
        let mut blocked = self.send(cx);
        self.watch_for_close(cx);
        let unsent = self.outbox.len();
        self.inbox.begin_turn();
        if let Poll::Ready(Err(error)) = self.poll_intake(cx) {
            self.hang_up(error);
        }
        let mut more = self.inbox.turn_is_over();
        if self.outbox.len() > unsent && !blocked {
            blocked = self.send(cx);
            more |= matches!(self.intake, Intake::Admission(..));
        }
        self.watch_for_close(cx);
        self.heed_session_end();

        if matches!(self.intake, Intake::Closed) && self.flight.len() == 0 && self.outbox.is_idle() {
            // One try at TLS's goodbye: a client that is not reading has no use for it.
            let _ = Pin::new(&mut self.stream).poll_shutdown(cx);
            return Poll::Ready(Turn::Last);
        }
        if blocked || matches!(self.intake, Intake::Payload(_) | Intake::Refused(..)) {
            let moved_bytes = self.inbox.received_bytes() + self.outbox.sent_bytes();
            if self.stall.has_stalled(cx, moved_bytes) && self.account.others_wait() {
                self.hang_up(io::Error::other("it stalled while holding buffers that other clients need"));
                more = true;
            }
        } else {
            self.stall.clear();
        }
        if more || (!blocked && !self.outbox.is_idle()) { Poll::Ready(Turn::More) } else { Poll::Pending }
    }

    /// Sends replies. True if the client's socket is full.
    fn send(&mut self, cx: &mut Context) -> bool {
        self.heed_session_end();
        let mut blocked = false;
        if !self.mute {
            match self.outbox.poll_send(cx, &mut self.stream) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) if self.said_goodbye() => self.mute = true,
                Poll::Ready(Err(error)) => self.hang_up(error),
                Poll::Pending => blocked = true,
            }
        }
        if self.mute {
            self.outbox.abandon();
        }
        self.account.give_back(self.outbox.take_freed_bytes());
        blocked
    }

    fn heed_session_end(&mut self) {
        if let Some(failure) = self.ended.take() {
            self.hang_up(io::Error::other(failure));
        }
    }

    /// Nothing reads the socket while a request waits for admission, so nothing would meet its end.
    fn watch_for_close(&mut self, cx: &mut Context) {
        if self.leaving || !matches!(self.intake, Intake::Admission(..)) {
            return;
        }
        let closed = self.stream.descriptor().is_some_and(|socket| self.lookout.sees_close(cx, socket));
        if closed && !self.said_goodbye() {
            self.hang_up(io::ErrorKind::UnexpectedEof.into());
        }
    }

    /// Whether a client that has closed its end is known to have sent `NBD_CMD_DISC`. What waits
    /// under TLS cannot be looked at. Fencing such a client fails only writes that it has no reply to.
    fn said_goodbye(&mut self) -> bool {
        if let (false, Intake::Admission(ticket, _)) = (self.leaving, &self.intake) {
            let mut unread = self.inbox.unparsed().to_vec();
            if !self.stream.is_tls() {
                unread.extend(self.stream.descriptor().map(farewell::peek).unwrap_or_default());
            }
            self.leaving = farewell::leads_to_disconnect(ticket.request, &unread);
        }
        self.leaving
    }

    /// Starts requests until something must be waited for. `Ready` once no more will come.
    fn poll_intake(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        loop {
            self.intake = match &mut self.intake {
                Intake::Header => {
                    let header = ready!(self.inbox.poll_header(cx, &mut self.stream))?;
                    let request = Request::parse(&header)
                        .ok_or_else(|| io::Error::other("it sent something that is not an NBD request"))?;
                    if request.is_disconnect() {
                        self.inbox.close();
                        Intake::Closed
                    } else {
                        let verdict = request.check(&self.terms);
                        Intake::Admission(Ticket { request, charge: charge(&request, &verdict) }, verdict)
                    }
                }
                &mut Intake::Admission(ticket, ref verdict) => {
                    let in_flight = self.flight.len() + self.outbox.len();
                    if in_flight == MAX_IN_FLIGHT || !self.account.has_room(ticket.charge) {
                        // One of this connection's own requests will finish, and wake it.
                        return Poll::Pending;
                    }
                    ready!(self.account.poll_take(cx, ticket.charge));
                    match verdict.clone() {
                        Ok(Job::Write) => Intake::Payload(ticket),
                        Ok(job) => self.start(Order { ticket, job, payload: Bytes::new() }),
                        Err(failure) => self.refuse(ticket, failure),
                    }
                }
                &mut Intake::Payload(ticket) => {
                    let length = ticket.request.length as usize;
                    let payload = ready!(self.inbox.poll_payload(cx, &mut self.stream, length))?;
                    self.start(Order { ticket, job: Job::Write, payload })
                }
                Intake::Refused(ticket, failure, left) => {
                    ready!(self.inbox.poll_discard(cx, &mut self.stream, left))?;
                    self.outbox
                        .push(Reply::failed(&ticket.request, self.terms.structured, failure), ticket.charge);
                    Intake::Header
                }
                Intake::Closed => return Poll::Ready(Ok(())),
            }
        }
    }

    fn start(&mut self, order: Order) -> Intake {
        if let Some((reply, charge)) = self.flight.start((self.perform)(order)) {
            self.outbox.push(reply, charge);
        }
        Intake::Header
    }

    fn refuse(&mut self, ticket: Ticket, failure: Failure) -> Intake {
        let payload_bytes = ticket.request.payload_bytes();
        if payload_bytes <= MAX_SKIPPED_BYTES {
            return Intake::Refused(ticket, failure, payload_bytes as usize);
        }
        self.outbox.push(Reply::failed(&ticket.request, self.terms.structured, &failure), ticket.charge);
        self.device.fence();
        self.fault = Some(io::Error::other(failure));
        self.inbox.close();
        Intake::Closed
    }

    /// Takes no more requests, and forgets one that is half received.
    fn close_intake(&mut self) {
        self.inbox.close();
        self.account.stop_waiting();
        if let Intake::Payload(ticket) | Intake::Refused(ticket, ..) = &self.intake {
            self.account.give_back(ticket.charge as usize);
        }
        self.intake = Intake::Closed;
    }

    /// Gives up on the client. What storage is working on still runs to its end.
    fn hang_up(&mut self, error: io::Error) {
        // A client may leave right after `NBD_CMD_DISC`, and its last writes must still be made.
        if !matches!(self.intake, Intake::Closed) {
            self.device.fence();
            self.fault = Some(error);
            self.close_intake();
        }
        self.mute = true;
        self.outbox.abandon();
        self.account.give_back(self.outbox.take_freed_bytes());
    }
}

/// The most memory that a request can come to hold.
fn charge(request: &Request, verdict: &Result<Job, Failure>) -> u32 {
    REQUEST_OVERHEAD_BYTES
        + match verdict {
            Ok(Job::Read | Job::Write) => request.length,
            Ok(Job::Status { .. }) => 8 * MAX_EXTENTS as u32,
            Ok(Job::Zero | Job::Nothing) | Err(_) => 0,
        }
}
