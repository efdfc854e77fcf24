//! `varve address`.

use crate::args;
use crate::client::Client;
use crate::error::Result;
use crate::output::{self, Output};
use std::net::IpAddr;
use varve_admin::wire;
use varve_node::AddressInfo;

fn network(text: &str) -> std::result::Result<String, String> {
    varve_node::parse_floating(text).map(|network| network.to_string()).map_err(|error| error.message)
}

/// With or without its prefix.
fn ip(text: &str) -> std::result::Result<IpAddr, String> {
    let ip = text.split_once('/').map_or(text, |(ip, _)| ip);
    ip.trim().parse().map_err(|_| "an address looks like 192.0.2.50 or 2001:db8::50".to_owned())
}

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:\n  varve address add 192.0.2.50/24 --interface eth0\n  varve address list")]
pub enum Command {
    /// Give the cluster an address, which some healthy node always holds
    #[command(
        after_help = "Examples:\n  varve address add 192.0.2.50/24 --interface eth0\n  varve address add 2001:db8::50/64 --interface bond0"
    )]
    Add {
        /// A free address of the clients' network, with the length of its prefix
        #[arg(value_name = "CIDR", value_parser = network)]
        network: String,
        /// The interface that the nodes have in that network
        #[arg(long, value_name = "IF")]
        interface: String,
    },
    /// List the addresses, and the nodes that hold them
    #[command(after_help = "Examples:\n  varve address list")]
    List,
    /// Move an address to a node, to which it then returns after a failure
    #[command(
        group = clap::ArgGroup::new("to").required(true),
        after_help = "Examples:\n  varve address move 192.0.2.50 --node node2\n  varve address move 192.0.2.50 --auto"
    )]
    Move {
        #[arg(value_parser = ip)]
        address: IpAddr,
        #[arg(long, group = "to", value_parser = args::name)]
        node: Option<String>,
        /// Let the cluster choose again
        #[arg(long, group = "to")]
        auto: bool,
    },
    /// Remove an address; its clients lose their connections
    #[command(after_help = "Examples:\n  varve address remove 192.0.2.50")]
    Remove {
        #[arg(value_parser = ip)]
        address: IpAddr,
    },
    /// Answer DNS queries for NAME with the addresses that are held, in turn
    #[command(
        group = clap::ArgGroup::new("what").required(true),
        after_help = "Examples:\n  varve address name storage.example.com\n  varve address name --none"
    )]
    Name {
        #[arg(group = "what")]
        name: Option<String>,
        /// Stop answering
        #[arg(long, group = "what")]
        none: bool,
    },
}

fn obstacles(info: &AddressInfo) -> impl Iterator<Item = String> {
    info.obstacles.iter().map(|(node, why)| format!("{node} cannot hold {}: {why}.", info.address))
}

fn whereabouts(info: &AddressInfo) -> Vec<String> {
    let first = match &info.node {
        Some(node) if info.held => format!("{node} holds {}.", info.address),
        _ => format!("No node holds {} yet; see `varve address list`.", info.address),
    };
    [first].into_iter().chain(obstacles(info)).collect()
}

fn naming(list: &wire::Addresses) -> String {
    match &list.dns_name {
        Some(name) => {
            format!("The nodes answer DNS queries for {name}. Delegate that name to the floating addresses.")
        }
        None => "The addresses have no DNS name; `varve address name NAME` gives them one.".to_owned(),
    }
}

impl Command {
    pub async fn run(self, mut client: Client, output: Output) -> Result<()> {
        match self {
            Command::Add { network, interface } => {
                let info: AddressInfo =
                    client.post("/addresses", &wire::NewAddress { network, interface }).await?;
                output.show(&info, whereabouts(&info))
            }
            Command::List => {
                let list: wire::Addresses = client.get("/addresses").await?;
                let row = |info: &AddressInfo| {
                    let [node, home] =
                        [&info.node, &info.home].map(|node| node.clone().unwrap_or("-".to_owned()));
                    let state = if info.held { "held" } else { "not held" }.to_owned();
                    [
                        format!("{}/{}", info.address, info.prefix_length),
                        info.interface.clone(),
                        node,
                        home,
                        state,
                    ]
                };
                let mut lines = output::headed_table(
                    ["ADDRESS", "INTERFACE", "NODE", "HOME", "STATE"],
                    list.addresses.iter().map(row),
                );
                lines.extend(list.addresses.iter().flat_map(obstacles).chain([naming(&list)]));
                output.show(&list, lines)
            }
            Command::Move { address, node, .. } => {
                let info: AddressInfo =
                    client.post(&format!("/addresses/{address}/move"), &wire::MoveAddress { node }).await?;
                output.show(&info, whereabouts(&info))
            }
            Command::Remove { address } => {
                let deleted: wire::Deleted = client.delete(&format!("/addresses/{address}")).await?;
                output.show(&deleted, [format!("Removed the floating address {address}.")])
            }
            Command::Name { name, .. } => {
                let list: wire::Addresses = client.put("/dns-name", &wire::DnsName { name }).await?;
                output.show(&list, [naming(&list)])
            }
        }
    }
}
