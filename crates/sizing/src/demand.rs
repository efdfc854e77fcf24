//! What one request takes of each resource, with the upkeep that it causes later.

use crate::spec::{Design, Drive, Spec, Workload};
use crate::varve::{self, BLOCK_BYTES, MIB};

/// The nodes that work, and the drives of each.
#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: u32,
    pub ssds: u32,
    pub hdds: u32,
}

/// What all workloads share, and so depends on all of them.
pub struct Setting<'a> {
    pub spec: &'a Spec,
    pub shape: Shape,
    pub amplification: f64,
    /// Of reads that can be cached, the share that flash answers for disks.
    pub hit_share: f64,
    pub index_miss_share: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tier {
    /// The flash, if there is any.
    Fast,
    /// The disks, if there are any.
    Capacity,
}

/// Means for one request. The first four are seconds.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub cpu: f64,
    /// The part of that which falls on the core that owns the dataset.
    pub owner_cpu: f64,
    pub ssd: f64,
    pub hdd: f64,
    /// From clients, to clients, and from one node to another.
    pub bytes_in: f64,
    pub bytes_out: f64,
    pub bytes_between: f64,
    pub log_bytes: f64,
    pub commits: f64,
    /// What the client waits for on an idle cluster.
    pub waits: Waits,
}

#[derive(Clone, Copy, Default)]
pub struct Waits {
    pub cpu: f64,
    pub ssd: f64,
    pub hdd: f64,
    pub network: f64,
}

/// Through a switch and both kernels.
const ROUND_TRIP_SECONDS: f64 = 50e-6;

fn further_mib(bytes: f64) -> f64 {
    (bytes - BLOCK_BYTES).max(0.0) / MIB
}

/// Some transfers of one size, for each request.
#[derive(Clone, Copy)]
struct Transfer {
    tier: Tier,
    is_write: bool,
    count: f64,
    bytes: f64,
    seeks: bool,
}

