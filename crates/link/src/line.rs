//! The mount's side of one connection.
//!
//! Invariant: every call ends. A line that has calls under way and stays silent is given up, and they
//! all fail. Silence is counted in ticks, so a pause of this process is not held against the node.

use crate::frame::{ALIVE, Frame, Inbox, Outbox};
use crate::handshake::Channel;
use crate::{IDLE_TICKS, SILENT_TICKS, TICK};
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Poll, Waker};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

pub struct Line {
    outbox: RefCell<Outbox>,
    /// Each caller bounds its own calls, which bounds these. `None` once the line has ended.
    calls: RefCell<Option<BTreeMap<u64, oneshot::Sender<Frame>>>>,
    last_call: Cell<u64>,
    task: Cell<Option<Waker>>,
}

impl Line {
    pub fn new(channel: &Channel) -> Self {
        Self {
            outbox: Outbox::new(channel.is_summed).into(),
            calls: Some(BTreeMap::new()).into(),
            last_call: ALIVE.into(),
            task: None.into(),
        }
    }

    /// All calls of one turn of the event loop leave together. `None` if the line is lost, and the
    /// request may then have run.
    pub async fn call(&self, body: &[u8], data: &Bytes, reply_bytes: u32) -> Option<Frame> {
        let (call, (reply, outcome)) = (self.last_call.get() + 1, oneshot::channel());
        self.last_call.set(call);
        self.calls.borrow_mut().as_mut()?.insert(call, reply);
        self.outbox.borrow_mut().push(call, reply_bytes, body, std::slice::from_ref(data));
        if let Some(task) = self.task.take() {
            task.wake();
        }
        outcome.await.ok()
    }

    /// Its calls fail, and nothing more is sent.
    pub fn close(&self) {
        self.calls.take();
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    /// Returns `Ok` once the line has been closed, or has long been idle.
    pub async fn carry(&self, Channel { mut stream, is_summed }: Channel) -> io::Result<()> {
        let (mut inbox, mut tick) = (Inbox::new(is_summed), pin!(sleep(TICK)));
        let (mut idle_ticks, mut silent_ticks, mut seen_call) = (0, 0, ALIVE);
        let outcome = poll_fn(|context| {
            let (mut calls, mut outbox) = (self.calls.borrow_mut(), self.outbox.borrow_mut());
            let Some(calls) = calls.as_mut() else { return Poll::Ready(Ok(())) };
            outbox.send(context, &mut stream)?;
            while let Poll::Ready(frame) = inbox.poll_frame(context, &mut stream)? {
                if let Some(caller) = calls.remove(&frame.header.call) {
                    // It may have stopped waiting.
                    let _ = caller.send(frame);
                }
            }
            while tick.as_mut().poll(context).is_ready() {
                tick.as_mut().reset(Instant::now() + TICK);
                let is_used = std::mem::replace(&mut seen_call, self.last_call.get()) != seen_call;
                idle_ticks = if is_used || !calls.is_empty() { 0 } else { idle_ticks + 1 };
                let is_silent = !std::mem::take(&mut inbox.heard) && !calls.is_empty();
                silent_ticks = if is_silent { silent_ticks + 1 } else { 0 };
                if silent_ticks >= SILENT_TICKS {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "it has fallen silent")));
                }
                if idle_ticks > IDLE_TICKS {
                    return Poll::Ready(Ok(()));
                }
                if !calls.is_empty() && outbox.is_empty() {
                    outbox.push(ALIVE, 0, &[], &[]);
                    outbox.send(context, &mut stream)?;
                }
            }
            self.task.set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await;
        self.close();
        outcome
    }
}
