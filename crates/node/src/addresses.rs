//! Adding, moving and removing floating addresses, and their name.

use crate::Node;
use crate::control::Control;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use tokio::time::{Instant, sleep};
use varve_cluster::{AddressRecord, Map};
use varve_io::{Result, error, fail};

const MOST_ADDRESSES: usize = 256;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct AddressInfo {
    pub address: IpAddr,
    pub prefix_length: u8,
    pub interface: String,
    /// The node that is to hold it, and whether it does.
    pub node: Option<String>,
    pub held: bool,
    /// The node to which it has been moved, and returns.
    pub home: Option<String>,
    /// Why nodes cannot hold it, by their names.
    pub obstacles: BTreeMap<String, String>,
}

pub fn parse_floating(text: &str) -> Result<IpNet> {
    let Ok(network) = text.trim().parse::<IpNet>() else {
        fail!(Invalid, "a floating address comes with the length of its prefix, as in 192.0.2.50/24");
    };
    let is_special = match network.addr() {
        IpAddr::V4(ip) => {
            ip.is_broadcast()
                || network.prefix_len() < 31 && [network.network(), network.broadcast()].contains(&ip.into())
        }
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
    };
    let ip = network.addr();
    if is_special || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || network.prefix_len() == 0
    {
        fail!(
            Invalid,
            "{network} cannot float; choose a host's address that is free in the clients' network"
        );
    }
    Ok(network)
}

fn ip_of(record: &AddressRecord) -> Option<IpAddr> {
    record.network.parse().as_ref().map(IpNet::addr).ok()
}

fn find(map: &mut Map, ip: IpAddr) -> Result<&mut AddressRecord> {
    let found = map.addresses.iter_mut().find(|record| ip_of(record) == Some(ip));
    found.ok_or_else(|| error!(NotFound, "{ip} is no floating address; see `varve address list`"))
}

impl Control {
    pub fn addresses(&self) -> Vec<AddressInfo> {
        let (map, holdings) = (self.map(), self.holdings());
        let name = |id: u32| map.nodes.iter().find(|node| node.id == id).map(|node| node.name.clone());
        let info = |record: &AddressRecord| {
            let network: IpNet = record.network.parse().ok()?;
            let obstacles = holdings
                .iter()
                .filter_map(|(node, said)| Some((name(*node)?, said.obstacles.get(&record.id)?.clone()?)));
            Some(AddressInfo {
                address: network.addr(),
                prefix_length: network.prefix_len(),
                interface: record.interface.clone(),
                node: name(record.node),
                held: holdings.get(&record.node).is_some_and(|holding| holding.held.contains(&record.id)),
                home: name(record.home),
                obstacles: obstacles.collect(),
            })
        };
        map.addresses.iter().filter_map(info).collect()
    }

    /// As it is once it is held, once no node can hold it, or after a few seconds.
    async fn settled(&self, ip: IpAddr) -> Result<AddressInfo> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.tell_holders(self.map().nodes.iter().map(|node| node.id)).await;
            let info = self.addresses().into_iter().find(|info| info.address == ip);
            let info = info.ok_or_else(|| error!(Conflict, "{ip} has been removed meanwhile"))?;
            if info.held || info.obstacles.len() >= self.holdings().len() || Instant::now() > deadline {
                return Ok(info);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Node {
    /// It costs no I/O.
    pub fn addresses(&self) -> Vec<AddressInfo> {
        self.control.addresses()
    }

    pub fn dns_name(&self) -> Option<String> {
        Some(self.control.map().dns_name.clone()).filter(|name| !name.is_empty())
    }

    /// Adds nothing if every node says that it cannot hold the address.
    pub async fn add_address(&self, network: &str, interface: &str) -> Result<AddressInfo> {
        let (network, interface) = (parse_floating(network)?, interface.to_owned());
        if !(1..16).contains(&interface.len())
            || !interface.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:".contains(&byte))
        {
            fail!(Invalid, "an interface's name has up to 15 characters, as in eth0; see `ip link`");
        }
        let ip = network.addr();
        let add = move |map: &mut Map| {
            let is_at = |text: &String| text.parse().or(text.parse().map(|at: SocketAddr| at.ip())) == Ok(ip);
            if find(map, ip).is_ok() {
                fail!(Conflict, "{ip} floats already");
            } else if let Some(node) =
                map.nodes.iter().find(|node| is_at(&node.address) || is_at(&node.client_address))
            {
                fail!(Conflict, "{ip} is the address of node {}; choose a free one", node.name);
            } else if map.addresses.len() >= MOST_ADDRESSES {
                fail!(Conflict, "a cluster has at most {MOST_ADDRESSES} floating addresses");
            }
            map.last_address += 1;
            let (id, network, interface) = (map.last_address, network.to_string(), interface.clone());
            map.addresses.push(AddressRecord { id, network, interface, node: 0, home: 0 });
            Ok(())
        };
        self.run(async move |control, _| control.change_map(add).await).await?;
        let info = self.run(async move |control, _| control.settled(ip).await).await?;
        if info.node.is_none() && !info.obstacles.is_empty() {
            self.remove_address(ip).await?;
            let reasons: Vec<_> =
                info.obstacles.iter().take(3).map(|(node, why)| format!("{node}: {why}")).collect();
            fail!(Invalid, "no node can hold {network} ({})", reasons.join("; "));
        }
        Ok(info)
    }

    pub async fn remove_address(&self, ip: IpAddr) -> Result<()> {
        let remove = move |map: &mut Map| {
            let AddressRecord { id, node, .. } = *find(map, ip)?;
            map.addresses.retain(|record| record.id != id);
            Ok(node)
        };
        self.run(async move |control, _| {
            control.tell_holders(control.change_map(remove).await.map(std::iter::once)?).await;
            Ok(())
        })
        .await
    }

    /// With no node, the address stays where it is, but is spread like the others again.
    pub async fn move_address(&self, ip: IpAddr, to: Option<String>) -> Result<AddressInfo> {
        self.run(async move |control, _| {
            let home = if let Some(name) = &to { control.node_named(name).await?.0 } else { 0 };
            let (candidates, seats) = (control.candidates(), control.seats());
            let change = |map: &mut Map| {
                let record = find(map, ip)?;
                if let Some(name) = to
                    .as_ref()
                    .filter(|_| !candidates.get(&record.id).is_some_and(|able| able.contains(&home)))
                {
                    fail!(
                        Conflict,
                        "node {name} cannot hold {ip} now; see `varve address list` and `varve node list`"
                    );
                }
                // It leaves a node that does not answer when that node's lease has gone.
                if home > 0 && seats.iter().any(|seat| seat.node.0 == record.node) {
                    record.node = home;
                }
                record.home = home;
                Ok(())
            };
            control.change_map(change).await?;
            control.settled(ip).await
        })
        .await
    }

    pub async fn set_dns_name(&self, name: Option<&str>) -> Result<()> {
        let name = name.map(|name| name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase());
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if name.as_ref().is_some_and(|name| name.len() > 253 || !name.split('.').all(is_label)) {
            fail!(Invalid, "a DNS name has labels of letters, digits and `-`, as in storage.example.com");
        }
        let change = move |map: &mut Map| {
            map.dns_name = name.clone().unwrap_or_default();
            Ok(())
        };
        self.run(async move |control, _| control.change_map(change).await).await
    }
}
