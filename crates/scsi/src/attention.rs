//! Unit attentions: what has changed since an initiator was last told.

use crate::sense::Sense;
use varve_volume::Profile;
use varve_volume::reservations::{Loss, Reservations};

/// What others have done to the reservations of `nexus`.
pub fn of_reservations(old: &Reservations, new: &Reservations, nexus: &str) -> Option<Sense> {
    Some(match new.loss_since(old, nexus)? {
        Loss::Cleared => Sense::RESERVATIONS_PREEMPTED,
        Loss::Registration => Sense::REGISTRATIONS_PREEMPTED,
        Loss::Released => Sense::RESERVATIONS_RELEASED,
    })
}

pub fn of_volume(old: &Profile, new: &Profile) -> impl Iterator<Item = Sense> {
    let changes = [
        (old.settings.reservations.resets != new.settings.reservations.resets, Sense::WAS_RESET),
        (old.size_bytes != new.size_bytes, Sense::CAPACITY_CHANGED),
        (old.owner != new.owner, Sense::PATHS_CHANGED),
    ];
    changes.into_iter().filter_map(|(has_changed, sense)| has_changed.then_some(sense))
}
