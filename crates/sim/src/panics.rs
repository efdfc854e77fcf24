//! The runtime swallows a task's panic, which in a real node ends the process.

use crate::Check;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

thread_local!(static PANIC: RefCell<Option<String>> = const { RefCell::new(None) });

/// The first panic of any task in `run` is a violation.
pub fn catch(run: impl FnOnce() -> Check) -> Check {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| panic.to_string()));
            usual(panic);
        }));
    });
    PANIC.take();
    let verdict = catch_unwind(AssertUnwindSafe(run));
    PANIC.take().map_or_else(|| verdict.unwrap_or_else(|_| Err("the run panicked".to_owned())), Err)
}

pub fn seen() -> bool {
    PANIC.with_borrow(Option::is_some)
}
