//! Taking, keeping and dropping the addresses that this node is given.
//!
//! Invariant: an address that the machine had by other means is never taken, and so never removed.

use crate::announce::announce;
use crate::interface::{Interface, is_local, reset_connections};
use ipnet::IpNet;
use rustix::thread::{CapabilitySet, capabilities};
use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

const RENEWAL: Duration = Duration::from_millis(400);
/// An address that has been given to another node is kept this long, so that its clients find it there.
const OVERLAP: Duration = Duration::from_millis(250);
/// An announcement may be lost, or be undone by the last holder's last words. Each pause doubles.
const ANNOUNCEMENTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Floating {
    pub network: IpNet,
    pub interface: String,
}

struct Held {
    since: Instant,
    announcements: u32,
    renewed: Option<Instant>,
    wanted: Instant,
}

/// Dropping it drops the addresses.
#[derive(Default)]
pub struct Holder {
    held: BTreeMap<Floating, Held>,
}

impl Floating {
    fn keep(&self, held: &mut Held) -> io::Result<()> {
        let announces = held.announcements < ANNOUNCEMENTS
            && held.since.elapsed() >= FIRST_PAUSE * ((1 << held.announcements) - 1);
        if announces || held.renewed.is_none_or(|renewed| renewed.elapsed() >= RENEWAL) {
            let interface = Interface::named(&self.interface)?;
            interface.keep(self.network)?;
            held.renewed = Some(Instant::now());
            held.announcements += u32::from(announces);
            if announces && let (_, Some(mac)) = interface.state()? {
                announce(self.network.addr(), interface.index, mac)?;
            }
        }
        Ok(())
    }

    fn release(&self) {
        reset_connections(self.network.addr());
        // If this fails, the address is gone already, or soon will be.
        let _ = Interface::named(&self.interface).and_then(|interface| interface.remove(self.network));
        tracing::info!("dropped the floating address {}", self.network);
    }
}

impl Holder {
    pub fn holds(&self, address: &Floating) -> bool {
        self.held.get(address).is_some_and(|held| held.renewed.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Why this machine cannot hold the address, as far as that shows without trying.
    pub fn obstacle(&self, address: &Floating) -> Option<String> {
        let (name, needed) = (&address.interface, CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW);
        if !capabilities(None).is_ok_and(|sets| sets.effective.contains(needed)) {
            return Some("it runs without CAP_NET_ADMIN and CAP_NET_RAW".to_owned());
        }
        match Interface::named(name).and_then(|interface| interface.state()) {
            Err(_) => Some(format!("it has no interface {name}")),
            Ok((false, _)) => Some(format!("its interface {name} is down")),
            Ok(_) if !self.held.contains_key(address) && is_local(address.network.addr()) => {
                Some("its machine has that address already".to_owned())
            }
            Ok(_) => None,
        }
    }

    /// Call it several times a second. Returns the `wanted` addresses that cannot be held, and why.
    pub fn hold(&mut self, wanted: &[Floating]) -> Vec<(Floating, String)> {
        let (now, mut failures) = (Instant::now(), vec![]);
        for address in wanted {
            if let Some(held) = self.held.get_mut(address) {
                held.wanted = now;
            } else if let Some(obstacle) = self.obstacle(address) {
                failures.push((address.clone(), obstacle));
            } else {
                tracing::info!("taking the floating address {} on {}", address.network, address.interface);
                self.held.insert(
                    address.clone(),
                    Held { since: now, announcements: 0, renewed: None, wanted: now },
                );
            }
        }
        let left = self.held.extract_if(.., |_, held| now - held.wanted > OVERLAP);
        // Removing the first IPv4 address of a network removes the others with it.
        let has_removed = left.inspect(|(address, _)| address.release()).count() > 0;
        for (address, held) in self.held.iter_mut().filter(|(_, held)| held.wanted == now) {
            held.renewed = held.renewed.filter(|_| !has_removed);
            if let Err(error) = address.keep(held) {
                failures.push((address.clone(), format!("the kernel refuses it: {error}")));
            }
        }
        failures
    }

    pub fn drop_all(&mut self) {
        std::mem::take(&mut self.held).keys().for_each(Floating::release);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.drop_all();
    }
}
