//! Prints the node's own log among the lines of a trace.

use std::cell::Cell;
use std::fmt;
use tokio::time::Instant;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use varve_cluster::NodeId;

struct Printer;

thread_local!(static SPEAKER: Cell<Option<(NodeId, Instant)>> = const { Cell::new(None) });

/// Marks what `work` prints as this node's, in a cluster that `began` then.
pub fn speak_as<T>(node: NodeId, began: Instant, work: impl FnOnce() -> T) -> T {
    let before = SPEAKER.replace(Some((node, began)));
    let value = work();
    SPEAKER.set(before);
    value
}

pub fn speaker() -> String {
    SPEAKER.get().map(|(node, _)| format!("{node}: ")).unwrap_or_default()
}

/// Runs `work`, and prints all that the node logs on this thread meanwhile.
pub fn print_log<T>(work: impl FnOnce() -> T) -> T {
    tracing::subscriber::with_default(Printer, work)
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let level = event.metadata().level();
        let lead = match SPEAKER.get() {
            Some((node, began)) => format!("{:>9.3}   {level} {node}:", began.elapsed().as_secs_f64()),
            None => format!("{:>9}  ", level.as_str()),
        };
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| println!("{lead} {value:?}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
