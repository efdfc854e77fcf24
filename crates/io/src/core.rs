//! A core: one thread with its own event loop and io_uring.

use std::io;
use std::pin::Pin;
use std::thread::JoinHandle;

/// A future that stays on the core that made it.
pub type LocalFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

pub type Main = Box<dyn FnOnce() -> LocalFuture<'static, ()> + Send>;

/// Runs `main` on a new core, which ends with it.
pub fn start_core(name: String, main: Main) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(64)
            .build_local(Default::default())
            .expect("a core needs an event loop");
        runtime.block_on(async {
            crate::ring::install();
            main().await;
        });
        // A hung drive may hold a blocking thread for ever.
        runtime.shutdown_background();
    })
}

/// Lets clients' work run. Background loops call this every few tens of microseconds.
pub async fn breathe() {
    tokio::task::yield_now().await;
}
