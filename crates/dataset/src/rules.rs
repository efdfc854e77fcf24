//! What names, sizes and allow-lists may be.

use ipnet::IpNet;
use std::net::IpAddr;
use varve_io::{Result, error, fail};

pub const MAX_SIZE_BYTES: u64 = 512 << 50;
const MAX_NAME_BYTES: usize = 128;
const MAX_NETWORKS: usize = 256;
pub const MAX_SNAPSHOTS: usize = 10_000;
/// A read may have to look in each ancestor.
pub const MAX_CLONE_DEPTH: usize = 128;

/// Quotes the start of some text, with anything unprintable escaped.
fn quoted(text: &str) -> String {
    let start: String = text.chars().take(60).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// Names fit unescaped in a URL, a path and a shell command.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !plain || name.len() > MAX_NAME_BYTES || !name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        fail!(
            Invalid,
            "{} is not a valid {what} name: use 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores, \
             starting with a letter or a digit",
            quoted(name)
        );
    }
    Ok(())
}

pub fn check_size(size_bytes: u64) -> Result<()> {
    if !(1..=MAX_SIZE_BYTES).contains(&size_bytes) {
        fail!(Invalid, "a volume's size must be more than zero and at most {} PiB", MAX_SIZE_BYTES >> 50);
    }
    Ok(())
}

pub fn loopback_only() -> Vec<String> {
    vec!["127.0.0.0/8".to_owned(), "::1/128".to_owned()]
}

/// Puts addresses and networks in the one form in which they are stored.
pub fn networks(typed: &[String]) -> Result<Vec<String>> {
    if typed.len() > MAX_NETWORKS {
        fail!(Invalid, "an allow-list holds at most {MAX_NETWORKS} networks");
    }
    let mut networks = Vec::new();
    for text in typed {
        let address = text.trim().parse::<IpAddr>().map(|address| IpNet::from(address.to_canonical()));
        let network = address.ok().or_else(|| text.trim().parse().ok());
        let network = network.ok_or_else(|| {
            error!(Invalid, "{} is not an address or a network such as 10.0.0.0/24", quoted(text))
        })?;
        let network = network.trunc().to_string();
        if !networks.contains(&network) {
            networks.push(network);
        }
    }
    Ok(networks)
}

pub fn allows(allow: &[String], peer: IpAddr) -> bool {
    allow
        .iter()
        .any(|network| network.parse::<IpNet>().is_ok_and(|network| network.contains(&peer.to_canonical())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn names() {
        for good in ["a", "0", "vm-1.root_2", &"x".repeat(128)] {
            assert_eq!(check_name("volume", good), Ok(()));
        }
        for bad in ["", ".", "-rf", "a b", "a/b", "a@b", "é", "a\n", &"x".repeat(129)] {
            assert!(check_name("volume", bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_new_list_admits_only_loopback() {
        let admits = |peer: &str| allows(&loopback_only(), peer.parse().unwrap());
        assert!(admits("127.0.0.11") && admits("::1") && admits("::ffff:127.0.0.1"));
        assert!(!admits("10.0.0.1") && !admits("::2"));
    }

    #[test]
    fn networks_are_stored_in_one_form() {
        let typed = [" 10.1.2.3/16", "10.1.0.0/16", "::ffff:1.2.3.4"].map(String::from);
        assert_eq!(networks(&typed).unwrap(), ["10.1.0.0/16", "1.2.3.4/32"]);
        assert!(networks(&["10.0.0.0/33".into()]).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn errors_never_echo_control_characters(text in any::<String>()) {
            for error in [check_name("volume", &text).err(), networks(&[text]).err()].into_iter().flatten() {
                prop_assert!(!error.message.chars().any(char::is_control));
            }
        }
    }
}
