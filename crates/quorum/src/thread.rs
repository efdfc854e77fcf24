//! The one thread on which this crate works.
//!
//! Invariant: it lives as long as the process. etcd is started from it, and the kernel kills etcd
//! when the *thread* that started it ends.

use std::sync::LazyLock;
use tokio::runtime::{Builder, Handle};

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let (reply, handle) = std::sync::mpsc::channel();
    let main = move || {
        let runtime = Builder::new_current_thread().enable_all().build_local(Default::default());
        let runtime = runtime.expect("the quorum needs an event loop");
        reply.send(runtime.handle().clone()).expect("the caller waits");
        runtime.block_on(std::future::pending::<()>());
    };
    std::thread::Builder::new().name("quorum".to_owned()).spawn(main).expect("the quorum needs a thread");
    handle.recv().expect("the thread answers")
});

pub fn runtime() -> Handle {
    RUNTIME.clone()
}

/// Runs `work` to its end on the thread, even if the caller stops waiting.
pub async fn run<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let task = RUNTIME.spawn(async move {
        let local = tokio::task::spawn_local(async move { work().await });
        local.await
    });
    task.await.flatten().expect("a panic ends the process")
}

/// For `fsync` and the like: a stall of the thread would stall every lease and etcd's elections.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    RUNTIME.spawn_blocking(work).await.expect("a panic ends the process")
}
