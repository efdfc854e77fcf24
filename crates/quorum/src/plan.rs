//! Chooses the next change to etcd's members. It does no I/O.
//!
//! Invariant: after any change that it chooses, a majority of the voters is up.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Leads,
    Up,
    Down,
    /// Down for so long that another node should have its seat.
    Lost,
}

#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub node: u32,
    pub learner: bool,
    pub health: Health,
}

/// A node that has started at least once, and is not being drained.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub node: u32,
    pub rack: u32,
    /// It could be given a seat now.
    pub available: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AddLearner(u32),
    Promote(u32),
    /// Before the leader is removed.
    MoveLeaderTo(u32),
    Remove(u32),
}

pub fn wanted(machines: &[Machine]) -> usize {
    match machines.len() {
        ..=2 => 1,
        3 | 4 => 3,
        5.. => 5,
    }
}

impl Seat {
    fn is_up(&self) -> bool {
        matches!(self.health, Health::Leads | Health::Up)
    }
}

/// The nodes that should vote: in as many racks as can be, and otherwise those that vote already.
fn chosen(seats: &[Seat], machines: &[Machine]) -> Vec<u32> {
    let seat = |machine: &Machine| seats.iter().find(|seat| seat.node == machine.node);
    let votes = |machine: &Machine| seat(machine).is_some_and(|seat| !seat.learner);
    let standing = |machine: &Machine| match seat(machine).map(|seat| (seat.learner, seat.health)) {
        Some((false, Health::Leads)) => 0,
        Some((false, Health::Up)) => 1,
        Some((false, _)) => 2,
        Some((true, _)) => 3,
        None => 4,
    };
    let is_lost = |machine: &Machine| seat(machine).is_some_and(|seat| seat.health == Health::Lost);
    let mut left: Vec<_> = machines
        .iter()
        .filter(|machine| votes(machine) || (machine.available && !is_lost(machine)))
        .collect();
    let mut chosen = Vec::<&Machine>::new();
    while chosen.len() < wanted(machines) {
        let crowd = |machine: &Machine| chosen.iter().filter(|other| other.rack == machine.rack).count();
        let rank = |machine: &Machine| (is_lost(machine), crowd(machine), standing(machine), machine.node);
        let Some(best) = (0..left.len()).min_by_key(|&at| rank(left[at])) else { break };
        chosen.push(left.swap_remove(best));
    }
    // An even number survives no more failures than the odd one below it, and has more ways to fail.
    if chosen.len().is_multiple_of(2)
        && let Some(at) = chosen.iter().rposition(|machine| !votes(machine))
    {
        chosen.remove(at);
    }
    chosen.into_iter().map(|machine| machine.node).collect()
}

