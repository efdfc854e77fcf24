//! What a node must know before it can read the cluster state: who keeps it, and where they are.
//!
//! Invariant: members and addresses here are only hints for where to ask. Certificates decide who
//! answered, and etcd decides who votes.

use crate::external::External;
use crate::site::Site;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use varve_trust::Founding;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub address: SocketAddr,
    /// etcd's ports for peers and for clients. The map does not have them, so they may be unknown.
    pub etcd_ports: Option<(u16, u16)>,
    /// Only the node itself raises it, when it moves.
    pub serial: u64,
}

impl Contact {
    pub fn peer_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address.ip(), self.etcd_ports?.0))
    }

    pub fn client_address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address.ip(), self.etcd_ports?.1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Voter,
    Learner,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub founding: Founding,
    /// With it, there are no members.
    pub external: Option<External>,
    /// By node id.
    pub members: BTreeMap<u32, Role>,
    /// etcd's applied index when these members were seen.
    pub members_index: u64,
    pub contacts: BTreeMap<u32, Contact>,
}

impl View {
    pub fn voters(&self) -> impl Iterator<Item = u32> {
        self.members.iter().filter(|(_, role)| **role == Role::Voter).map(|(node, _)| *node)
    }

    /// Notes where this node itself is.
    pub fn settle(&mut self, this: u32, site: &Site) {
        let (address, etcd_ports) = (site.address, Some((site.peer_port, site.client_port)));
        let old = self.contacts.get(&this);
        if old.is_none_or(|old| (old.address, old.etcd_ports) != (address, etcd_ports)) {
            let serial = old.map_or(0, |old| old.serial).saturating_add(1);
            self.contacts.insert(this, Contact { address, etcd_ports, serial });
        }
    }

    /// Notes an address from the map. A member speaks for itself.
    pub fn note_address(&mut self, node: u32, address: SocketAddr) {
        let contact = self.contacts.entry(node).or_insert(Contact { address, etcd_ports: None, serial: 0 });
        if !self.members.contains_key(&node) {
            contact.address = address;
        }
    }

    /// What is worth telling: its size does not grow with the cluster.
    pub fn excerpt(&self, this: u32) -> View {
        let told = self.members.keys().chain([&this]);
        let contacts = told.filter_map(|node| Some((*node, *self.contacts.get(node)?))).collect();
        View { contacts, external: self.external.clone(), members: self.members.clone(), ..*self }
    }

    /// Takes what is newer from the view of the node `from`.
    pub fn merge(&mut self, this: u32, from: u32, theirs: View) {
        if theirs.founding > self.founding {
            self.external = theirs.external;
        }
        if (theirs.founding, theirs.members_index) > (self.founding, self.members_index) {
            (self.founding, self.members_index) = (theirs.founding, theirs.members_index);
            self.members = theirs.members;
        }
        for (node, told) in theirs.contacts {
            let kept = self.contacts.entry(node).or_insert(told);
            if node == this {
                // A node that lost its directory has lost count too, and must outbid its old self.
                if told.serial >= kept.serial && told != *kept {
                    kept.serial = told.serial.saturating_add(1);
                }
            } else if node == from || told.serial > kept.serial {
                *kept = told;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(host: u8) -> Site {
        let address = SocketAddr::from(([127, 0, 0, host], 9401));
        Site { dir: "/".into(), address, peer_port: 9402, client_port: 9403, quota_bytes: 0 }
    }

    /// Three voters, of which node N is at 127.0.0.N.
    fn three() -> View {
        let members = (1..=3).map(|node| (node, Role::Voter)).collect();
        let founding = Founding { number: 1, stamp: 7 };
        let mut view =
            View { founding, external: None, members, members_index: 9, contacts: BTreeMap::new() };
        (1..=3).for_each(|node| view.settle(node, &site(node as u8)));
        view
    }

    #[test]
    fn a_new_address_spreads_through_a_third_node_and_the_old_one_does_not() {
        let [mut one, mut two, mut three] = [three(), three(), three()];
        one.settle(1, &site(11));
        two.merge(2, 1, one.excerpt(1));
        two.merge(2, 3, three.excerpt(3));
        three.merge(3, 2, two.excerpt(2));
        assert_eq!(three.contacts[&1].address, site(11).address);
    }

    #[test]
    fn a_node_that_lost_count_of_its_moves_outbids_its_old_address() {
        let (mut reborn, mut other) = (three(), three());
        other.contacts.insert(1, Contact { serial: 5, address: site(99).address, etcd_ports: None });
        reborn.merge(1, 2, other.excerpt(2));
        other.merge(2, 3, reborn.excerpt(3));
        assert_eq!(other.contacts[&1].address, site(1).address);
    }

    #[test]
    fn a_recovery_outranks_any_list_of_members_from_before_it() {
        let (mut old, founding) = (three(), Founding { number: 2, stamp: 0 });
        let mut recovered =
            View { founding, members: [(2, Role::Voter)].into(), members_index: 1, ..three() };
        recovered.merge(2, 1, old.excerpt(1));
        old.merge(1, 2, recovered.excerpt(2));
        for view in [old, recovered] {
            assert_eq!((view.founding, view.voters().collect()), (founding, vec![2]));
        }
    }
}
