//! The reference model: which volumes and snapshots exist, and what each may hold. No I/O.
//!
//! Invariant: at most one command is in doubt, and nothing touches its volume until that is settled.

pub mod grain;
mod image;

pub use image::{Image, Tick};

use std::collections::BTreeMap;
use std::ops::Range;

/// A change to the catalog. Names are never reused, except those of deleted volumes.
#[derive(Clone, Debug)]
pub enum Command {
    Create { grains: usize },
    Grow { grains: usize },
    Rename { to: String },
    Delete,
    Snapshot { name: String },
    DeleteSnapshot { name: String },
    RollBack { to: String },
    Clone { from: String, name: String },
}

/// A command that has begun, and that the model has not yet applied or dropped.
#[derive(Clone, Debug)]
pub struct Pending {
    pub volume: String,
    pub command: Command,
    pub during: Range<Tick>,
}

/// Each volume by its name, and each snapshot by `VOLUME@SNAPSHOT`.
pub type Sizes = BTreeMap<String, u64>;

#[derive(Clone, Default)]
pub struct Model {
    /// By the names of [`Sizes`].
    pub images: BTreeMap<String, Image>,
    pub pending: Option<Pending>,
    last_tick: Tick,
}

pub fn volume_of(name: &str) -> &str {
    name.split_once('@').map_or(name, |(volume, _)| volume)
}

impl Model {
    pub fn tick(&mut self) -> Tick {
        self.last_tick += 1;
        self.last_tick
    }

    pub fn image(&mut self, name: &str) -> &mut Image {
        self.images.get_mut(name).expect("sessions end before the catalog changes")
    }

    /// The volumes and snapshots that are not in doubt.
    pub fn names(&self) -> Vec<String> {
        let in_doubt = |name| self.pending.as_ref().is_some_and(|pending| pending.volume == volume_of(name));
        self.images.keys().filter(|name| !in_doubt(name)).cloned().collect()
    }

    pub fn volumes(&self) -> Vec<String> {
        self.names().into_iter().filter(|name| !name.contains('@')).collect()
    }

    pub fn sizes(&self) -> Sizes {
        self.images.iter().map(|(name, image)| (name.clone(), grain::offset_of(image.grains()))).collect()
    }

    /// The pending command has taken effect.
    pub fn apply(&mut self) {
        let Pending { volume, command, during } = self.pending.take().expect("a command is pending");
        let images = &mut self.images;
        let at = |snapshot: &str| format!("{volume}@{snapshot}");
        match command {
            Command::Create { grains } => drop(images.insert(volume, Image::new(grains))),
            Command::Grow { grains } => self.image(&volume).grow(grains),
            Command::Rename { to } => {
                let moved: Vec<_> = images.extract_if(.., |name, _| volume_of(name) == volume).collect();
                images.extend(moved.into_iter().map(|(name, image)| (name.replacen(&volume, &to, 1), image)));
            }
            Command::Delete => images.retain(|name, _| volume_of(name) != volume),
            Command::Snapshot { name } => drop(images.insert(at(&name), images[&volume].frozen(during))),
            Command::DeleteSnapshot { name } => drop(images.remove(&at(&name))),
            Command::RollBack { to } => drop(images.insert(volume.clone(), images[&at(&to)].clone())),
            Command::Clone { from, name } => drop(images.insert(name, images[&at(&from)].clone())),
        }
    }

    pub fn crash(&mut self) {
        let now = self.tick();
        self.images.values_mut().for_each(|image| image.crash(now));
    }

    /// No request is under way.
    pub fn rest(&mut self) {
        for name in self.names() {
            self.image(&name).forget_ruled_out();
        }
    }
}