pub fn next_step(seats: &[Seat], machines: &[Machine]) -> Option<Step> {
    let voters: Vec<_> = seats.iter().filter(|seat| !seat.learner).collect();
    let up = voters.iter().filter(|voter| voter.is_up()).count();
    if up <= voters.len() / 2 {
        return None;
    }
    let chosen = chosen(seats, machines);
    let mut others: Vec<_> = voters.iter().filter(|voter| !chosen.contains(&voter.node)).collect();
    others.sort_by_key(|voter| (voter.is_up(), voter.health == Health::Leads));

    let is_leaving = |seat: &Seat| machines.iter().all(|machine| machine.node != seat.node);
    if let Some(dead) = others.iter().find(|voter| !voter.is_up() && is_leaving(voter)) {
        return Some(Step::Remove(dead.node));
    }
    if let Some(learner) = seats.iter().find(|seat| seat.learner) {
        if !chosen.contains(&learner.node) {
            return Some(Step::Remove(learner.node));
        }
        return learner.is_up().then_some(Step::Promote(learner.node));
    }
    // A voter goes only once another has come, so a change never costs a failure that was survived.
    if let Some(surplus) = others.first().filter(|_| voters.len() > wanted(machines))
        && up - usize::from(surplus.is_up()) > (voters.len() - 1) / 2
    {
        if surplus.health != Health::Leads {
            return Some(Step::Remove(surplus.node));
        }
        let heirs = voters.iter().filter(|voter| voter.health == Health::Up);
        return heirs
            .max_by_key(|voter| chosen.contains(&voter.node))
            .map(|heir| Step::MoveLeaderTo(heir.node));
    }
    chosen.into_iter().find(|node| seats.iter().all(|seat| seat.node != *node)).map(Step::AddLearner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Health::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn machines(nodes: &[(u32, bool)]) -> Vec<Machine> {
        nodes.iter().map(|&(node, available)| Machine { node, rack: 0, available }).collect()
    }

    fn all_up(count: u32) -> Vec<Machine> {
        (1..=count).map(|node| Machine { node, rack: 0, available: true }).collect()
    }

    /// Carries out steps until there is none, checks each, and returns the voters.
    fn settle(voters: &[(u32, Health)], machines: &[Machine]) -> Vec<u32> {
        let mut seats: Vec<_> =
            voters.iter().map(|&(node, health)| Seat { node, learner: false, health }).collect();
        for _ in 0..40 {
            let at = |node| seats.iter().position(|seat| seat.node == node).unwrap();
            match next_step(&seats, machines) {
                None => {
                    assert!(seats.iter().all(|seat| !seat.learner));
                    seats.sort_by_key(|seat| seat.node);
                    return seats.iter().map(|seat| seat.node).collect();
                }
                Some(Step::AddLearner(node)) => {
                    assert!(machines.iter().any(|machine| machine.node == node && machine.available));
                    assert!(seats.iter().all(|seat| !seat.learner && seat.node != node));
                    seats.push(Seat { node, learner: true, health: Up });
                }
                Some(Step::Promote(node)) => {
                    let at = at(node);
                    seats[at].learner = false;
                }
                Some(Step::Remove(node)) => assert_ne!(seats.remove(at(node)).health, Leads),
                Some(Step::MoveLeaderTo(node)) => {
                    let at = at(node);
                    seats.iter_mut().filter(|seat| seat.health == Leads).for_each(|seat| seat.health = Up);
                    seats[at].health = Leads;
                }
            }
            let voters = || seats.iter().filter(|seat| !seat.learner);
            assert!(voters().filter(|seat| seat.is_up()).count() > voters().count() / 2, "{seats:?}");
        }
        panic!("the voters keep changing: {seats:?}");
    }

    #[test]
    fn there_are_one_three_or_five_voters() {
        for (nodes, voters) in [(1, 1), (2, 1), (3, 3), (4, 3), (5, 5), (9, 5)] {
            assert_eq!(settle(&[(1, Leads)], &all_up(nodes)), Vec::from_iter(1..=voters));
        }
        assert_eq!(settle(&[(1, Leads)], &machines(&[(1, true), (2, true), (3, false)])), [1]);
    }

    #[test]
    fn a_voter_is_replaced_only_when_it_is_lost_and_another_node_is_there() {
        let four = machines(&[(1, true), (2, true), (3, false), (4, true)]);
        assert_eq!(settle(&[(1, Leads), (2, Up), (3, Down)], &four), [1, 2, 3]);
        assert_eq!(settle(&[(1, Leads), (2, Up), (3, Lost)], &four), [1, 2, 4]);
        assert_eq!(settle(&[(1, Leads), (2, Up), (3, Lost)], &four[..3]), [1, 2, 3]);
    }

    #[test]
    fn voters_leave_a_draining_node_once_they_can_be_spared() {
        let three = [(1, Leads), (2, Up), (3, Up)];
        assert_eq!(settle(&three, &all_up(4)[1..]), [2, 3, 4]);
        assert_eq!(settle(&three, &all_up(3)[1..]).len(), 1);
        assert_eq!(settle(&[(1, Leads)], &all_up(2)[1..]), [2]);
        assert_eq!(settle(&three, &machines(&[(2, true), (3, true), (4, false)])), [1, 2, 3]);
        assert_eq!(settle(&[(1, Leads)], &[]), [1]);
    }

    #[test]
    fn voters_spread_over_racks() {
        let racked: Vec<_> =
            (1..=9).map(|node| Machine { node, rack: (node - 1) / 3, available: true }).collect();
        assert_eq!(settle(&[(1, Leads), (2, Up), (3, Up), (4, Up), (5, Up)], &racked), [1, 2, 4, 5, 7]);
    }

    #[test]
    fn nothing_changes_without_a_quorum() {
        let seats =
            [(1, Leads), (2, Lost), (3, Lost)].map(|(node, health)| Seat { node, learner: false, health });
        assert_eq!(next_step(&seats, &all_up(5)), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_cluster_settles_and_keeps_its_quorum_on_the_way(
            nodes in prop::collection::vec(
                (any::<bool>(), prop::sample::select(&[Up, Up, Up, Down, Lost][..]), 0..3u32, prop::bool::weighted(0.8)),
                1..9,
            ),
        ) {
            let (mut voters, mut machines) = (Vec::new(), Vec::new());
            for (node, &(votes, health, rack, stays)) in (1..).zip(&nodes) {
                let health = if node == 1 { Leads } else { health };
                voters.extend((votes || node == 1).then_some((node, health)));
                machines.extend(stays.then_some(Machine { node, rack, available: matches!(health, Leads | Up) }));
            }
            let settled = settle(&voters, &machines);
            let had_quorum = voters.iter().filter(|(_, health)| matches!(health, Leads | Up)).count() > voters.len() / 2;
            if had_quorum && !machines.is_empty() && machines.iter().all(|machine| machine.available) {
                prop_assert_eq!(settled.len(), wanted(&machines));
                prop_assert!(settled.iter().all(|node| machines.iter().any(|machine| machine.node == *node)));
            }
        }
    }
}
