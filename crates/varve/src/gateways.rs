//! The sockets that a node listens on, and the URIs that lead to them.

use crate::directory::Endpoints;
use crate::error::{Error, Result};
use crate::settings::{Settings, TlsMode};
use crate::{files, objects, san};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use tokio::task::JoinHandle;
use varve_listen::{Aliases, Port};
use varve_node::Node;

/// Bound, but not yet served.
pub struct Sockets {
    pub admin: Option<Port>,
    pub nbd: varve_nbd::Listeners,
    pub san: san::Ports,
    pub files: files::Ports,
    pub objects: Option<objects::Port>,
    pub endpoints: Endpoints,
}

impl Sockets {
    pub fn bind(settings: &Settings, nbd_memory_bytes: u64) -> Result<Sockets> {
        let address = |port| SocketAddr::new(settings.listen, port);
        let nbd = varve_nbd::Listeners::bind(varve_nbd::Config {
            tcp: settings.nbd_port.map(address),
            unix: settings.nbd_socket.clone(),
            tls: settings.nbd_tls()?,
            memory_bytes: nbd_memory_bytes,
        })
        .map_err(|error| Error::new("system", error.to_string()))?;

        let admin = bind_port(settings, settings.admin_port, "the admin API", "--admin-port")?;
        let san = san::Ports::bind(settings)?;
        let at = |port: &Option<Port>| port.as_ref().map(|port| reachable(port.address()));
        let objects = objects::Port::bind(settings)?;
        let files = files::Ports::bind(settings)?;
        let endpoints = Endpoints {
            admin: at(&admin),
            iscsi: at(&san.iscsi),
            nvme: at(&san.nvme),
            nbd: nbd.tcp_address().map(reachable),
            nbd_socket: settings.nbd_socket.clone(),
            nfs: files.nfs_address(),
            mount: files.mount_address(),
            s3: objects.as_ref().map(|port| reachable(port.address())),
        };
        Ok(Sockets { admin, nbd, san, files, objects, endpoints })
    }

    /// Sets the floating addresses of each TCP port.
    pub fn aliases(&self) -> Vec<Aliases> {
        let plain = [&self.admin, &self.san.iscsi, &self.san.nvme].into_iter().flatten().map(Port::aliases);
        let others = [self.nbd.aliases(), self.objects.as_ref().map(objects::Port::aliases)];
        plain.chain(others.into_iter().chain(self.files.aliases()).flatten()).collect()
    }
}

pub fn bind_port(settings: &Settings, port: Option<u16>, what: &str, flag: &str) -> Result<Option<Port>> {
    let Some(address) = port.map(|port| SocketAddr::new(settings.listen, port)) else { return Ok(None) };
    Port::bind(address).map(Some).map_err(|error| {
        let advice = varve_listen::tcp_advice(&error);
        Error::new(
            "system",
            format!("cannot listen for {what} on {address}: {error}; {advice} ({flag} PORT, or off)"),
        )
    })
}

/// As other machines know them. A node that listens everywhere has one address that they are known to reach.
pub fn public_ports(settings: &Settings, endpoints: &Endpoints) -> varve_node::Ports {
    let known = settings.cluster.listen.filter(|_| settings.listen.is_unspecified());
    let public =
        |own: Option<SocketAddr>| own.map(|own| SocketAddr::new(known.unwrap_or(own.ip()), own.port()));
    varve_node::Ports {
        mount: public(endpoints.mount),
        iscsi: public(endpoints.iscsi),
        nvme: public(endpoints.nvme),
    }
}

/// Tells the other nodes, and waits a little for that, so that a token made right after `ready` names this one.
pub async fn publish(node: &Node, ports: varve_node::Ports) -> JoinHandle<()> {
    const PUBLISH_TIME: Duration = Duration::from_secs(2);
    let node = node.clone();
    let mut publishing = tokio::spawn(async move {
        while let Err(error) = node.publish_ports(ports).await {
            tracing::debug!("cannot publish this node's ports yet: {error}");
            tokio::time::sleep(PUBLISH_TIME).await;
        }
    });
    let _ = tokio::time::timeout(PUBLISH_TIME, &mut publishing).await;
    publishing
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
