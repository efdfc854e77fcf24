//! Each safety rule that shows on a whole node: kept as it is, and then broken on purpose.

use crate::site::{BLOCK, CACHE_BYTES, FOR_EVER, Site, attach, guards, path, text};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;
use varve_cluster::PoolRecord;
use varve_io::sabotage::{self, Fault};
use varve_io::{ErrorKind, crc32c_salted};
use varve_pool::Native;
use varve_sim::{Ailment, Config, Ending, Verbosity, ensure, simulate};
use varve_store::{Key, Moment, Packer, RequestId, SessionId};

/// Some early seed must fail with the rule broken, and pass with it kept.
fn seeds_guard(fault: Fault) {
    let violation = |seed| simulate(Config::from_seed(seed), Verbosity::Quiet).violation;
    sabotage::set(Some(fault));
    let found = (0..100).find_map(|seed| Some((seed, violation(seed)?)));
    sabotage::set(None);
    let (seed, broken) = found.expect("breaking the rule goes unnoticed");
    println!("{fault:?}, seed {seed}: {broken}");
    assert_eq!(violation(seed), None, "seed {seed}");
}

#[test]
fn an_acknowledged_write_is_on_every_copy() {
    guards(Fault::AckFirstCopy, |seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| {
            served.write(0, 1).await?;
            site.afflict(1, Ailment::Hangs, Duration::from_secs(2));
            served.write(0, 2).await
        })?;
        site.cure();
        site.machine.unplug(&path(0));
        site.serve(async |served| served.expect(0..1, 2).await)
    });
}

#[test]
fn a_torn_append_spares_the_writes_before_it() {
    guards(Fault::RewriteAckedSector, |seed| {
        let site = Site::new(seed, 1, 1);
        for block in 0..8 {
            site.serve(async |served| {
                served.write(block, 1).await?;
                site.machine.crash_after(1 + seed % 2);
                served.write(100, 2).await
            })?;
        }
        site.serve(async |served| served.expect(0..8, 1).await)
    });
}

#[test]
fn frames_that_fail_are_repeated_elsewhere() {
    guards(Fault::DropFailedFrames, |seed| {
        let site = Site::new(seed, 3, 2);
        site.serve(async |served| {
            served.write(0, 1).await?;
            site.afflict(seed as usize % 3, Ailment::WriteErrors, FOR_EVER);
            served.write(1, 1).await?;
            served.write(2, 1).await
        })?;
        site.cure();
        site.serve(async |served| served.expect(0..3, 1).await)
    });
}

#[test]
fn an_abandoned_frame_is_not_replayed() {
    guards(Fault::IgnoreSealedLength, |seed| {
        let site = Site::new(seed, 4, 2);
        site.serve(async |served| {
            served.write(0, 1).await?;
            site.afflict(seed as usize % 4, Ailment::WriteErrors, FOR_EVER);
            served.node.create_snapshot("v", "once").await.map(drop).map_err(text)
        })?;
        site.cure();
        site.serve(async |served| {
            let snapshots = served.node.volume("v").await.map_err(text)?.snapshots;
            ensure!(snapshots.len() == 1, "the snapshots are {snapshots:?}");
            Ok(())
        })
    });
}

#[test]
fn a_takeover_finds_every_journal_segment() {
    guards(Fault::UnrecordedJournal, |seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| served.write(0, 1).await)?;
        site.serve(async |served| served.expect(0..1, 1).await)
    });
}

/// Two copies, of which the `short` one lacks the journal's last frame.
fn uneven_tails(seed: u64, short: usize) -> Result<Site, String> {
    let site = Site::new(seed, 2, 2);
    site.serve(async |served| {
        served.write(0, 1).await?;
        site.afflict(short, Ailment::LostWrites, FOR_EVER);
        served.write(0, 2).await
    })?;
    site.cure();
    Ok(site)
}

#[test]
fn a_takeover_takes_the_longest_tail() {
    guards(Fault::FirstTail, |seed| {
        uneven_tails(seed, seed as usize % 2)?.serve(async |served| served.expect(0..1, 2).await)
    });
}

#[test]
fn a_takeover_protects_the_tail_before_it_serves() {
    guards(Fault::SkipReprotect, |seed| {
        let site = uneven_tails(seed, 1)?;
        site.serve(async |_| Ok(()))?;
        site.machine.unplug(&path(0));
        site.serve(async |served| served.expect(0..1, 2).await)
    });
}

#[test]
fn damage_below_a_durable_point_does_not_end_the_journal() {
    guards(Fault::DamageIsTornTail, |seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            served.write(0, 1).await?;
            served.write(1, 2).await
        })?;
        site.decay(0, 1);
        site.serve(async |served| {
            let damaged = served.read(0).await.map(drop).map_err(|error| error.kind);
            ensure!(damaged == Err(ErrorKind::Damaged), "a read of the damaged block gives {damaged:?}");
            served.expect(1..2, 2).await
        })
    });
}

#[test]
fn segments_outlive_every_published_root_that_names_them() {
    seeds_guard(Fault::DeleteBeforePublish);
}

#[test]
fn a_snapshot_keeps_its_blocks_alive() {
    seeds_guard(Fault::FreeVisibleBlocks);
}

