//! One client: keeps its target supplied with operations, and times them.

use super::target::{Moved, Target};
use crate::job::{Job, Length, Tally};
use crate::pace::{Pace, Schedule, Turn};
use crate::workload::Operations;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use tokio::io::{Interest, unix::AsyncFd};
use varve_io::{Result, entropy, error};

/// Longer than a request waits for a cluster that cannot serve it.
const PATIENCE: Duration = Duration::from_secs(200);

/// By all the clients of one process.
#[derive(Default)]
pub struct Shared {
    /// Counted only in a job of so many operations, whose speed is of no interest.
    pub ended: AtomicU64,
    pub stops: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub origin: Instant,
    pub opens: Instant,
    pub closes: Option<Instant>,
}

impl Timing {
    fn nanos(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }
}

/// The runtime's own timers round up to a millisecond, which would count as latency.
struct Alarm {
    timer: AsyncFd<OwnedFd>,
    set_for: Option<u64>,
}

impl Alarm {
    fn new() -> std::io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // SAFETY: it gets the descriptor to own, so that stays open for as long as it is registered.
        let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
        Ok(Self { timer, set_for: None })
    }

    /// It may ring early, for a time that was set before.
    fn poll(&mut self, context: &mut Context, now: u64, due: u64) -> Poll<()> {
        if self.set_for.replace(due) != Some(due) {
            let it_value = Duration::from_nanos(due - now).try_into().expect("a step is shorter than that");
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
                .expect("the timer and its time are valid");
        }
        ready!(self.timer.poll_read_ready(context)).expect("the runtime is running").clear_ready();
        self.set_for = None;
        Poll::Ready(())
    }
}

pub struct Client {
    target: Box<dyn Target>,
    operations: Operations,
    schedule: Option<Schedule>,
    alarm: Alarm,
    /// `None` in a job that is timed.
    left: Option<u64>,
    /// For each slot, since when its operation counts, and whether it writes.
    slots: Vec<(u64, bool)>,
    free: Vec<usize>,
    shared: Arc<Shared>,
}

impl Client {
    pub fn new(
        job: &Job,
        target: Box<dyn Target>,
        schedule: Option<Schedule>,
        shared: Arc<Shared>,
    ) -> Result<Self> {
        Ok(Self {
            target,
            operations: Operations::new(job.workload, job.items, entropy()),
            schedule,
            alarm: Alarm::new().map_err(|cause| error!(Unavailable, "cannot make a timer: {cause}"))?,
            left: if let Length::Operations(count) = job.length { Some(count) } else { None },
            slots: vec![(0, false); job.depth as usize],
            free: (0..job.depth as usize).collect(),
            shared,
        })
    }

    pub async fn run(mut self, timing: Timing) -> Tally {
        let window = timing.nanos(timing.opens)..timing.closes.map_or(u64::MAX, |time| timing.nanos(time));
        let (mut pace, mut now) = (Pace::new(window, self.schedule), timing.nanos(Instant::now()));
        let (mut watchdog, mut answered) = (pin!(tokio::time::sleep(PATIENCE)), now);
        loop {
            let due = self.start_due(&mut pace, now);
            let in_flight = (self.slots.len() - self.free.len()) as u64;
            if in_flight == 0 && due.is_none() {
                return pace.finish();
            }
            let ended = poll_fn(|context| {
                if in_flight > 0
                    && let Poll::Ready(ended) = self.target.poll_end(context)
                {
                    return Poll::Ready(Some(ended));
                }
                let now = || timing.nanos(Instant::now());
                let rings = due.is_some_and(|due| match now() {
                    now if now < due => self.alarm.poll(context, now, due).is_ready(),
                    _ => true,
                });
                if rings || watchdog.as_mut().poll(context).is_ready() {
                    Poll::Ready(None)
                } else {
                    Poll::Pending
                }
            });
            let ended = ended.await;
            now = timing.nanos(Instant::now());
            match ended {
                Some(Ok((slot, moved))) => self.end(&mut pace, slot, moved, now),
                Some(Err(why)) => {
                    pace.fail(in_flight, why);
                    return pace.finish();
                }
                None if in_flight > 0 => {
                    let Some(left) = PATIENCE.checked_sub(Duration::from_nanos(now - answered)) else {
                        pace.fail(in_flight, format!("no answer has come in {} s", PATIENCE.as_secs()));
                        return pace.finish();
                    };
                    if watchdog.is_elapsed() {
                        watchdog.as_mut().reset(tokio::time::Instant::now() + left);
                    }
                    continue;
                }
                None if watchdog.is_elapsed() => {
                    watchdog.as_mut().reset(tokio::time::Instant::now() + PATIENCE)
                }
                None => {}
            }
            answered = now;
        }
    }

    /// Returns when the next is due, if there is room for it and it is only a matter of time.
    fn start_due(&mut self, pace: &mut Pace, now: u64) -> Option<u64> {
        while self.left != Some(0) && !self.shared.stops.load(Relaxed) {
            let slot = *self.free.last()?;
            let since = match pace.turn(now) {
                Turn::Since(since) => since,
                Turn::WaitUntil(due) => return Some(due),
                Turn::Over => break,
            };
            let operation = self.operations.draw();
            self.free.pop();
            self.slots[slot] = (since, operation.verb.is_write());
            self.left = self.left.map(|left| left - 1);
            self.target.start(slot, operation);
        }
        None
    }

    fn end(&mut self, pace: &mut Pace, slot: usize, moved: Moved, now: u64) {
        let (since, is_write) = self.slots[slot];
        self.free.push(slot);
        if self.left.is_some() {
            self.shared.ended.fetch_add(1, Relaxed);
        }
        match moved {
            Ok(bytes) => pace.succeed(since..now, is_write, bytes),
            Err(why) => {
                // Nothing can be measured on data that is only partly there.
                self.left = self.left.map(|_| 0);
                pace.fail(1, why);
            }
        }
    }
}
