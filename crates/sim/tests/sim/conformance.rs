//! The checks of `varve-conform`, for every engine on simulated drives and objects.

use std::sync::Arc;
use varve_cluster::{CephRecord, ColdRecord, DriveClass, PoolRecord};
use varve_conform::{check, pool};
use varve_io::sabotage::{self, Fault};
use varve_sim::{Ending, Machine, Verbosity};

fn conforms(record: PoolRecord, flashes: u32) {
    let machine = Machine::new(1, Verbosity::Quiet);
    let class = |number| if number < flashes { DriveClass::Ssd } else { DriveClass::Hdd };
    let disk = |number| (machine.open(machine.new_disk(8 << 20, 512)).unwrap(), class(number));
    let disks = (0..flashes + record.protection().width + 1).map(disk).collect();
    machine.run(Ending::Kill, check(disks, Arc::new(machine.clone()), 1, record)).unwrap();
}

fn on_ceph() -> PoolRecord {
    PoolRecord { ceph: Some(CephRecord::default()), ..pool("copies:1".parse().unwrap()) }
}

#[test]
fn every_engine_conforms() {
    for protection in ["copies:1", "copies:3", "ec:2+1", "ec:2+4", "ec:4+2", "ec:8+3", "ec:20+4"] {
        let record = pool(protection.parse().unwrap());
        conforms(record.clone(), 0);
        conforms(PoolRecord { cold: Some(ColdRecord::default()), ..record.clone() }, record.copies);
    }
    conforms(on_ceph(), 0);
}

#[test]
#[should_panic(expected = "Fenced")]
fn objects_that_are_not_stamped_take_an_old_owner_s_writes() {
    sabotage::set(Some(Fault::IgnoreFence));
    conforms(on_ceph(), 0);
}
