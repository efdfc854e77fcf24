//! Keeps two writers of one backup apart. Each puts an object down, and goes on only if it finds no other.
//!
//! A writer that finds a stale one removes it, and each looks for its own before it adds or removes a point.

use crate::shelf::Shelf;
use crate::{digest, now_unix};
use bytes::Bytes;
use varve_io::{Result, fail};

const SPACE: &str = "locks";
const RENEW_SECONDS: u64 = 300;
const STALE_SECONDS: u64 = 1800;

pub struct Lock {
    shelf: Shelf,
    name: String,
    since_unix: u64,
}

/// The same for the processes that can see each other's numbers.
fn host() -> Option<u64> {
    let (boot, processes) = (
        std::fs::read("/proc/sys/kernel/random/boot_id").ok()?,
        std::fs::read_link("/proc/self/ns/pid").ok()?,
    );
    Some(digest(&[&boot, processes.as_os_str().as_encoded_bytes()]))
}

/// `None` for what is no lock.
fn is_stale(name: &str) -> Option<bool> {
    let [unix, their_host, process, _] =
        name.split('-').map(|part| part.parse::<u64>().ok()).collect::<Option<Vec<_>>>()?[..]
    else {
        return None;
    };
    let has_died = Some(their_host) == host() && !std::path::Path::new(&format!("/proc/{process}")).exists();
    Some(has_died || now_unix().abs_diff(unix) > STALE_SECONDS)
}

impl Lock {
    async fn put_down(shelf: &Shelf) -> Result<Self> {
        let since_unix = now_unix();
        let name = format!(
            "{since_unix}-{}-{}-{}",
            host().unwrap_or(0),
            std::process::id(),
            u32::from_le_bytes(crate::random()?)
        );
        shelf.put(SPACE, &name, Bytes::from_static(b"locked\n")).await?;
        Ok(Self { shelf: shelf.clone(), name, since_unix })
    }

    pub async fn take(shelf: &Shelf) -> Result<Self> {
        let lock = Self::put_down(shelf).await?;
        for other in shelf.list(SPACE).await?.into_iter().filter(|other| *other != lock.name) {
            match is_stale(&other) {
                Some(true) => shelf.remove(SPACE, &other).await?,
                Some(false) => {
                    lock.release().await;
                    fail!(
                        Conflict,
                        "another command is writing to this backup; if that has died, its lock lapses within 30 minutes"
                    );
                }
                None => {}
            }
        }
        Ok(lock)
    }

    pub(crate) async fn check(&mut self) -> Result<()> {
        let renewed = if now_unix().abs_diff(self.since_unix) >= RENEW_SECONDS {
            Some(Self::put_down(&self.shelf).await?)
        } else {
            None
        };
        let is_held = self.shelf.get(SPACE, &self.name).await?.is_some();
        match renewed {
            Some(renewed) if is_held => std::mem::replace(self, renewed).release().await,
            Some(renewed) => renewed.release().await,
            None => {}
        }
        if !is_held {
            fail!(
                Conflict,
                "this command was held up for so long that another has taken the backup over; run it again"
            );
        }
        Ok(())
    }

    /// As [`Self::check`], but it does nothing until the lock has to be renewed.
    pub async fn keep(&mut self) -> Result<()> {
        if now_unix().abs_diff(self.since_unix) >= RENEW_SECONDS { self.check().await } else { Ok(()) }
    }

    /// One that stays behind goes stale.
    pub async fn release(self) {
        let _ = self.shelf.remove(SPACE, &self.name).await;
    }
}
