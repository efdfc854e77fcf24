//! The gateway for S3 and Swift, which share one port.

use crate::error::{Error, Result};
use crate::settings::{Settings, TlsMode};
use std::net::SocketAddr;
use std::sync::Arc;
use varve_bucket::Buckets;
use varve_node::Node;
use varve_s3::S3;
use varve_swift::Swift;
use varve_web::{Listeners, Request, Server};

const LEAST_MEMORY_BYTES: u64 = 16 << 20;

/// Bound, but not yet served.
pub struct Port {
    listeners: Listeners,
    swift: varve_swift::Config,
}

impl Port {
    /// `None` if the port is off.
    pub fn bind(settings: &Settings) -> Result<Option<Port>> {
        let (tls, swift) = (settings.s3.tls()?, settings.s3.swift()?);
        let Some(port) = settings.s3.port else { return Ok(None) };
        let config = varve_web::Config { address: SocketAddr::new(settings.listen, port), tls };
        let listeners = Listeners::bind(config).map_err(|error| match error {
            varve_web::BindError::Tcp { .. } => {
                Error::new("system", format!("{error} (--s3-port PORT, or off)"))
            }
            varve_web::BindError::Tls { .. } => Error::new("system", error.to_string()),
        })?;
        Ok(Some(Port { listeners, swift }))
    }

    pub fn address(&self) -> SocketAddr {
        self.listeners.address()
    }

    pub fn aliases(&self) -> varve_listen::Aliases {
        self.listeners.aliases()
    }

    pub fn serve(self, node: &Node, settings: &Settings) -> Server {
        let (Port { listeners, swift }, cores) = (self, node.cores());
        let memory_bytes = (settings.memory_bytes / 16).max(LEAST_MEMORY_BYTES) / cores.count() as u64;
        let (domains, region) = (settings.s3.domains.clone(), settings.s3.region.clone());
        let (registry, lifecycle_day) = (Arc::new(node.clone()), node.lifecycle_day());
        listeners.serve(cores, move |client| {
            let buckets = Buckets::new(client, registry.clone(), memory_bytes);
            let config = varve_s3::Config { domains: domains.clone(), region: region.clone(), lifecycle_day };
            let (s3, swift) = (S3::new(buckets.clone(), config), Swift::new(buckets, swift.clone()));
            async move |request: Request| match varve_swift::claims(&request) && !s3.hosts(&request) {
                true => Box::pin(swift.handle(request)).await,
                false => s3.handle(request).await,
            }
        })
    }
}

pub fn url(address: SocketAddr, tls: TlsMode) -> String {
    format!("{}://{address}", if tls == TlsMode::Required { "https" } else { "http" })
}
