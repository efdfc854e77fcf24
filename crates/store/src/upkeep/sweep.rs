//! Deletes pieces: those that a published root has condemned, and those that nothing names.
//!
//! Invariant: a piece is deleted only when neither the published record nor any view in use names
//! it, and never if a later epoch made it.

use super::Upkeep;
use crate::hot::is_cache_segment;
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
        self.delete(layouts).await;
        Ok(())
    }

    /// Waits only for the drives.
    async fn delete(&self, layouts: Vec<Layout>) {
        let (outside, layouts): (Vec<_>, Vec<_>) = layouts.into_iter().partition(Layout::is_outside);
        let owner = self.owner.clone();
        // A drive that fails here is swept when it is back.
        let _ = owner.pool().delete(owner.epoch, layouts).await;
        if !outside.is_empty() {
            tokio::task::spawn_local(async move {
                if owner.pool().delete(owner.epoch, outside).await.is_err() {
                    owner.desk.litter.set(true);
                }
            });
        }
    }

    /// Finds what failed steps, earlier owners and drives that were away have left behind.
    pub(super) async fn sweep(&mut self) -> Result<()> {
        // This listing is older than the view, which is safe: what nothing names now, nothing will.
        let (mut found, owner) = (self.take_listing().await, &self.owner);
        let pen = owner.recorder.take().await;
        owner.desk.sweep_wanted.set(false);
        let (pieces, view) = (owner.pool().list().await, owner.view());
        drop(pen);
        found.extend(pieces.into_iter().map(|(number, place)| Layout::new(place.epoch, number, vec![place])));
        found.retain(|piece| piece.epoch <= owner.epoch.0 || broken(Fault::DeleteLaterEpoch));
        owner.hot().inherit(found.extract_if(.., |piece| is_cache_segment(piece.number)).collect());
        // Only a root drops segments, so these layouts are all that the published one has beyond the view.
        let superseded = owner.desk.superseded.borrow().clone();
        let condemned = || self.condemned.iter().flat_map(|(_, layouts)| layouts).chain(&superseded);
        found.retain(|piece| {
            let (number, is_it) = (piece.number, |place: &varve_pool::Place| place.is_piece(piece.places[0]));
            let mut naming =
                view.layout(number).into_iter().chain(condemned().filter(|layout| layout.number == number));
            !naming.any(|layout| layout.places.iter().any(is_it)) && !self.is_on_errand(number)
        });
        drop(view);
        self.delete(found).await;
        Ok(())
    }
}
