//! How the controller spreads stores over the nodes.

use std::collections::BTreeMap;
use varve_cluster::{Map, NodeId, StoreId};
use varve_node::{Posting, Seat, assign};

/// As many as the controller moves for balance in one round.
const BALANCING: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub stores: usize,
    /// The stores for each core of the busiest node, over those of the whole cluster.
    pub busiest: f64,
    /// Stores that move, over the least possible: those of a lost node, or the share of a new one.
    pub moved_on_loss: f64,
    pub moved_on_joining: f64,
}

/// Does as the controller says until it says nothing. Returns how many stores that moves.
fn settle(seats: &[Seat], postings: &mut [Posting]) -> usize {
    let mut moved = 0;
    while let moves = assign(seats, postings, BALANCING)
        && !moves.is_empty()
    {
        moved += moves.len();
        moves.into_iter().for_each(|(store, node)| postings[store.0 as usize].owner = Some(node));
    }
    moved
}

/// With a store for each core, which is the most that one pool makes.
pub fn spread(map: &Map) -> Spread {
    let seat = |node, cores| Seat { node: NodeId(node), cores, willing: true };
    let mut seats: Vec<_> = map.nodes.iter().map(|node| seat(node.id, node.cores)).collect();
    let stores: u32 = seats.iter().map(|seat| seat.cores).sum();
    let unowned = |store| Posting { store: StoreId(store), owner: None, home: None, pinned: false };
    let mut postings: Vec<_> = (0..stores).map(unowned).collect();
    settle(&seats, &mut postings);

    let (first, mut orphaned) = (seats[0], postings.clone());
    let lost =
        orphaned.iter_mut().filter_map(|posting| posting.owner.take_if(|owner| *owner == first.node)).count();
    let moved_on_loss = settle(&seats[1..], &mut orphaned) as f64 / lost as f64;

    let mut owned = BTreeMap::new();
    postings.iter().for_each(|posting| *owned.entry(posting.owner).or_insert(0.0) += 1.0);
    let loads = seats.iter().map(|seat| owned.get(&Some(seat.node)).unwrap_or(&0.0) / f64::from(seat.cores));
    let busiest = loads.fold(0.0, f64::max);

    seats.push(seat(map.last_node + 1, first.cores));
    let share = f64::from(stores) * f64::from(first.cores) / f64::from(stores + first.cores);
    let moved_on_joining = settle(&seats, &mut postings) as f64 / share;
    Spread { stores: stores as usize, busiest, moved_on_loss, moved_on_joining }
}