impl Setting<'_> {
    fn is_hybrid(&self) -> bool {
        self.spec.ssd.is_some() && self.spec.hdd.is_some()
    }

    /// The chance that what is on some node is not on a given one.
    fn elsewhere(&self) -> f64 {
        1.0 - 1.0 / f64::from(self.shape.nodes)
    }

    /// Also says whether it is flash.
    fn drive(&self, tier: Tier) -> (&Drive, bool) {
        match (&self.spec.ssd, &self.spec.hdd, tier) {
            (Some(ssd), None, _) | (Some(ssd), _, Tier::Fast) => (ssd, true),
            (_, Some(hdd), _) => (hdd, false),
            (None, None, _) => unreachable!("a file without drives is refused"),
        }
    }

    /// `waited` is how many of these transfers the client waits for, one after another.
    fn transfer(&self, demand: &mut Demand, transfer: Transfer, waited: f64) {
        let (drive, is_flash) = self.drive(transfer.tier);
        let (iops, bandwidth) = match transfer.is_write {
            true => (drive.write_iops, drive.write_bandwidth),
            false => (drive.read_iops, drive.read_bandwidth),
        };
        let (seek, stream) = (if transfer.seeks { 1.0 / iops } else { 0.0 }, transfer.bytes / bandwidth);
        let wait = waited * (drive.latency_seconds + stream);
        // Flash works on many requests at once. A disk seeks, and then transfers.
        if is_flash {
            demand.ssd += transfer.count * seek.max(stream);
            demand.waits.ssd += wait;
        } else {
            demand.hdd += transfer.count * (seek + stream);
            demand.waits.hdd += wait;
        }
    }

    fn read(&self, demand: &mut Demand, load: &Workload, share: f64) {
        let (software, bytes) = (&self.spec.software, load.block_bytes);
        let is_varve = software.design == Design::Varve;
        let hits = if bytes <= varve::CACHED_READ_BYTES { self.hit_share } else { 0.0 };
        // A cell is not aligned, so it reaches into one more sector.
        let stored = bytes.max(BLOCK_BYTES) + if is_varve { BLOCK_BYTES } else { 0.0 };
        let read = |tier, count, bytes, seeks| Transfer {
            tier,
            is_write: false,
            count: share * count,
            bytes,
            seeks,
        };
        self.transfer(demand, read(Tier::Fast, hits, stored, !load.is_sequential), share * hits);
        let misses = 1.0 - hits;
        self.transfer(demand, read(Tier::Capacity, misses, stored, !load.is_sequential), share * misses);
        let pages = if load.is_sequential { 0.0 } else { self.index_miss_share };
        self.transfer(demand, read(Tier::Fast, pages, 2.0 * BLOCK_BYTES, true), share * pages);

        let copies = if load.protection.is_coded() { 1.0 } else { load.protection.overhead() };
        let no_copy_here = (1.0 - copies / f64::from(self.shape.nodes)).max(0.0);
        let is_owners = bytes <= varve::OWNER_READ_BYTES;
        let (hops, crossings) = match software.design {
            Design::Varve if is_owners => (self.elsewhere() + no_copy_here, self.elsewhere()),
            Design::Varve => (self.elsewhere() + no_copy_here, no_copy_here),
            Design::Ceph if load.protection.is_coded() => (self.elsewhere(), self.elsewhere()),
            Design::Ceph => (0.0, 0.0),
        };
        let (lookup, data) = (software.read * (1.0 + pages), further_mib(bytes) * software.read_mib);
        let cpu = lookup + data + hops * software.hop + crossings * further_mib(bytes) * software.hop_mib;
        // One end of a hop is the owner's. A single machine moves a connection to the owner's core.
        let owners_data = if is_owners || self.shape.nodes == 1 { data } else { 0.0 };
        demand.owner_cpu += share * (lookup + owners_data + self.elsewhere() * software.hop / 2.0);
        demand.cpu += share * cpu;
        demand.waits.cpu += share * cpu;
        demand.waits.network += share * self.wire_seconds(hops, crossings, bytes);
        demand.bytes_out += share * bytes;
        demand.bytes_between += share * crossings * bytes;
    }

    fn wire_seconds(&self, hops: f64, crossings: f64, bytes: f64) -> f64 {
        (1.0 + hops) * ROUND_TRIP_SECONDS + (1.0 + crossings) * bytes / self.spec.node.port_bandwidth
    }

    /// The CPU of a write that sends `pieces` copies or shards, with `copies` times its bytes in all.
    fn write_cpu(&self, bytes: f64, pieces: f64, copies: f64) -> f64 {
        let software = &self.spec.software;
        software.write + pieces * software.copy + copies * further_mib(bytes) * software.copy_mib
    }

    fn write_in_place(&self, demand: &mut Demand, load: &Workload, share: f64) {
        let (software, protection) = (&self.spec.software, load.protection);
        let (bytes, pieces) = (load.block_bytes, f64::from(protection.width));
        let piece_bytes = (bytes / f64::from(protection.data_shards)).max(BLOCK_BYTES);
        let write = |tier, count: f64| Transfer {
            tier,
            is_write: true,
            count: share * pieces * count,
            bytes: piece_bytes,
            seeks: !load.is_sequential,
        };
        self.transfer(demand, write(Tier::Fast, 1.0), share);
        if self.is_hybrid() {
            let absorbed = if bytes <= varve::CACHED_READ_BYTES { self.hit_share } else { 0.0 };
            self.transfer(demand, write(Tier::Capacity, 1.0 - absorbed), 0.0);
        }
        let hops = if self.shape.nodes > 1 { pieces - 1.0 } else { 0.0 };
        let cpu = self.write_cpu(bytes, pieces, protection.overhead())
            + hops * (software.hop + further_mib(piece_bytes) * software.hop_mib);
        demand.cpu += share * cpu;
        demand.waits.cpu += share * cpu;
        demand.waits.network += share * self.wire_seconds(hops.min(1.0), hops.min(1.0), bytes);
        demand.bytes_between += share * hops * piece_bytes;
    }

    fn append(&self, demand: &mut Demand, load: &Workload, share: f64) {
        let (software, protection, elsewhere) = (&self.spec.software, load.protection, self.elsewhere());
        let bytes = load.block_bytes.max(BLOCK_BYTES);
        let is_bulk = bytes
            >= if protection.is_coded() { varve::CODED_BULK_WRITE_BYTES } else { varve::BULK_WRITE_BYTES };
        let (tier, pieces, copies, to_owner) = match is_bulk {
            true => (Tier::Capacity, f64::from(protection.width), protection.overhead(), 0.0),
            false => (Tier::Fast, protection.log_copies(), protection.log_copies(), 1.0),
        };
        // Small writes share an append, so they cost a drive only their bytes.
        let count = share * copies * varve::CELL_OVERHEAD;
        self.transfer(demand, Transfer { tier, is_write: true, count, bytes, seeks: false }, share);
        let (hops, crossings) = ((1.0 + pieces) * elsewhere, (to_owner + copies) * elsewhere);
        let encode = if protection.is_coded() { bytes / varve::ENCODED_BYTES_PER_SECOND } else { 0.0 };
        let own = self.write_cpu(bytes, pieces, copies) + if is_bulk { encode } else { 0.0 };
        let between = hops * software.hop + crossings * further_mib(bytes) * software.hop_mib;
        demand.waits.cpu += share * (own + between);
        demand.waits.network +=
            share * self.wire_seconds(2.0 * elsewhere, (to_owner + 1.0) * elsewhere, bytes);
        demand.commits += share * bytes * if is_bulk { varve::BULK_COMMITS } else { varve::LOG_COMMITS };

        // Later the owner moves data out of the log, and packs what survives among overwritten blocks.
        let shifted = if !is_bulk && (self.is_hybrid() || protection.is_coded()) { 1.0 } else { 0.0 };
        let cleaned = if load.is_sequential { 0.0 } else { self.amplification - 1.0 };
        let moved = shifted + cleaned;
        for (tier, is_write, count) in [
            (Tier::Fast, false, shifted),
            (Tier::Capacity, false, cleaned),
            (Tier::Capacity, true, moved * protection.overhead()),
        ] {
            let count = share * count * varve::CELL_OVERHEAD;
            self.transfer(demand, Transfer { tier, is_write, count, bytes, seeks: false }, 0.0);
        }
        let moved_crossings = moved * (1.0 + protection.overhead()) * elsewhere;
        let upkeep =
            moved * (bytes / MIB * (software.read_mib + protection.overhead() * software.copy_mib) + encode);
        let upkeep_between = moved_crossings * bytes / MIB * software.hop_mib;
        let owners = match is_bulk && self.shape.nodes > 1 {
            true => software.write + elsewhere * software.hop / 2.0,
            false => own + between / 2.0,
        };
        demand.cpu += share * (own + between + upkeep + upkeep_between);
        demand.owner_cpu += share * (owners + upkeep + upkeep_between / 2.0);
        demand.bytes_between += share * bytes * (crossings + moved_crossings);
        demand.log_bytes += share * shifted * bytes * copies;
    }

    pub fn demand(&self, load: &Workload) -> Demand {
        let (mut demand, write_share) = (Demand::default(), 1.0 - load.read_share);
        self.read(&mut demand, load, load.read_share);
        match self.spec.software.design {
            Design::Varve => self.append(&mut demand, load, write_share),
            Design::Ceph => self.write_in_place(&mut demand, load, write_share),
        }
        demand.bytes_in = write_share * load.block_bytes;
        demand
    }
}
