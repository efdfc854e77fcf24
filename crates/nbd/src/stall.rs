//! Noticing a client that keeps the gateway waiting.
//!
//! Invariant: a client that keeps up costs at most one timer in each period, however many requests
//! it makes: the timer is left running when a wait ends, and moved only once it has fired.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// A client that moves less in a whole period of being waited for has stalled. Any progress at all
/// would not do, since a byte now and then could hold a buffer for ever.
const MIN_PROGRESS_BYTES: u64 = 1 << 20;

pub(crate) struct StallWatch {
    period: Duration,
    /// When the present wait is judged, and the bytes moved when it began.
    wait: Option<(Instant, u64)>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl StallWatch {
    pub fn new(period: Duration) -> Self {
        Self { period, wait: None, timer: None }
    }

    /// The gateway is not waiting for the client.
    pub fn clear(&mut self) {
        self.wait = None;
    }

    /// The gateway is waiting for the client, which has moved `moved_bytes` in its life. True once in
    /// each period that it stalls for; the task is woken in time for that.
    pub fn has_stalled(&mut self, cx: &mut Context, moved_bytes: u64) -> bool {
        let fresh = || (Instant::now() + self.period, moved_bytes);
        let (due, moved_before) = self.wait.get_or_insert_with(fresh);
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(*due)));
        let mut stalled = false;
        while timer.as_mut().poll(cx).is_ready() {
            if *due <= timer.deadline() {
                stalled = moved_bytes - *moved_before < MIN_PROGRESS_BYTES;
                (*due, *moved_before) = fresh();
            }
            timer.as_mut().reset(*due);
        }
        stalled
    }
}
