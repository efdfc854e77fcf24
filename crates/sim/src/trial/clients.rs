//! Clients: each keeps to one volume, and moves to another node when its own fails it.
//!
//! Invariant: the history hears of a write before the gateway does.

use super::Trial;
use crate::cluster::Gateway;
use crate::history::Ticket;
use crate::model::grain::{self, GRAINS_PER_BLOCK, Stamp, length_of, offset_of};
use crate::{Check, Connection, Host, Verbosity, ensure};
use futures_util::future::{select_all, try_join_all};
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use varve_cluster::NodeId;
use varve_io::{ErrorKind, Result};

/// Enough for the bulk path, which starts at an eighth of a segment.
const LARGE_BLOCKS: std::ops::RangeInclusive<usize> = 4..=20;

/// Clients of every node but the victim get no error, and wait no longer than the limit.
pub struct Promise {
    pub occasion: String,
    pub victim: Option<NodeId>,
    pub limit: Duration,
    /// The path of the coverage that counts waits of over half the limit.
    pub long_wait: &'static str,
}

pub struct Session {
    client: usize,
    volume: usize,
    connection: Connection,
    /// When the last request that succeeded began.
    proven: Cell<Instant>,
    /// Its writes that have not been acknowledged.
    doubts: RefCell<Vec<(Ticket, Range<usize>)>>,
}

impl Trial {
    /// `None` if the request fails or its client gives up, and it may.
    ///
    /// A connection that has not worked since the last faults may have been ended by them.
    async fn bounded<T>(
        &self,
        node: NodeId,
        proven: Instant,
        what: &str,
        request: impl Future<Output = Result<T>>,
    ) -> Check<Option<T>> {
        let promise = self.promise.borrow().clone();
        let sound = self.calm_since.get().is_some_and(|since| proven >= since);
        let promise = promise.filter(|promise| sound && promise.victim != Some(node));
        let patience = Duration::from_millis(self.dice.one_of(&[1500, 5200, 6000, 9000, 30_000]));
        let (began, limit) = (Instant::now(), promise.as_ref().map_or(patience, |promise| promise.limit));
        let outcome = timeout(limit, request).await;
        let failure = match outcome {
            Ok(Ok(value)) => {
                if let Some(promise) = promise {
                    self.count(if began.elapsed() > limit / 2 { promise.long_wait } else { "promises kept" });
                }
                return Ok(Some(value));
            }
            Ok(Err(error)) => {
                let allowed = match error.kind {
                    ErrorKind::Unavailable | ErrorKind::Conflict => true,
                    ErrorKind::Damaged => self.ailing.get(),
                    _ => false,
                };
                ensure!(allowed, "{what} through {node} fails with {:?}: {error}", error.kind);
                self.count("requests that failed");
                format!("fails: {error}")
            }
            Err(_) => {
                self.count("requests given up");
                format!("has no answer after {limit:?}")
            }
        };
        let failure = format!("{what} through {node} {failure}");
        self.cluster.scribe.say(Verbosity::Requests, &format!("  {failure}"));
        promise.map_or(Ok(None), |promise| Err(format!("{}, {failure}", promise.occasion)))
    }

    pub(super) async fn attach(&self, host: &Host, client: usize, volume: usize) -> Check<Option<Session>> {
        let (name, began) = (format!("v{volume}"), Instant::now());
        let what = format!("client {client}'s attach to {name}");
        self.cluster.scribe.say(Verbosity::Requests, &format!("  {what} through {}", host.id));
        let connection = self.bounded(host.id, began, &what, self.cluster.connect(host, &name)).await?;
        let (proven, doubts) = (Cell::new(began), RefCell::default());
        Ok(connection.map(|connection| Session { client, volume, connection, proven, doubts }))
    }

    async fn ask<T>(
        &self,
        session: &Session,
        what: &str,
        request: impl Future<Output = Result<T>>,
    ) -> Check<Option<T>> {
        let (node, began) = (session.connection.gateway.node, Instant::now());
        self.cluster.scribe.say(Verbosity::Requests, &format!("  {what} through {node}"));
        let answer = self.bounded(node, session.proven.get(), what, request).await?;
        if answer.is_some() {
            self.cluster.scribe.say(Verbosity::Requests, &format!("  {what} is done"));
            session.proven.set(began.max(session.proven.get()));
        }
        Ok(answer)
    }

    /// Writes, or with [`Stamp::ZERO`] zeroes. Says whether that was acknowledged.
    pub(super) async fn write(&self, session: &Session, grains: Range<usize>, stamp: Stamp) -> Check<bool> {
        let Session { client, volume, connection, doubts, .. } = session;
        let ticket = self.history.borrow_mut().begin_write(*client, *volume, grains.clone(), stamp);
        let (tick, offset) = (self.history.borrow().began(ticket), offset_of(grains.start));
        doubts.borrow_mut().push((ticket, grains.clone()));
        let what = format!("#{tick}, client {client}'s write of {} to {grains:?} of v{volume},", stamp.0);
        let write = async {
            match stamp {
                Stamp::ZERO => connection.zero(offset, length_of(&grains)).await,
                _ => connection.write(offset, grain::encode(stamp, grains.clone())).await,
            }
        };
        let acknowledged = self.ask(session, &what, write).await?.is_some();
        if acknowledged {
            self.history.borrow_mut().acknowledge(ticket);
            doubts.borrow_mut().retain(|(other, _)| *other != ticket);
            self.count("writes acknowledged");
        }
        Ok(acknowledged)
    }

