//! The NVMe/TCP target (NVMe 1.4, NVMe over Fabrics 1.1).
//!
//! Each exported volume is a subsystem with one namespace. A controller's queues are connections that
//! share one core and one session on the volume.

mod admin;
mod command;
mod connect;
mod controller;
mod identify;
mod logs;
mod namespace;
mod pdu;
mod queue;
mod reserve;

use std::sync::Arc;
use varve_fabric::Fabric;
use varve_listen::Port;
use varve_volume::Protocol;

pub fn serve(fabric: &Arc<Fabric>, port: Port) {
    let registry = Arc::new(connect::Registry::default());
    fabric
        .serve((Protocol::Nvme, port), move |client, link| connect::welcome(registry.clone(), client, link));
}
