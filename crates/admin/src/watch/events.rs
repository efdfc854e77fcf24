//! Turns the problems of one moment after another into events. No I/O.

use crate::health::Problem;
use crate::wire::{Event, EventState};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

const MOST_EVENTS: usize = 2000;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Events {
    /// By their codes.
    open: BTreeMap<String, Vec<Problem>>,
    past: VecDeque<Event>,
}

impl Events {
    /// A message's figures change as a problem lasts, so only a change in the number of a code counts.
    pub fn follow(&mut self, unix: u64, problems: &[Problem]) -> Vec<Event> {
        let (mut open, mut events) = (BTreeMap::<_, Vec<_>>::new(), vec![]);
        problems
            .iter()
            .for_each(|problem| open.entry(problem.code.clone()).or_default().push(problem.clone()));
        for (more, fewer, state) in
            [(&self.open, &open, EventState::Cleared), (&open, &self.open, EventState::Raised)]
        {
            for (code, all) in more {
                let others = fewer.get(code).map_or(&[][..], Vec::as_slice);
                let differing = all
                    .iter()
                    .rev()
                    .filter(|problem| others.iter().all(|other| other.message != problem.message));
                for Problem { code, severity, message, advice } in
                    differing.take(all.len().saturating_sub(others.len())).cloned()
                {
                    events.push(Event { unix, code, severity, state, message, advice });
                }
            }
        }
        self.open = open;
        self.past.extend(events.iter().cloned());
        self.past.drain(..self.past.len().saturating_sub(MOST_EVENTS));
        events
    }

    pub fn newest(&self, limit: usize) -> Vec<Event> {
        self.past.iter().rev().take(limit).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::Severity;

    #[test]
    fn each_problem_is_raised_once_and_cleared_once() {
        let mut events = Events::default();
        let mut follow = |messages: &[&str]| {
            let problem = |message: &&str| Problem {
                code: message[..1].to_owned(),
                severity: Severity::Warning,
                message: message.to_string(),
                advice: String::new(),
            };
            let found = events.follow(0, &Vec::from_iter(messages.iter().map(problem)));
            Vec::from_iter(found.into_iter().map(|event| (event.state == EventState::Raised, event.message)))
        };
        assert_eq!(follow(&["drive 1", "9 GiB"]).len(), 2);
        assert_eq!(follow(&["drive 2", "drive 1", "9 MiB"]), [(true, "drive 2".to_owned())]);
        assert_eq!(follow(&["drive 2", "9 KiB"]), [(false, "drive 1".to_owned())]);
    }
}
