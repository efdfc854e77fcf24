//! Finds a node's drives as it starts.
//!
//! Invariant: every disk is identified before any is written, so a start that is refused has
//! changed nothing.

use crate::control::{Control, path_of};
use crate::intake::{Found, UNDECLARED, remembered, seen_at};
use crate::platform::DriveSpec;
use crate::report::Stray;
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::path::PathBuf;
use varve_cluster::Map;
use varve_io::{Progress, Result, fail};

fn is_found(found: &[Found], id: u32) -> bool {
    found.iter().any(|found| matches!(found, Found::Member(drive) if drive.label().drive == id))
}

/// The paths at which the members that were not found should be, and those that differ from the map.
///
/// Device names change places between boots. A member whose path another has taken is presumed to
/// be the disk that does not work at a path which some member has left.
fn whereabouts(map: &Map, specs: &[DriveSpec], found: &[Found]) -> (Vec<PathBuf>, BTreeMap<u32, Vec<u8>>) {
    let at = |drive| specs.iter().position(|spec| spec.path == path_of(drive)).map(|at| &found[at]);
    let (present, absent): (Vec<_>, Vec<_>) = map.drives.iter().partition(|drive| is_found(found, drive.id));
    let mut left = present.into_iter().filter(|drive| matches!(at(drive), Some(Found::Unusable(_))));
    let (mut paths, mut followed) = (Vec::new(), BTreeMap::new());
    for drive in absent {
        let other = matches!(at(drive), Some(Found::Member(_))).then(|| left.next()).flatten();
        paths.push(path_of(other.unwrap_or(drive)));
        followed.extend(other.map(|other| (drive.id, other.path.clone())));
    }
    (paths, followed)
}

pub async fn take_drives(control: &Control, mut specs: Vec<DriveSpec>, progress: Progress) -> Result<()> {
    let (mut map, given) = (Map::clone(&control.map()), specs.len());
    map.drives.retain(|drive| drive.host == control.this().0);
    let stray = |path, reason| control.seen().strays.push(Stray { node: control.this().0, path, reason });
    for (at, spec) in specs.iter().enumerate() {
        if specs[..at].iter().any(|earlier| earlier.path == spec.path) {
            fail!(Invalid, "{} is given twice", spec.path.display());
        }
    }
    for spec in &mut specs {
        spec.sparse |= map.drives.iter().any(|drive| drive.sparse && path_of(drive) == spec.path);
    }
    let mut found = join_all(specs.iter().map(|spec| control.identify(spec)))
        .await
        .into_iter()
        .collect::<Result<Vec<_>>>()?;

    // A member that was given may be the one at a remembered path, under another name.
    for drive in map.drives.iter().filter(|drive| !is_found(&found, drive.id)) {
        if specs.iter().all(|spec| spec.path != path_of(drive)) {
            specs.push(remembered(drive));
        }
    }
    let outcomes = join_all(specs[given..].iter().map(|spec| control.identify(spec))).await;
    let any_member =
        found.iter().chain(outcomes.iter().flatten()).any(|found| matches!(found, Found::Member(_)));
    for outcome in outcomes {
        // A dead drive's old name may have passed to a disk that something else is using.
        found.push(match outcome {
            Ok(Found::Busy(error)) if any_member => Found::Unusable(error),
            outcome => outcome?,
        });
    }
    if let Some(Found::Busy(error)) = found.iter().find(|found| matches!(found, Found::Busy(_))) {
        return Err(error.clone());
    }

    let (absent, followed) = whereabouts(&map, &specs, &found);
    let (mut members, mut fresh) = (Vec::new(), Vec::new());
    for (at, (spec, found)) in specs.into_iter().zip(found).enumerate() {
        let expected = absent.contains(&spec.path);
        match found {
            Found::Member(drive) => members.push((control.readmit(&spec, drive)?, spec)),
            Found::Held(id, holder) => stray(
                spec.path,
                format!(
                    "it is {id}, which {holder} has now; to take it back, stop that node and run `varve drive add`"
                ),
            ),
            Found::Free(opened)
                if spec.class.is_none()
                    && (at < given || opened.is_some())
                    && crate::arrays::was_at(&map, &spec.path) =>
            {
                stray(spec.path, UNDECLARED.to_owned());
            }
            Found::Free(opened) if at < given || (expected && opened.is_some()) => {
                match control.check_size(&spec, opened.as_ref()) {
                    Ok(()) => fresh.push((spec, opened, expected)),
                    Err(error) if expected => stray(spec.path, error.message),
                    Err(error) => return Err(error),
                }
            }
            Found::Free(_) => {}
            Found::Unusable(error) if expected || at >= given => stray(spec.path, error.message),
            Found::Unusable(error) | Found::Busy(error) => return Err(error),
        }
    }

    // Drives that fail now degrade their pools, and do not stop the node.
    let moved = |map: &mut Map| {
        for (id, spec) in &members {
            if let Some(holder) = control.other_holder(map, *id) {
                fail!(Unavailable, "{holder} has just taken {id}");
            }
            seen_at(map, *id, spec, control.this());
        }
        for drive in &mut map.drives {
            drive.path = followed.get(&drive.id).unwrap_or(&drive.path).clone();
        }
        Ok(())
    };
    if let Err(error) = control.change_map(moved).await {
        if control.membership.is_some() {
            return Err(error);
        }
        tracing::warn!("the map could not be brought up to date: {error}");
    }
    let mut prepared = Vec::new();
    for (spec, opened, expected) in fresh {
        prepared.push((spec.path.clone(), expected, control.prepare(spec, opened, progress.clone()).await));
        if let Some((_, false, Err(error))) = prepared.last() {
            return Err(error.clone());
        }
    }
    for (path, expected, prepared) in prepared {
        match async { control.enlist(prepared?, None).await }.await {
            Err(error) if expected => stray(path, error.message),
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
