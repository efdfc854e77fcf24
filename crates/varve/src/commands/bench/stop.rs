//! Ctrl-C during a benchmark. The first asks the work to stop and tidy up; the second does not wait.

use crate::error::{Context, Error, Result};
use crate::output;
use crate::process::StopSignals;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn is_asked(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Work asks between requests. One that was dropped could create something after the tidying.
    pub fn check(&self) -> Result<()> {
        if self.is_asked() { Err(Error::new("interrupted", "it was interrupted")) } else { Ok(()) }
    }

    /// `advice` says how to remove what a second signal leaves behind.
    pub async fn watch<T>(&self, advice: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut signals = StopSignals::catch().context("cannot catch signals")?;
        let twice = async {
            signals.next().await;
            self.0.store(true, Relaxed);
            output::note("Stopping, and removing the scratch data.");
            signals.next().await;
        };
        tokio::select! {
            result = work => result,
            () = twice => Err(Error::new("interrupted", format!("stopped at once; {advice}"))),
        }
    }
}