    /// Says whether the read was answered.
    pub(super) async fn read(&self, session: &Session, grains: Range<usize>) -> Check<bool> {
        let Session { client, volume, connection, .. } = session;
        let began = self.history.borrow_mut().tick();
        let what = format!("#{began}, client {client}'s read of {grains:?} of v{volume},");
        let read = connection.read(offset_of(grains.start), length_of(&grains) as u32);
        let Some(bytes) = self.ask(session, &what, read).await? else { return Ok(false) };
        let stamps =
            grain::decode(&bytes, grains.clone()).map_err(|wrong| format!("{what} is wrong: {wrong}"))?;
        let mut history = self.history.borrow_mut();
        let during = began..history.tick();
        history.saw(*volume, grains.start, stamps, during);
        self.count("reads answered");
        Ok(true)
    }

    /// Mostly a block or two, and often the first few, so that requests meet.
    fn draw_range(&self) -> Range<usize> {
        let (dice, blocks) = (&self.dice, self.config.blocks);
        let first = dice.below(if dice.percent(45) { 5 } else { blocks }) * GRAINS_PER_BLOCK;
        let (start, length) = match dice.below(100) {
            ..14 => (first, dice.within(LARGE_BLOCKS) * GRAINS_PER_BLOCK),
            14..28 => (first + dice.below(GRAINS_PER_BLOCK), dice.scaled(16)),
            _ => (first, dice.one_of(&[1, 1, 1, 2]) * GRAINS_PER_BLOCK),
        };
        start..(start + length).min(blocks * GRAINS_PER_BLOCK)
    }

    /// One request after another, until one fails or it is time to connect anew.
    async fn lane(&self, session: &Session) -> Check {
        let dice = &self.dice;
        while !self.closing.get() && dice.below(40) > 0 {
            let stirred = timeout(dice.millis(0..=4000), self.stir.notified()).await.is_ok();
            for _ in 0..if stirred { dice.within(1..=4) } else { 1 } {
                let answered = match dice.below(100) {
                    ..50 => self.write(session, self.draw_range(), self.next_stamp()).await?,
                    50..55 => self.write(session, self.draw_range(), Stamp::ZERO).await?,
                    _ => self.read(session, self.draw_range()).await?,
                };
                if !answered {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn next_stamp(&self) -> Stamp {
        let stamp = Stamp(self.next_number());
        if self.config.tenancy { crate::tenancy::vary(stamp, &self.dice) } else { stamp }
    }

    /// As a real client does, it first writes again where its writes were left in doubt.
    async fn work(&self, session: &Session, again: Vec<Range<usize>>) -> Check {
        let rewrite = |grains| self.write(session, grains, self.next_stamp());
        if try_join_all(again.into_iter().map(rewrite)).await?.contains(&false) {
            return Ok(());
        }
        let lanes = (0..self.dice.one_of(&[1, 2, 2, 3])).map(|_| Box::pin(self.lane(session)));
        select_all(lanes).await.0
    }

    pub(super) async fn client(self: Rc<Self>, number: usize) -> Check {
        let (dice, volume) = (&self.dice, number % self.config.volumes);
        let mut unfenced: Vec<(Gateway, Ticket)> = Vec::new();
        // The gateway never hears that these have closed.
        let (mut again, mut half_open) = (Vec::new(), Vec::new());
        while !self.closing.get() {
            let Some(host) = self.any_serving() else {
                sleep(Duration::from_millis(500)).await;
                continue;
            };
            let is_fenced = |gateway: Gateway| gateway.node != host.id && self.cluster.is_fenced(gateway);
            let fenced: Vec<_> = unfenced.iter().filter(|it| is_fenced(it.0)).map(|it| it.1).collect();
            let Some(session) = self.attach(&host, number, volume).await? else {
                sleep(dice.millis(100..=1000)).await;
                continue;
            };
            unfenced.retain(|(_, ticket)| !fenced.contains(ticket));
            for ticket in fenced {
                self.history.borrow_mut().fence(ticket);
                self.count("writes in doubt that were fenced");
            }
            self.work(&session, std::mem::take(&mut again)).await?;
            for (ticket, grains) in session.doubts.take() {
                unfenced.push((session.connection.gateway, ticket));
                again.extend(dice.percent(80).then_some(grains));
                self.count("writes left in doubt");
            }
            half_open.extend(dice.percent(40).then_some(session.connection));
            sleep(dice.millis(0..=50)).await;
        }
        Ok(())
    }

    /// Wakes the clients, and returns while their requests are under way.
    pub(super) async fn stir(&self) {
        self.stir.notify_waiters();
        sleep(self.dice.millis(0..=15)).await;
    }

    /// Holds the cluster to `promise` during `work`, and until the requests begun by then have ended.
    pub(super) async fn under<T>(&self, promise: Promise, work: impl Future<Output = Check<T>>) -> Check<T> {
        let promise = Rc::new(promise);
        self.promise.replace(Some(promise.clone()));
        // So that the connections which still work have shown it.
        self.stir.notify_waiters();
        sleep(Duration::from_millis(200)).await;
        self.stir().await;
        let value = work.await?;
        self.stir().await;
        self.promise.take();
        while Rc::strong_count(&promise) > 1 {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(value)
    }
}
