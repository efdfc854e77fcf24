//! One process among several in a runtime: a set of tasks that can be paused, or dropped at once.
//!
//! The runtime must not be a `LocalRuntime`, which would take every `spawn_local` for itself.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use tokio::task::{JoinHandle, LocalSet};

pub struct Process {
    tasks: RefCell<Option<LocalSet>>,
    paused: Cell<bool>,
    driver: Cell<Option<Waker>>,
}

impl Process {
    pub fn new() -> Self {
        Self { tasks: RefCell::new(Some(LocalSet::new())), paused: Cell::new(false), driver: Cell::new(None) }
    }

    /// For callers outside the process. `None` if it has ended.
    pub fn spawn<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> Option<JoinHandle<T>> {
        self.tasks.borrow().as_ref().map(|tasks| tasks.spawn_local(task))
    }

    /// Runs its tasks, unless it is paused. Ready once it has ended.
    pub fn drive(&self, context: &mut Context<'_>) -> Poll<()> {
        let Some(tasks) = &mut *self.tasks.borrow_mut() else { return Poll::Ready(()) };
        self.driver.set(Some(context.waker().clone()));
        if !self.paused.get() {
            // A set that has no tasks just now is still alive.
            let _ = Pin::new(tasks).poll(context);
        }
        Poll::Pending
    }

    pub fn is_paused(&self) -> bool {
        self.paused.get()
    }

    /// The clock runs on meanwhile, so to the process it jumps.
    pub fn pause(&self, paused: bool) {
        self.paused.set(paused);
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    pub fn end(&self) {
        drop(self.tasks.take());
        self.driver.take().into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::rc::Rc;
    use std::time::Duration;
    use tokio::task::spawn_local;
    use tokio::time::sleep;

    #[test]
    fn a_task_s_own_tasks_pause_and_end_with_its_process() {
        let (process, beats) = (Rc::new(Process::new()), Rc::new(Cell::new(0)));
        let (driven, counted) = (process.clone(), beats.clone());
        let beat = async move {
            loop {
                sleep(Duration::from_millis(300)).await;
                counted.set(counted.get() + 1);
            }
        };
        LocalSet::new().block_on(&crate::cluster::runtime(), async {
            spawn_local(std::future::poll_fn(move |context| driven.drive(context)));
            process.spawn(async { drop(spawn_local(beat)) });
            for (paused, expected) in [(false, 3), (true, 3), (false, 7)] {
                process.pause(paused);
                sleep(Duration::from_secs(1)).await;
                assert_eq!(beats.get(), expected);
            }
            process.end();
            assert_eq!(Rc::strong_count(&beats), 1);
        });
    }
}
