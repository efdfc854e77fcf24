//! One connection, which its users take in turn on a thread that may block.
//!
//! Invariant: a source that hangs ties up one thread, and keeps nobody waiting for much over [`PATIENCE`].

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(15);
/// After a failure that has taken this long, others fail at once for as long again.
const SLOW: Duration = Duration::from_secs(2);
/// One that was left open by mistake is closed after this time.
const IDLE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
enum State {
    Idle(Instant),
    Busy(Instant),
    Failed(Instant),
}

pub struct Slot<C> {
    connection: Arc<tokio::sync::Mutex<Option<C>>>,
    state: Mutex<State>,
}

async fn close_when_idle<C: Send + 'static>(slot: Weak<Slot<C>>) {
    loop {
        sleep(IDLE / 4).await;
        let Some(slot) = slot.upgrade() else { return };
        if matches!(*slot.state(), State::Idle(since) if since.elapsed() >= IDLE) {
            drop(slot.connection.try_lock().map(|mut connection| connection.take()));
        }
    }
}

impl<C: Send + 'static> Slot<C> {
    pub fn new() -> Arc<Self> {
        let slot = Arc::new(Self { connection: Arc::default(), state: State::Idle(Instant::now()).into() });
        tokio::spawn(close_when_idle(Arc::downgrade(&slot)));
        slot
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self) -> io::Result<()> {
        match *self.state() {
            State::Busy(since) if since.elapsed() >= PATIENCE => Err(io::Error::other("it gives no answer")),
            State::Failed(since) if since.elapsed() < SLOW => Err(io::Error::other("it gives no answer")),
            _ => Ok(()),
        }
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.check().is_err() || self.connection.try_lock().is_ok_and(|connection| connection.is_some())
    }

    /// A failure closes the connection.
    pub async fn run<T: Send + 'static>(
        self: Arc<Self>,
        open: impl FnOnce() -> io::Result<C> + Send + 'static,
        work: impl FnOnce(&mut C) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let slot = self.clone();
        let mut running = pin!(async move {
            let mut kept = slot.connection.clone().lock_owned().await;
            slot.check()?;
            let run = move || {
                let began = Instant::now();
                *slot.state() = State::Busy(began);
                let outcome = kept
                    .take()
                    .map_or_else(open, Ok)
                    .and_then(|mut open| work(&mut open).inspect(|_| *kept = Some(open)));
                let then =
                    if outcome.is_err() && began.elapsed() >= SLOW { State::Failed } else { State::Idle };
                *slot.state() = then(Instant::now());
                outcome
            };
            tokio::task::spawn_blocking(run).await?
        });
        loop {
            self.check()?;
            if let Ok(outcome) = timeout(SLOW / 4, &mut running).await {
                return outcome;
            }
        }
    }
}
