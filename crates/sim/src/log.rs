//! Prints the node's own log among the lines of a trace.

use std::fmt;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

struct Printer;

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
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| println!("{:>9}   {value:?}", level.as_str()));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
