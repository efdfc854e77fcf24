//! A node's volumes and snapshots, as exports.
//!
//! Invariant: a client that a volume's allow-list leaves out gets no [`Target`] for it or for its
//! snapshots, and does not see them listed.

use std::net::IpAddr;

use bytes::Bytes;
use varve_client::{Client, Cores};
use varve_volume::{Error, ErrorKind, Target, Volume};

use crate::export::{Backend, Device, Export, Exports, Extent, Failure, FailureKind, Payload};

impl crate::Listeners {
    /// Not generic, so that the path of a request is compiled here, and optimised in full.
    #[inline(never)]
    pub fn serve_volumes(self, cores: Cores) -> crate::Server {
        self.serve(cores)
    }
}

impl Backend for Cores {
    type Exports = Client;

    fn core_count(&self) -> usize {
        self.count()
    }

    fn run_on<F: Future<Output = ()> + 'static>(
        &self,
        core: usize,
        job: impl FnOnce(Client) -> F + Send + 'static,
    ) {
        self.spawn(core, job);
    }
}

impl Exports for Client {
    type Key = Target;
    type Device = Volume;

    async fn list(&self, peer: IpAddr) -> Result<Vec<String>, Failure> {
        let mut names = Vec::new();
        for volume in varve_volume::list(self).await? {
            if varve_volume::allows(&volume.allow, peer) {
                names.push(volume.name.clone());
                names.extend(
                    volume.snapshots.iter().map(|snapshot| format!("{}@{}", volume.name, snapshot.name)),
                );
            }
        }
        Ok(names)
    }

    async fn find(&self, name: &str, peer: IpAddr) -> Result<Export<Target>, Failure> {
        let target = varve_volume::find(self, name).await?;
        if !varve_volume::allows(&target.allow, peer) {
            let volume = name.split_once('@').map_or(name, |(volume, _)| volume);
            let advice = format!("on its node, run `varve volume allow {volume} --add {peer}`");
            return Err(Failure::new(
                FailureKind::Denied,
                format!("volume {volume} does not allow {peer}; {advice}"),
            ));
        }
        Ok(Export {
            size_bytes: target.size_bytes,
            read_only: target.read_only,
            core: target.core,
            key: target,
        })
    }

    async fn attach(&self, target: &Target) -> Result<Volume, Failure> {
        Ok(Volume::attach(self, target).await?)
    }
}

impl Device for Volume {
    async fn read(&self, offset: u64, length: u32) -> Result<Payload, Failure> {
        Ok(Volume::read(self, offset, length).await?)
    }

    async fn write(&self, offset: u64, data: Bytes) -> Result<(), Failure> {
        Ok(Volume::write(self, offset, data).await?)
    }

    async fn zero(&self, offset: u64, length: u64) -> Result<(), Failure> {
        Ok(Volume::zero(self, offset, length).await?)
    }

    async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Failure> {
        let found = Volume::extents(self, offset, length).await?;
        Ok(found
            .into_iter()
            .map(|extent| Extent { length_bytes: extent.length_bytes, hole: extent.hole })
            .collect())
    }

    fn fence(&self) {
        Volume::fence(self);
    }

    fn has_ended(&self) -> bool {
        Volume::has_ended(self)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Invalid => FailureKind::Invalid,
            ErrorKind::NoSpace | ErrorKind::OverQuota => FailureKind::NoSpace,
            ErrorKind::ReadOnly => FailureKind::Denied,
            ErrorKind::NotFound | ErrorKind::Conflict | ErrorKind::Unavailable | ErrorKind::Damaged => {
                FailureKind::Unavailable
            }
        };
        Self { kind, message: error.message }
    }
}
