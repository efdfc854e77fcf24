//! The names by which initiators know a volume.

use varve_volume::Protocol;

pub const NVME_DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

fn prefix(protocol: Protocol, cluster: u64) -> String {
    let scheme = if protocol == Protocol::Iscsi { "iqn" } else { "nqn" };
    format!("{scheme}.2026-12.local.varve:{:08x}:", cluster as u32)
}

/// An iSCSI name has neither capitals nor `_`, so `A` becomes `:a`, and `_` becomes `:-`.
pub fn target(protocol: Protocol, cluster: u64, volume: &str) -> String {
    let mut name = prefix(protocol, cluster);
    for letter in volume.chars() {
        match letter {
            '_' => name.push_str(":-"),
            'A'..='Z' => name.extend([':', letter.to_ascii_lowercase()]),
            _ => name.push(letter),
        }
    }
    name
}

pub fn volume(protocol: Protocol, cluster: u64, target: &str) -> Option<String> {
    let target = target.to_ascii_lowercase();
    let mut letters = target.strip_prefix(&prefix(protocol, cluster))?.chars();
    let mut volume = String::new();
    while let Some(letter) = letters.next() {
        volume.push(match letter {
            ':' => match letters.next()? {
                '-' => '_',
                letter @ 'a'..='z' => letter.to_ascii_uppercase(),
                _ => return None,
            },
            'a'..='z' | '0'..='9' | '-' | '.' => letter,
            _ => return None,
        });
    }
    Some(volume)
}

/// A locally assigned NAA name, by which an initiator knows that two paths lead to one volume.
pub fn world_wide(cluster: u64, identity: u64) -> u64 {
    3 << 60 | varve_io::mix(cluster, identity) >> 4
}

/// NVMe's NGUID.
pub fn guid(cluster: u64, identity: u64) -> u128 {
    u128::from(world_wide(cluster, identity)) << 64 | u128::from(identity)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Hosts keep these in their configuration.
    #[test]
    fn names_never_change() {
        assert_eq!(
            target(Protocol::Iscsi, 0xaa_0000_00bc, "Db_1"),
            "iqn.2026-12.local.varve:000000bc::db:-1"
        );
        assert_eq!(world_wide(1, 2), 0x3bcd_9dbb_4967_3066);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_target_leads_back_to_its_volume_in_any_case(name in "[A-Za-z0-9._-]{1,63}", cluster: u64) {
            let made = target(Protocol::Iscsi, cluster, &name);
            prop_assert!(made.len() <= varve_volume::MOST_NAME_BYTES);
            prop_assert_eq!(volume(Protocol::Iscsi, cluster, &made.to_uppercase()), Some(name));
            prop_assert_eq!(volume(Protocol::Iscsi, cluster ^ 1, &made), None);
        }
    }
}
