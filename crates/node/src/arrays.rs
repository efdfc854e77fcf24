//! The rules for taking in protected drives: the LUNs of arrays that have redundancy of their own.
//!
//! Invariant: a drive is protected only because the user has said so, and it stays what it joined as.
//! Otherwise a pool would lose drives, and the default pool copies, without a drain's checks.

use crate::control::path_of;
use crate::platform::DriveSpec;
use std::path::Path;
use varve_cluster::{ARRAYS_FORMAT, DriveClass, DriveId, DriveRecord, Map};
use varve_io::{Result, fail};

fn is_protected(spec: &DriveSpec) -> bool {
    spec.class == Some(DriveClass::Protected)
}

pub fn check_format(map: &Map, spec: &DriveSpec) -> Result<()> {
    if is_protected(spec) && map.format() < ARRAYS_FORMAT {
        fail!(Conflict, "an older release knows no protected drives; run `varve upgrade finish` first");
    }
    Ok(())
}

pub fn check_founding(map: &Map, given: &[DriveSpec]) -> Result<()> {
    if map.drives.is_empty() && given.iter().all(is_protected) {
        fail!(
            Invalid,
            "the pool default uses no protected drive; give an ordinary --drive as well, however small"
        );
    }
    Ok(())
}

pub fn check_member(map: &Map, id: DriveId, spec: &DriveSpec) -> Result<()> {
    if spec.class.is_some() && map.drive(id).is_some_and(|drive| drive.is_of(None) == is_protected(spec)) {
        let (path, joined) =
            (spec.path.display(), if is_protected(spec) { "an ordinary" } else { "a protected" });
        fail!(
            Conflict,
            "{path} is {id}, which joined as {joined} drive; to change that, remove it and add it anew"
        );
    }
    Ok(())
}

pub fn check_successor(old: &DriveRecord, spec: &DriveSpec) -> Result<()> {
    if old.is_of(None) == is_protected(spec) {
        fail!(
            Invalid,
            "no pool uses both protected and ordinary drives, so one cannot replace the other; add the new drive, \
             move the data to a pool that uses it, and remove drive {}",
            old.id
        );
    }
    Ok(())
}

/// Whether a protected drive was last seen at the path.
pub fn was_at(map: &Map, path: &Path) -> bool {
    map.drives.iter().any(|drive| !drive.is_of(None) && path_of(drive) == path)
}
