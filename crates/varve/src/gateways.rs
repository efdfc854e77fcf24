//! The sockets that a node listens on, and the URIs that lead to them.

use crate::directory::Endpoints;
use crate::error::{Context, Error, Result};
use crate::settings::{Settings, TlsMode};
use crate::{files, objects};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use tokio::net::TcpListener;

/// Bound, but not yet served.
pub struct Sockets {
    pub admin: Option<TcpListener>,
    pub nbd: varve_nbd::Listeners,
    pub files: files::Ports,
    pub objects: Option<objects::Port>,
    pub endpoints: Endpoints,
}

impl Sockets {
    pub async fn bind(settings: &Settings, nbd_memory_bytes: u64) -> Result<Sockets> {
        let address = |port| SocketAddr::new(settings.listen, port);
        let nbd = varve_nbd::Listeners::bind(varve_nbd::Config {
            tcp: settings.nbd_port.map(address),
            unix: settings.nbd_socket.clone(),
            tls: settings.nbd_tls()?,
            memory_bytes: nbd_memory_bytes,
        })
        .map_err(|error| Error::new("system", error.to_string()))?;

        let admin = match settings.admin_port.map(address) {
            Some(address) => Some(TcpListener::bind(address).await.map_err(|error| {
                let advice = "choose another --admin-port or --listen address";
                Error::new(
                    "system",
                    format!("cannot listen for the admin API on {address}: {error}; {advice}"),
                )
            })?),
            None => None,
        };
        let admin_address =
            admin.as_ref().map(TcpListener::local_addr).transpose().context("the admin socket")?;
        let objects = objects::Port::bind(settings)?;
        let files = files::Ports::bind(settings)?;
        let endpoints = Endpoints {
            admin: admin_address.map(reachable),
            nbd: nbd.tcp_address().map(reachable),
            nbd_socket: settings.nbd_socket.clone(),
            nfs: files.nfs_address(),
            mount: files.mount_address(),
            s3: objects.as_ref().map(|port| reachable(port.address())),
        };
        Ok(Sockets { admin, nbd, files, objects, endpoints })
    }
}

/// A socket bound to every address is reached from this machine by loopback.
pub fn reachable(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

/// The URIs of an export. Its name needs no escaping: the node allows only characters safe in one.
pub fn nbd_uris(endpoints: &Endpoints, tls: TlsMode) -> varve_admin::VolumeUris {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
    let scheme = if tls == TlsMode::Required { "nbds" } else { "nbd" };
    let tcp = endpoints.nbd;
    let socket = endpoints
        .nbd_socket
        .as_ref()
        .map(|path| utf8_percent_encode(&path.to_string_lossy(), RESERVED).to_string());
    Box::new(move |export| {
        let tcp = tcp.map(|address| format!("{scheme}://{address}/{export}"));
        let unix = socket.as_ref().map(|socket| format!("nbd+unix:///{export}?socket={socket}"));
        tcp.into_iter().chain(unix).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uris_name_every_way_in() {
        let nbd = Some(reachable("[::]:10809".parse().unwrap()));
        let endpoints = Endpoints { nbd, nbd_socket: Some("/run/a b&c.sock".into()), ..Endpoints::default() };
        assert_eq!(
            nbd_uris(&endpoints, TlsMode::Required)("db@monday"),
            ["nbds://[::1]:10809/db@monday", "nbd+unix:///db@monday?socket=/run/a%20b%26c.sock"]
        );
    }
}
