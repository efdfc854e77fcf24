//! Clients of storage that others run: Ceph through the system's librados, and S3 over HTTP.
//! Knows nothing of segments.

mod ceph;
mod credentials;
mod librados;
mod s3;

pub use credentials::load as load_credentials;
pub use s3::new_agent;

use std::sync::{Arc, Mutex, MutexGuard};
use varve_cluster::{CephRecord, ColdRecord};
use varve_pool::{Backends, Bucket, Rados};

pub struct Outside;

impl Backends for Outside {
    fn ceph(&self, record: &CephRecord) -> Arc<dyn Rados> {
        Arc::new(ceph::Client::start(record.clone()))
    }

    fn bucket(&self, record: &ColdRecord) -> Arc<dyn Bucket> {
        Arc::new(s3::Client::new(record.clone(), s3::COLD_TIER))
    }
}

pub fn backup_bucket(record: ColdRecord) -> Arc<dyn Bucket> {
    Arc::new(s3::Client::new(record, "backup"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// Sets what is wrong, and logs the change.
fn set_trouble(slot: &mut Option<String>, trouble: Option<String>, subject: &str) {
    match (&*slot, &trouble) {
        (None, Some(trouble)) => tracing::warn!("{trouble}"),
        (Some(_), None) => tracing::info!("{subject} answers again"),
        _ => {}
    }
    *slot = trouble;
}
