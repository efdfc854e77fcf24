//! Which node should own each store. No I/O.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use varve_cluster::{NodeId, StoreId};

/// A node that answers and has a lease.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub node: NodeId,
    pub cores: u32,
    /// It is not draining, stopping or in maintenance.
    pub willing: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Posting {
    pub store: StoreId,
    /// The node whose lease on it may still hold.
    pub owner: Option<NodeId>,
    pub home: Option<NodeId>,
    pub pinned: bool,
}

/// Stores for each core.
#[derive(Clone, Copy)]
struct Load {
    stores: u64,
    cores: u64,
}

impl Load {
    fn with_one_more(self) -> Self {
        Self { stores: self.stores + 1, ..self }
    }

    fn compare(self, other: Self) -> Ordering {
        (self.stores * other.cores).cmp(&(other.stores * self.cores))
    }
}

/// The stores that should open elsewhere, and where. At most `balancing` move only to even the load.
///
/// Of equally good nodes the earlier seat is taken. A store whose owner has no seat is left alone.
pub fn assign(seats: &[Seat], postings: &[Posting], balancing: usize) -> Vec<(StoreId, NodeId)> {
    let any_willing = seats.iter().any(|seat| seat.willing);
    let takers: Vec<_> = seats.iter().filter(|seat| seat.willing || !any_willing).collect();
    let places: BTreeMap<_, _> = takers.iter().enumerate().map(|(at, seat)| (seat.node, at)).collect();
    let place = |node: Option<NodeId>| places.get(&node?).copied();
    let mut loads: Vec<_> =
        takers.iter().map(|seat| Load { stores: 0, cores: seat.cores.max(1).into() }).collect();
    let lightest = |loads: &[Load]| {
        (0..loads.len()).min_by(|a, b| loads[*a].with_one_more().compare(loads[*b].with_one_more()))
    };

    let (mut moves, mut homeless, mut movable) = (Vec::new(), Vec::new(), vec![Vec::new(); takers.len()]);
    for posting in postings {
        let home = place(posting.home).filter(|_| posting.pinned || posting.owner.is_none());
        match (place(posting.owner), home) {
            (Some(at), home) if home.is_none_or(|home| home == at) => {
                loads[at].stores += 1;
                movable[at].extend(home.is_none().then_some(posting.store));
            }
            _ if posting.owner.is_some_and(|owner| seats.iter().all(|seat| seat.node != owner)) => {}
            (_, Some(home)) => {
                loads[home].stores += 1;
                moves.push((posting.store, takers[home].node));
            }
            (_, None) => homeless.push(posting.store),
        }
    }
    for store in homeless {
        let Some(to) = lightest(&loads) else { break };
        loads[to].stores += 1;
        moves.push((store, takers[to].node));
    }
    for _ in 0..if moves.is_empty() { balancing } else { 0 } {
        let from = (0..loads.len())
            .filter(|at| !movable[*at].is_empty())
            .max_by(|a, b| loads[*a].compare(loads[*b]));
        let Some((from, to)) = from.zip(lightest(&loads)) else { break };
        if loads[to].with_one_more().compare(loads[from]).is_ge() {
            break;
        }
        (loads[from].stores, loads[to].stores) = (loads[from].stores - 1, loads[to].stores + 1);
        moves.extend(movable[from].pop().map(|store| (store, takers[to].node)));
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(node: u32, cores: u32, willing: bool) -> Seat {
        Seat { node: NodeId(node), cores, willing }
    }

    fn owned(owners: &[u32]) -> Vec<Posting> {
        let post = |(store, &owner)| Posting {
            store: StoreId(store),
            owner: (owner > 0).then_some(NodeId(owner)),
            home: None,
            pinned: false,
        };
        (1..).zip(owners).map(post).collect()
    }

    fn moves(seats: &[Seat], postings: &[Posting]) -> Vec<(u32, u32)> {
        assign(seats, postings, 9).into_iter().map(|(store, node)| (store.0, node.0)).collect()
    }

    #[test]
    fn stores_spread_by_cores_and_then_stay() {
        let seats = [seat(1, 1, true), seat(2, 3, true)];
        assert_eq!(moves(&seats, &owned(&[0; 4])), [(1, 2), (2, 2), (3, 1), (4, 2)]);
        assert_eq!(moves(&seats, &owned(&[1; 4])), [(4, 2), (3, 2), (2, 2)]);
        assert_eq!(moves(&seats, &owned(&[1, 2, 2, 2])), []);
    }

    #[test]
    fn an_unwilling_node_is_emptied_unless_it_is_the_last() {
        assert_eq!(moves(&[seat(1, 2, false), seat(2, 2, true)], &owned(&[1, 2])), [(1, 2)]);
        assert_eq!(moves(&[seat(1, 2, false)], &owned(&[1, 0])), [(2, 1)]);
    }

    #[test]
    fn a_store_is_never_taken_from_a_node_that_may_hold_its_lease() {
        assert_eq!(moves(&[seat(2, 2, true)], &owned(&[1])), []);
    }

    #[test]
    fn a_pinned_store_goes_home_and_stays_there() {
        let seats = [seat(1, 1, true), seat(2, 1, true)];
        let pin = |posting| Posting { home: Some(NodeId(1)), pinned: true, ..posting };
        let postings: Vec<_> = owned(&[1, 1, 2]).into_iter().map(pin).collect();
        assert_eq!(moves(&seats, &postings), [(3, 1)]);
        assert_eq!(moves(&seats, &postings[..2]), []);
    }
}
