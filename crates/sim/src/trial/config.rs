//! The shape of one cluster's run, drawn from its seed. Each run leaves some kinds of fault out.

use super::storm::Fault;
use crate::{Dice, Shape};
use varve_node::Protection;
use varve_store::Tuning;

#[derive(Debug)]
pub struct Config {
    pub nodes: usize,
    pub shape: Shape,
    pub copies: usize,
    /// The pools have the code 2+1 in place of two copies.
    pub coded: bool,
    /// The first node holds data as a single machine before it becomes a cluster.
    pub began_alone: bool,
    pub volumes: usize,
    /// Of each volume. Few, so that clients overlap.
    pub blocks: usize,
    pub clients: usize,
    pub episodes: usize,
    pub faults: Vec<Fault>,
    /// The volumes' tenant starts with every feature on.
    pub tenancy: bool,
}

impl Config {
    pub fn from_seed(seed: u64) -> Self {
        let dice = Dice::new(seed, 20);
        let tuning = Tuning {
            layer_entries: dice.one_of(&[12, 32, 100]),
            page_rows: dice.one_of(&[8, 24, 100]),
            section_leaves: dice.within(2..=6),
            merge_stacks: dice.one_of(&[16, 64, 400]),
            cold_seconds: 40,
        };
        let (copies, always) = (dice.one_of(&[2, 3, 3]), dice.one_of(&Fault::ALL));
        Self {
            nodes: dice.weighted(&[(6, 3), (3, 4), (1, 5)]),
            shape: Shape { drives: dice.one_of(&[1, 1, 2]), cores: dice.one_of(&[1, 1, 1, 2]), tuning },
            copies,
            coded: copies == 2 && Dice::new(seed, 31).percent(50),
            began_alone: copies == 3 && dice.percent(15),
            volumes: dice.within(1..=3),
            blocks: dice.one_of(&[24, 40, 96]),
            clients: dice.within(3..=5),
            tenancy: false,
            episodes: dice.within(2..=4),
            faults: Fault::ALL.into_iter().filter(|fault| *fault == always || dice.percent(55)).collect(),
        }
    }

    pub fn protection(&self) -> Protection {
        if self.coded { Protection::code(2, 1) } else { Protection::copies(self.copies as u32) }
    }

    /// The volumes start in the first. Both have the same protection, over hosts.
    pub fn pools(&self) -> [&'static str; 2] {
        [if self.copies == 3 { "default" } else { "pair" }, "other"]
    }
}
