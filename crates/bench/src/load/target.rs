//! What a client needs of a protocol.

use crate::workload::Operation;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::rc::Rc;
use std::task::{Context, Poll};
use varve_io::LocalFuture;

/// The bytes that an operation has moved, or why it has failed.
pub type Moved = Result<u64, String>;

pub trait Target {
    /// A slot is below the depth, and holds one operation at a time.
    fn start(&mut self, slot: usize, operation: Operation);

    /// The next operation to end, while there is one in flight. After an error all of them are lost.
    fn poll_end(&mut self, context: &mut Context) -> Poll<Result<(usize, Moved), String>>;
}

/// A protocol whose operations know nothing of each other.
pub trait Perform: 'static {
    fn perform(&self, operation: Operation) -> impl Future<Output = Moved>;

    fn into_target(self) -> Box<dyn Target>
    where
        Self: Sized,
    {
        Box::new(Concurrent { performer: Rc::new(self), running: FuturesUnordered::new() })
    }
}

struct Concurrent<P> {
    performer: Rc<P>,
    running: FuturesUnordered<LocalFuture<'static, (usize, Moved)>>,
}

impl<P: Perform> Target for Concurrent<P> {
    fn start(&mut self, slot: usize, operation: Operation) {
        let performer = self.performer.clone();
        self.running.push(Box::pin(async move { (slot, performer.perform(operation).await) }));
    }

    fn poll_end(&mut self, context: &mut Context) -> Poll<Result<(usize, Moved), String>> {
        self.running.poll_next_unpin(context).map(|ended| Ok(ended.expect("one is in flight")))
    }
}
