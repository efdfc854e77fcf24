//! Deletes pieces: those that a published root has condemned, and those that nothing names.
//!
//! Invariant: a piece is deleted only when neither the published record nor any view in use names
//! it, and never if a later epoch made it.

use super::Upkeep;
use varve_io::Result;
use varve_io::sabotage::{Fault, broken};
use varve_pool::Layout;

impl Upkeep {
    pub(super) fn can_delete(&self) -> bool {
        self.condemned.front().is_some_and(|(serial, _)| !self.owner.is_pinned(*serial))
    }

    pub(super) async fn delete_condemned(&mut self) -> Result<()> {
        let mut layouts = Vec::new();
        while self.can_delete() {
            layouts.extend(self.condemned.pop_front().into_iter().flat_map(|(_, layouts)| layouts));
        }
        self.owner.pool().delete(self.owner.epoch, layouts).await;
        Ok(())
    }

    /// Finds what failed steps, earlier owners and drives that were away have left behind.
    pub(super) async fn sweep(&mut self) -> Result<()> {
        assert!(self.unpublished.is_none(), "the published root may name what the tree does not");
        let owner = &self.owner;
        let pen = owner.recorder.take().await;
        owner.desk.sweep_wanted.set(false);
        let (pieces, view) = (owner.pool().list().await, owner.view());
        drop(pen);
        let condemned = || self.condemned.iter().flat_map(|(_, layouts)| layouts);
        let orphan = |(number, place)| {
            let mut naming =
                view.layout(number).into_iter().chain(condemned().filter(|layout| layout.number == number));
            let named = naming.any(|layout| layout.places.contains(&place));
            (!named && (place.epoch <= owner.epoch.0 || broken(Fault::DeleteLaterEpoch))).then(|| Layout {
                epoch: place.epoch,
                number,
                places: vec![place],
            })
        };
        let orphans = pieces.into_iter().filter_map(orphan).collect();
        drop(view);
        owner.pool().delete(owner.epoch, orphans).await;
        Ok(())
    }
}
