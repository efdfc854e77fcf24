//! The iSCSI target (RFC 7143), with one connection to a session and error recovery level 0.
//!
//! Each exported volume is a target with one LUN. What commands mean is left to `varve-scsi`.

mod chap;
mod discovery;
mod login;
mod pdu;
mod session;
mod tasks;
mod terms;
mod text;
mod transfer;

use std::sync::Arc;
use varve_fabric::Fabric;
use varve_listen::Port;
use varve_volume::Protocol;

pub fn serve(fabric: &Arc<Fabric>, port: Port) {
    fabric.serve((Protocol::Iscsi, port), login::welcome);
}
