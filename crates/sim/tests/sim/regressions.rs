//! Faults that seeds have found, as scripts: a seed takes another course whenever the code changes.

use crate::site::{FOR_EVER, Site, holds, path, spec, text};
use varve_sim::{Ailment, Ending};

#[test]
fn a_failing_drive_that_has_swapped_paths_does_not_stop_the_start() {
    holds(|seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| served.write(0, 1).await)?;
        site.machine.plug(&path(0), site.disks[1]);
        site.machine.plug(&path(1), site.disks[0]);
        site.afflict(0, Ailment::ReadErrors, FOR_EVER);
        for _ in 0..seed % 3 {
            let start = site.machine.run(Ending::Kill, site.start(vec![spec(0), spec(1)]));
            start.expect("no crash is planned").map_err(text)?;
        }
        site.serve(async |served| {
            served.expect(0..1, 1).await?;
            site.cure();
            served.wait_for(|report| report.protected).await;
            Ok(())
        })
    });
}

#[test]
fn a_tail_whose_only_copy_fails_in_the_takeover_destroys_no_block() {
    holds(|seed| {
        let site = Site::new(seed, 2, 2);
        site.serve(async |served| {
            served.write(0, 1).await?;
            site.afflict(1, Ailment::LostWrites, FOR_EVER);
            served.write(0, 2).await
        })?;
        site.cure();
        site.afflict(0, Ailment::FlippedReads, FOR_EVER);
        site.serve(async |served| served.expect(0..1, 1).await.or(served.expect(0..1, 2).await))
    });
}
