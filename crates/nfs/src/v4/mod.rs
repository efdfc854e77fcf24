//! NFS 4.1 (RFC 8881) and 4.2, without delegations, layouts, ACLs or callbacks.
//!
//! Clients, sessions and stateids are in one core's memory, and go with it. Locks are in the share,
//! under a holder that every node derives alike from the client's name. So a restart needs no grace
//! period: a lock stands in others' way until its client has reclaimed it, or has failed to.

mod attrs;
mod clients;
mod compound;
mod data;
mod extras;
mod leases;
mod locks;
mod names;
mod opens;
mod ranges;
mod repeats;
mod request;
mod sessions;
mod states;
mod status;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use varve_io::mix;
use varve_share::Files;

use crate::rpc::Call;
use crate::xdr::{Malformed, Reader, Writer};

pub struct V4 {
    files: Files,
    /// Differs for each core and each start, so that no name from an earlier one is taken for good.
    seed: u64,
    address: SocketAddr,
    numbers: Cell<u64>,
    clients: RefCell<clients::Clients>,
    states: RefCell<states::States>,
    repeats: RefCell<repeats::Repeats>,
    turns: leases::Turns,
    is_tended: Cell<bool>,
}

impl V4 {
    pub fn new(files: Files, core_seed: u64, address: SocketAddr) -> Rc<Self> {
        Rc::new(Self {
            files,
            seed: core_seed,
            address,
            numbers: Cell::new(0),
            clients: RefCell::default(),
            states: RefCell::new(states::States::new(core_seed as u32)),
            repeats: RefCell::default(),
            turns: leases::Turns::default(),
            is_tended: Cell::new(false),
        })
    }

    /// It fails only if the compound's header cannot be read.
    pub async fn compound(
        self: &Rc<Self>,
        call: &Call,
        args: Reader,
        out: &mut Writer,
    ) -> Result<(), Malformed> {
        let request = request::Request::read(args)?;
        compound::Compound::new(self, call, &request).run(out).await;
        Ok(())
    }

    /// Never the same twice.
    fn new_name(&self) -> u64 {
        self.numbers.set(self.numbers.get() + 1);
        mix(self.seed, self.numbers.get())
    }
}
