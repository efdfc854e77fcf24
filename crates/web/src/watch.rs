//! How long a connection has kept the server waiting.
//!
//! Time is counted in the ticks of one slow timer, so that a request costs no timer of its own.

use std::cell::Cell;
use std::time::Duration;

use crate::config::Limits;

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Idle,
    Head,
    Serving,
}

#[derive(Default)]
pub(crate) struct Watch {
    phase: Cell<Phase>,
    phase_ticks: Cell<u32>,
    /// Set while the socket takes no bytes.
    blocked_ticks: Cell<Option<u32>>,
}

impl Watch {
    fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.phase_ticks.set(0);
    }

    pub fn received(&self) {
        if self.phase.get() == Phase::Idle {
            self.enter(Phase::Head);
        }
    }

    pub fn requested(&self) {
        self.enter(Phase::Serving);
    }

    pub fn answered(&self) {
        self.enter(Phase::Idle);
    }

    pub fn blocked(&self) {
        self.blocked_ticks.set(self.blocked_ticks.get().or(Some(0)));
    }

    pub fn flushed(&self) {
        self.blocked_ticks.set(None);
    }

    pub fn sent(&self) {
        self.flushed();
        if self.phase.get() == Phase::Idle {
            self.phase_ticks.set(0);
        }
    }

    /// Returns when the client has overstayed a limit.
    pub async fn expired(&self, limits: &Limits) {
        let tick = limits.head_time / 4;
        loop {
            tokio::time::sleep(tick).await;
            let (ticks, limit) = match (self.blocked_ticks.get(), self.phase.get()) {
                (Some(ticks), _) => {
                    self.blocked_ticks.set(Some(ticks + 1));
                    (ticks, limits.stall_time)
                }
                (None, phase) => {
                    let limit = match phase {
                        Phase::Idle => limits.idle_time,
                        Phase::Head => limits.head_time,
                        Phase::Serving => Duration::MAX,
                    };
                    (self.phase_ticks.replace(self.phase_ticks.get() + 1), limit)
                }
            };
            if tick * ticks >= limit {
                return;
            }
        }
    }
}
