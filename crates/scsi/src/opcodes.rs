//! The commands that a disk knows, and REPORT SUPPORTED OPERATION CODES.

use crate::cdb::{Cdb, length_of};
use crate::sense::{Outcome, Sense, ensure};
use bytes::BufMut;

/// An opcode, its service actions, and the bits that count in its second byte.
const COMMANDS: &[(u8, &[u8], u8)] = &[
    (0x00, &[], 0x00),
    (0x03, &[], 0x01),
    (0x08, &[], 0x1f),
    (0x0a, &[], 0x1f),
    (0x12, &[], 0x01),
    (0x15, &[], 0x11),
    (0x16, &[], 0x00),
    (0x17, &[], 0x00),
    (0x1a, &[], 0x08),
    (0x1b, &[], 0x01),
    (0x1e, &[], 0x00),
    (0x25, &[], 0x00),
    (0x28, &[], 0xf8),
    (0x2a, &[], 0xf8),
    (0x2e, &[], 0xf6),
    (0x2f, &[], 0xf6),
    (0x34, &[], 0x02),
    (0x35, &[], 0x02),
    (0x37, &[], 0x00),
    (0x41, &[], 0xf0),
    (0x42, &[], 0x01),
    (0x55, &[], 0x11),
    (0x56, &[], 0x00),
    (0x57, &[], 0x00),
    (0x5a, &[], 0x18),
    (0x5e, &[0, 1, 2, 3], 0x00),
    (0x5f, &[0, 1, 2, 3, 4, 5, 6], 0x00),
    (0x83, &[0], 0x00),
    (0x84, &[0, 3], 0x00),
    (0x88, &[], 0xf8),
    (0x89, &[], 0xf8),
    (0x8a, &[], 0xf8),
    (0x8b, &[], 0xf8),
    (0x8e, &[], 0xf6),
    (0x8f, &[], 0xf6),
    (0x90, &[], 0x02),
    (0x91, &[], 0x02),
    (0x93, &[], 0xf9),
    (0x9e, &[0x10, 0x12], 0x00),
    (0xa0, &[], 0x00),
    (0xa3, &[0x0a, 0x0c], 0x00),
    (0xa8, &[], 0xf8),
    (0xaa, &[], 0xf8),
    (0xae, &[], 0xf6),
    (0xaf, &[], 0xf6),
    (0xb7, &[], 0x1f),
];

/// It gives no times.
const TIMEOUTS: [u8; 12] = [0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

fn find(opcode: u8) -> Option<(&'static [u8], u8)> {
    let at = COMMANDS.binary_search_by_key(&opcode, |command| command.0).ok()?;
    Some((COMMANDS[at].1, COMMANDS[at].2))
}

pub fn check(cdb: &Cdb) -> Outcome<()> {
    let (actions, _) = find(cdb.opcode()).ok_or(Sense::UNKNOWN_COMMAND)?;
    ensure(actions.is_empty() || actions.contains(&cdb.action()), Sense::bad_byte(1))?;
    // Neither linked commands nor ACA.
    let control = cdb.length() - 1;
    ensure(!cdb.has(control, 0x07), Sense::bad_byte(control as u8))
}

pub fn report(cdb: &Cdb) -> Outcome<Vec<u8>> {
    let timeouts: &[u8] = if cdb.has(2, 0x80) { &TIMEOUTS } else { &[] };
    let (options, opcode, action) = (cdb.0[2] & 7, cdb.0[3], cdb.number(4..6));
    let mut out = vec![0; 4];
    if options == 0 {
        for &(opcode, actions, _) in COMMANDS {
            for &action in if actions.is_empty() { &[0] } else { actions } {
                let flags = u8::from(!timeouts.is_empty()) << 1 | u8::from(!actions.is_empty());
                out.extend([opcode, 0, 0, action, 0, flags, 0, length_of(opcode) as u8]);
                out.extend(timeouts);
            }
        }
        let length = out.len() as u32 - 4;
        out[..4].copy_from_slice(&length.to_be_bytes());
        return Ok(out);
    }
    ensure(options <= 3, Sense::bad_byte(2))?;
    out[1] = 1;
    let Some((actions, flags)) = find(opcode) else { return Ok(out) };
    ensure(options == 3 || (options == 1) == actions.is_empty(), Sense::bad_byte(2))?;
    let action = if options == 1 { 0 } else { action };
    if actions.iter().any(|&known| u64::from(known) == action) || actions.is_empty() && action == 0 {
        (out[1], out[3]) = (u8::from(!timeouts.is_empty()) << 7 | 3, length_of(opcode) as u8);
        out.extend([opcode, flags | action as u8]);
        out.put_bytes(if opcode == 0 { 0 } else { 0xff }, length_of(opcode) - 3);
        out.push(0);
        out.extend(timeouts);
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_command_is_reported_as_supported_just_when_it_is_taken(opcode: u8, action in 0..0x20u8) {
            prop_assert!(COMMANDS.is_sorted());
            let action = if find(opcode).is_some_and(|(actions, _)| actions.is_empty()) { 0 } else { action };
            let (mut command, mut question) = (Cdb([0; 16]), Cdb([0; 16]));
            command.0[..2].copy_from_slice(&[opcode, action]);
            question.0[..6].copy_from_slice(&[0xa3, 0x0c, 3, opcode, 0, action]);
            let answer = report(&question).unwrap();
            prop_assert_eq!(answer[1] == 3, check(&command).is_ok());
            prop_assert_eq!(answer.len(), 4 + usize::from(answer[3]));
        }
    }
}