#[test]
fn blocks_of_a_revoked_grant_are_not_committed() {
    guards(Fault::CommitRevokedGrant, |seed| {
        let (site, acknowledged) = (Site::new(seed, 2, 2), std::cell::Cell::new(0));
        site.serve(async |served| {
            let client = varve_sim::clients(&served.node).await.map_err(text)?.remove(0);
            let store = client.owned(*client.cores().routes().keys().next().unwrap()).map_err(text)?;
            let (dataset, id) =
                (store.catalog().named("v").unwrap().id(), SessionId { caller: 7, attempt: 1 });
            store.begin_session(id, (dataset, Moment::NOW), true, None).await.map_err(text)?;
            let session = store.sessions().get(id).map_err(text)?;
            let pool = Native::new(
                client.reach().clone(),
                PoolRecord::default(),
                store.id(),
                varve_cluster::Flash::Auto,
            );
            let mut packer =
                Packer::new(store.grant(&session).await.map_err(text)?, &pool, client.resources())
                    .map_err(text)?;
            let placed = packer.append(&pool, &[3; BLOCK]).expect("it fits").await.map_err(text)?;

            // The commit is held up until a root has condemned the empty grant.
            store.give_back(id.caller, placed.segment);
            sleep(Duration::from_secs(5)).await;
            let (request, key) = (RequestId { number: 1, floor: 1 }, Key::new(dataset, 0, 0));
            if store.commit_placed(&session, request, key, placed).await.is_ok() {
                acknowledged.set(3);
            }
            Ok(())
        })?;
        site.serve(async |served| served.expect(0..1, acknowledged.get()).await)
    });
}

#[test]
fn a_fenced_session_cannot_write_late() {
    guards(Fault::IgnoreSessionFence, |seed| {
        let site = Site::new(seed, 1, 1);
        site.serve(async |served| {
            served.write(0, 1).await?;
            let old = attach(&served.node, "v").await?;
            // A write of part of a block must first read it, so the stall holds it up.
            site.afflict(0, Ailment::Hangs, Duration::from_secs(2));
            let (late, ()) = tokio::join!(biased; old.write(0, vec![2; 100].into()), async { old.fence() });
            served.expect(0..1, 1).await?;
            ensure!(late.is_err(), "the fenced write is acknowledged");
            Ok(())
        })
    });
}

#[test]
fn a_bad_copy_is_never_returned_and_is_repaired() {
    guards(Fault::SkipChecksum, |seed| {
        let (site, bad) = (Site::new(seed, 2, 2), seed as usize % 2);
        site.serve(async |served| {
            served.write(0, 7).await?;
            site.decay(bad, 7);
            served.expect(0..1, 7).await?;
            let run = served.node.start_scrub().await;
            served
                .wait_for(|report| report.scrub.run >= run && !report.scrub.running && report.protected)
                .await;
            Ok(())
        })?;
        site.machine.unplug(&path(1 - bad));
        site.serve(async |served| served.expect(0..1, 7).await)
    });
}

#[test]
fn the_drives_alone_rebuild_the_cluster_state() {
    guards(Fault::SkipNotes, |seed| {
        let site = Site::new(seed, 3, 2);
        site.serve(async |served| served.fill(0..300, 1).await.map_err(text))?;
        site.recover(&[0, 1, 2], false)?;
        site.serve(async |served| served.expect(0..300, 1).await)
    });
}

#[test]
fn a_restored_backup_is_refused() {
    guards(Fault::TrustStaleState, |seed| {
        let site = Site::new(seed, 2, 2);
        let backup = Arc::new(site.state.borrow().backup());
        site.serve(async |served| served.write(0, 1).await)?;
        site.state.replace(backup);
        let refusal = site.machine.run(Ending::Kill, site.start(vec![])).and_then(Result::err);
        ensure!(refusal.is_some_and(|error| error.message.contains("varve recover")), "the node starts");
        site.recover(&[0, 1], false)?;
        site.serve(async |served| served.expect(0..1, 1).await)
    });
}

#[test]
fn a_full_pool_can_still_be_emptied() {
    guards(Fault::NoReserve, |seed| {
        Site::new(seed, 1, 1).serve(async |served| {
            let mut end = 0;
            for blocks in [16, 1] {
                let refusal = loop {
                    match served.fill(end..end + blocks, 1).await {
                        Ok(()) => end += blocks,
                        Err(refusal) => break refusal,
                    }
                };
                ensure!(refusal.kind == ErrorKind::NoSpace, "a full pool answers: {refusal}");
            }
            served.expect(0..end, 1).await?;
            served.volume.zero(0, (end / 2 * BLOCK) as u64).await.map_err(text)?;
            served.fill(0..end / 4, 2).await.map_err(text)
        })
    });
}

#[test]
fn the_index_cache_stays_within_its_bound() {
    guards(Fault::UnboundedCache, |seed| {
        Site::new(seed, 1, 1).serve(async |served| {
            for block in 0..400 {
                served.write(2 * block, 1).await?;
            }
            sleep(Duration::from_secs(3)).await;
            for block in 0..400 {
                served.expect(2 * block..2 * block + 1, 1).await?;
            }
            let bytes = served.node.report().await.counters.index_cache_bytes;
            ensure!(bytes <= CACHE_BYTES, "the cache holds {bytes} bytes");
            Ok(())
        })
    });
}

#[test]
fn a_drive_of_a_newer_format_is_refused() {
    guards(Fault::IgnoreFormatVersion, |seed| {
        let site = Site::new(seed, 1, 1);
        let labels = site.machine.edit(site.disks[0], b"VARVEDRV", |label, _| {
            label[8] += 1;
            let sum = crc32c_salted(0, &label[..36]);
            label[36..40].copy_from_slice(&sum.to_le_bytes());
        });
        assert_eq!(labels, 2);
        let refusal = site.machine.run(Ending::Kill, site.start(vec![])).and_then(Result::err);
        ensure!(refusal.is_some_and(|error| error.message.contains("upgrade Varve")), "the node starts");
        Ok(())
    });
}
