//! The answering side of one core.
//!
//! Invariants: a request that has begun runs to its end, whatever becomes of its link. Only members
//! of this cluster and generation are served. Requests under way stay within their lane's budget,
//! beyond one for each link.

use crate::frame::{HELLO, Header, Inbox, Outbox, PING, PONG, REFUSAL, REPLY};
use crate::life::meet;
use crate::message::{Lane, Message, Request};
use crate::network::{Incoming, Stream};
use crate::{Directory, Hello, PROTOCOL, TICK};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use varve_cluster::NodeId;
use varve_io::sabotage::{Fault, broken};

const LANE_BYTES: usize = 12 << 20;
/// A link takes no more requests while this much of its replies is unsent.
const UNSENT_BYTES: usize = 4 << 20;
/// Charged to every request beside its data.
const REQUEST_BYTES: usize = 2 << 10;
const GREETING_TIME: Duration = Duration::from_secs(10);
/// Twice as long as a caller keeps an idle link.
const IDLE_TICKS: u32 = 240;

/// Starts a request. `None` if it is malformed.
type Method = Box<dyn Fn(&Rc<Caller>, u64, Message) -> Option<()>>;

pub struct Server {
    directory: Arc<dyn Directory>,
    methods: BTreeMap<u32, Method>,
    lane_bytes: [Rc<Cell<usize>>; 4],
}

/// One link, as its requests know it.
struct Caller {
    outbox: RefCell<Outbox>,
    requests: Cell<usize>,
    lane_bytes: Rc<Cell<usize>>,
}

impl Server {
    pub fn new(directory: Arc<dyn Directory>) -> Self {
        Self { directory, methods: BTreeMap::new(), lane_bytes: Default::default() }
    }

    /// A link's requests begin in the order in which they were sent.
    pub fn answer<R: Request, F: Future<Output = R::Reply> + 'static>(
        &mut self,
        run: impl Fn(R) -> F + 'static,
    ) {
        let start = move |caller: &Rc<Caller>, call, message: Message| {
            let bytes = REQUEST_BYTES + message.body.len() + message.data.len();
            let request: R = message.decode()?;
            let (bytes, caller) = (bytes + request.reply_bytes().min(LANE_BYTES), caller.clone());
            caller.requests.update(|count| count + 1);
            caller.lane_bytes.update(|used| used + bytes);
            let running = run(request);
            tokio::task::spawn_local(async move {
                let reply = running.await;
                caller.requests.update(|count| count - 1);
                caller.lane_bytes.update(|used| used - bytes);
                caller.outbox.borrow_mut().push(REPLY, call, &reply);
            });
            Some(())
        };
        let taken = self.methods.insert(R::METHOD.into(), Box::new(start));
        assert!(taken.is_none(), "method {} is used twice", R::METHOD);
    }

    /// Serves a connection until it ends.
    pub async fn serve(&self, incoming: Incoming) {
        let outcome = async {
            let mut inbox = Inbox::default();
            let greet = async {
                let (node, mut stream) = incoming().await?;
                let lane = self.greet(node, &mut stream, &mut inbox).await?;
                io::Result::Ok((node, stream, lane))
            };
            let (node, stream, lane) = timeout(GREETING_TIME, greet).await??;
            self.carry(node, stream, inbox, lane).await
        };
        if let Err(error) = outcome.await {
            tracing::debug!("a link from another node has ended: {error}");
        }
    }

    fn knows(&self, node: NodeId) -> bool {
        self.directory.address(node).is_some() || broken(Fault::TrustStrangers)
    }

    async fn greet(&self, node: NodeId, stream: &mut Stream, inbox: &mut Inbox) -> io::Result<Lane> {
        let (_, message) = poll_fn(|context| inbox.poll_next(context, stream)).await?;
        // A node that has just joined may be ahead of this one's map.
        for _ in 0..20 {
            if self.knows(node) {
                break;
            }
            self.directory.wonder();
            sleep(Duration::from_millis(50)).await;
        }
        let why = match message.decode::<Hello>().filter(|hello| hello.protocol == PROTOCOL) {
            None => format!("this release speaks protocol {PROTOCOL}; run the same release on both"),
            Some(hello) if hello.cluster != self.directory.cluster() && !broken(Fault::TrustStrangers) => {
                "the two are of different clusters or generations; restart the one that missed a recovery"
                    .into()
            }
            Some(_) if !self.knows(node) => format!("{node} is not a member"),
            Some(hello) => {
                meet(&*self.directory, node, hello.life);
                return Ok(hello.lane);
            }
        };
        let mut outbox = Outbox::default();
        outbox.push(REFUSAL, 0, &why);
        poll_fn(|context| outbox.poll_send(context, stream)).await?;
        Err(io::Error::other(why))
    }

    async fn carry(&self, node: NodeId, mut stream: Stream, mut inbox: Inbox, lane: Lane) -> io::Result<()> {
        let lane_bytes = self.lane_bytes[lane as usize].clone();
        let caller = Rc::new(Caller { outbox: RefCell::default(), requests: Cell::new(0), lane_bytes });
        caller.outbox.borrow_mut().push(HELLO, 0, &self.directory.lives().own);
        let is_full = || {
            (caller.requests.get() > 0 && caller.lane_bytes.get() >= LANE_BYTES)
                || caller.outbox.borrow().bytes >= UNSENT_BYTES
        };
        let (mut tick, mut quiet_ticks) = (pin!(sleep(TICK)), 0);
        poll_fn(|context| {
            let _ = caller.outbox.borrow_mut().poll_send(context, &mut stream)?;
            while !is_full()
                && let Poll::Ready((header, message)) = inbox.poll_next(context, &mut stream)?
            {
                self.start(&caller, header, message)?;
            }
            while tick.as_mut().poll(context).is_ready() {
                tick.as_mut().reset(Instant::now() + TICK);
                let busy = std::mem::take(&mut inbox.heard) || caller.requests.get() > 0;
                quiet_ticks = if busy { 0 } else { quiet_ticks + 1 };
                if quiet_ticks > IDLE_TICKS || !self.knows(node) {
                    return Poll::Ready(Ok(()));
                }
                // The caller's pings are not being read.
                if is_full() {
                    caller.outbox.borrow_mut().push(PONG, 0, &());
                }
            }
            let was_full = is_full();
            let _ = caller.outbox.borrow_mut().poll_send(context, &mut stream)?;
            caller.outbox.borrow_mut().task = Some(context.waker().clone());
            if was_full && !is_full() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    fn start(&self, caller: &Rc<Caller>, header: Header, message: Message) -> io::Result<()> {
        let method = header.method.get();
        if method == u32::from(PING) {
            caller.outbox.borrow_mut().push(PONG, 0, &());
            return Ok(());
        }
        let started = self.methods.get(&method).and_then(|start| start(caller, header.call.get(), message));
        started.ok_or_else(|| io::Error::other(format!("a call of method {method} is not understood")))
    }
}
