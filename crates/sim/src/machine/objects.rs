//! A simulated Ceph pool and S3 bucket. They never lose or harm an object, but they have outages, in
//! which a request may take effect although it fails. Each request is an I/O at which a crash can come.

use super::Machine;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use varve_cluster::{CephRecord, ColdRecord, Epoch};
use varve_pool::{Backends, Bucket, Objects, Outcome, PoolError, Rados, Standing};

pub const OUTAGE: &str = "the simulated objects are away";

/// By space and name, each with its epoch.
type Contents = BTreeMap<(String, String), (Epoch, Vec<u8>)>;

#[derive(Default)]
pub(super) struct Yard {
    contents: Contents,
    down_until: Duration,
    impersonated: bool,
    refusal: Option<PoolError>,
}

impl Machine {
    /// An outage of no length ends the present one.
    pub fn cut_off_objects(&self, lasting: Duration) {
        let hardware = &mut *self.hardware();
        hardware.yard.down_until = hardware.now() + lasting;
    }

    /// While this is set, something else answers reads with a page of its own, and drops what is put.
    pub fn impersonate_bucket(&self, impersonated: bool) {
        self.hardware().yard.impersonated = impersonated;
    }

    /// While this is set, reads of objects fail with it, although their service seems well.
    pub fn refuse_object_reads(&self, refusal: Option<PoolError>) {
        self.hardware().yard.refusal = refusal;
    }

    pub fn objects_are_away(&self) -> bool {
        let hardware = self.hardware();
        hardware.now() < hardware.yard.down_until
    }

    pub fn object_bytes(&self) -> usize {
        self.hardware().yard.contents.values().map(|(_, bytes)| bytes.len()).sum()
    }

    fn request<T: 'static>(
        &self,
        (space, name): (&str, &str),
        act: impl FnOnce(&mut Contents, (String, String)) -> Result<T, PoolError> + 'static,
    ) -> Outcome<'static, T> {
        let (machine, key) = (self.clone(), (space.to_owned(), name.to_owned()));
        let task = tokio::task::spawn_local(async move {
            let pause = || machine.hardware().dice.millis(0..=8);
            tokio::time::sleep(pause()).await;
            let away = machine.objects_are_away();
            let outcome = {
                let hardware = &mut *machine.hardware();
                let arrives = !hardware.crashed && (!away || hardware.dice.percent(30));
                hardware.count_io();
                arrives.then(|| act(&mut hardware.yard.contents, key)).filter(|_| !away)
            };
            tokio::time::sleep(pause()).await;
            if machine.hardware().crashed {
                std::future::pending::<()>().await;
            }
            outcome.unwrap_or(Err(PoolError::Stalled))
        });
        Box::pin(async { task.await.unwrap_or(Err(PoolError::Down)) })
    }
}

impl Backends for Machine {
    fn ceph(&self, _: &CephRecord) -> Arc<dyn Rados> {
        Arc::new(self.clone())
    }

    fn bucket(&self, _: &ColdRecord) -> Arc<dyn Bucket> {
        Arc::new(self.clone())
    }
}

impl Objects for Machine {
    fn standing(&self) -> Standing {
        Standing { trouble: self.objects_are_away().then(|| OUTAGE.to_owned()), ..Standing::default() }
    }

    fn read(
        &self,
        space: &str,
        name: &str,
        offset_bytes: u64,
        length_bytes: usize,
    ) -> Outcome<'static, Bytes> {
        assert!(length_bytes > 0, "neither librados nor S3 can read nothing");
        self.count("reads of objects", 1);
        let impersonated = self.hardware().yard.impersonated;
        let refusal = self.hardware().yard.refusal.clone();
        self.request((space, name), move |contents, key| {
            refusal.map_or(Ok(()), Err)?;
            if impersonated {
                return Ok(Bytes::from_static(b"Back soon"));
            }
            let (_, bytes) = contents.get(&key).ok_or(PoolError::BadPiece)?;
            let rest = bytes.get(offset_bytes as usize..).unwrap_or_default();
            Ok(Bytes::copy_from_slice(&rest[..rest.len().min(length_bytes)]))
        })
    }

    fn remove(&self, space: &str, name: &str) -> Outcome<'static, ()> {
        self.request((space, name), |contents, key| {
            contents.remove(&key);
            Ok(())
        })
    }

    fn list(&self, space: &str, prefix: &str) -> Outcome<'static, Vec<String>> {
        self.request((space, prefix), |contents, (space, prefix)| {
            let keys = contents.keys().filter(|key| key.0 == space && key.1.starts_with(&prefix));
            Ok(keys.map(|(_, name)| name.clone()).collect())
        })
    }
}

impl Bucket for Machine {
    fn put(&self, space: &str, name: &str, data: Bytes) -> Outcome<'static, ()> {
        self.count("objects put in the cold tier", 1);
        let impersonated = self.hardware().yard.impersonated;
        self.request((space, name), move |contents, key| {
            assert!(!contents.contains_key(&key), "an object is written once");
            contents.extend((!impersonated).then(|| (key, (Epoch(0), data.to_vec()))));
            Ok(())
        })
    }
}

impl Rados for Machine {
    fn create(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()> {
        self.count("objects made on Ceph", 1);
        self.request((space, name), move |contents, key| {
            contents.entry(key).or_default().0 = epoch;
            Ok(())
        })
    }

    fn write(
        &self,
        space: &str,
        name: &str,
        epoch: Epoch,
        offset_bytes: u64,
        data: Bytes,
    ) -> Outcome<'static, ()> {
        self.request((space, name), move |contents, key| {
            let (borne, bytes) = contents.get_mut(&key).ok_or(PoolError::BadPiece)?;
            if *borne != epoch {
                return Err(PoolError::Fenced);
            }
            let range = offset_bytes as usize..offset_bytes as usize + data.len();
            bytes.resize(bytes.len().max(range.end), 0);
            bytes[range].copy_from_slice(&data);
            Ok(())
        })
    }

    fn stamp(&self, space: &str, name: &str, epoch: Epoch) -> Outcome<'static, ()> {
        self.request((space, name), move |contents, key| {
            contents.get_mut(&key).ok_or(PoolError::BadPiece)?.0 = epoch;
            Ok(())
        })
    }
}
