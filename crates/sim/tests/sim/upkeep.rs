//! Background work that must end, and in good time, whatever cuts it short.

use crate::site::{BLOCK, Check, Served, Site, holds, text};
use std::time::Duration;
use varve_cluster::{DriveId, StoreId};
use varve_drive::{Drive, Label, PieceId};
use varve_sim::{Damage, Ending, Machine, Verbosity, ensure};

/// More than one chunk of the address table covers, in an order that no run of addresses follows.
const SCATTERED: usize = 1201;

async fn scatter(served: &Served, byte: u8) -> Check {
    for batch in (0..SCATTERED).collect::<Vec<_>>().chunks(16) {
        let writes = batch.iter().map(|at| served.write(at * 467 % SCATTERED, byte));
        futures_util::future::try_join_all(writes).await?;
    }
    Ok(())
}

#[test]
fn a_deleted_volume_frees_its_space_across_a_restart() {
    holds(|seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            scatter(served, 1).await?;
            tokio::time::sleep(Duration::from_secs(10)).await;
            served.node.delete_volume("v", false, true).await.map_err(text)?;
            served.node.create_volume("v", 1 << 30, None, None).await.map_err(text)?;
            let whole = (SCATTERED * BLOCK) as u64;
            while served.node.report().await.pools[0].stored_bytes == whole {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            match seed % 2 {
                0 => served.node.stop().await,
                _ => {
                    site.machine.crash_after(3 * seed);
                    tokio::time::sleep(Duration::from_secs(10)).await;
                }
            }
            Ok(())
        })?;
        site.serve(async |served| {
            served.wait_for(|report| report.pools[0].stored_bytes == 0 && report.raw_used_bytes < 200 << 10).await;
            Ok(())
        })
    });
}

/// Returns how many I/Os it takes to open a drive whose log has this many records.
fn reads_to_open(seed: u64, records: u64, bad_sectors: usize) -> Check<u64> {
    let machine = Machine::new(seed, Verbosity::Quiet);
    let disk = machine.new_disk(32 << 20, 512);
    let label = Label { area_bytes: 2 << 20, ..Label::new(1, DriveId(1), 1, 32 << 20) };
    machine.run(Ending::PowerCut, async {
        let drive = Drive::format(machine.open(disk).unwrap(), label).await.unwrap();
        for number in 0..records {
            drive.create(PieceId { store: 1, epoch: 1, number, serial: 0 }).await.unwrap();
        }
    });
    machine.damage(disk, Damage::Unreadable, bad_sectors, false);
    let before = machine.ios();
    let open = async { Drive::open(machine.open(disk).unwrap(), label).await.map(|drive| drive.list(StoreId(1))) };
    let pieces = machine.run(Ending::PowerCut, open).expect("no crash is planned").map_err(|error| error.to_string())?;
    ensure!(pieces.len() as u64 == records, "{} of {records} pieces are found", pieces.len());
    Ok(machine.ios() - before)
}

#[test]
fn a_long_log_opens_in_a_few_reads() {
    let reads = reads_to_open(0, 256, 0).unwrap();
    assert!(reads < 16, "{reads} reads");
}

#[test]
fn a_bad_sector_in_one_mirror_loses_no_record() {
    holds(|seed| reads_to_open(seed, 256, 1).map(drop));
}
