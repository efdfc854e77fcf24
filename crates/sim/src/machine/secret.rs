//! The file in which a node keeps its own secret. It outlives any crash, as its writes are atomic.

use super::Machine;
use std::fmt;
use std::sync::Arc;
use varve_io::{LocalFuture, Result};
use varve_node::{SecretSource, Secrets};

struct SecretFile(Machine);

impl Machine {
    pub fn secret_file(&self) -> Arc<dyn SecretSource> {
        Arc::new(SecretFile(self.clone()))
    }

    /// Returns what the file held.
    pub fn replace_secrets(&self, secrets: Secrets) -> Secrets {
        std::mem::replace(&mut self.hardware().secrets, secrets)
    }
}

impl fmt::Display for SecretFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the secret file")
    }
}

impl SecretSource for SecretFile {
    fn read(&self) -> LocalFuture<'_, Result<Secrets>> {
        Box::pin(async { Ok(self.0.hardware().secrets.clone()) })
    }

    fn is_own(&self) -> bool {
        true
    }

    fn write(&self, secrets: Secrets) -> LocalFuture<'_, Result<()>> {
        self.0.replace_secrets(secrets);
        Box::pin(async { Ok(()) })
    }
}
