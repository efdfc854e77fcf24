//! How two clusters become peers: one invites, and the other takes the invitation up. It works once.

use crate::line::{Line, Request};
use crate::{now_unix, random};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use varve_io::{Result, error, fail};
use varve_node::{Node, PeerRecord};

const PREFIX: &str = "varve-peer-1.";
pub const SEED_BYTES: usize = 32;
const VALID_SECONDS: u64 = 24 * 3600;
const MOST_ADDRESSES: usize = 16;
const MOST_ADDRESS_BYTES: usize = 260;
const MOST_INVITATION_BYTES: usize = 8 << 10;

pub fn check_addresses(addresses: &[String]) -> Result<()> {
    let is_address = |text: &String| {
        let has_port =
            text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        has_port
            && text.len() <= MOST_ADDRESS_BYTES
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte))
    };
    if !(1..=MOST_ADDRESSES).contains(&addresses.len()) || !addresses.iter().all(is_address) {
        fail!(
            Invalid,
            "give from 1 to {MOST_ADDRESSES} addresses of admin ports, each as --address HOST:PORT"
        );
    }
    Ok(())
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    varve_io::crc32c(bytes).to_le_bytes()
}

fn write(seed: &[u8], addresses: &[String]) -> String {
    let body = [seed, addresses.join(" ").as_bytes()].concat();
    format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode([&checksum(&body)[..], &body].concat()))
}

/// Space and line breaks do not count, as a mail or a terminal may have added them.
fn read(invitation: &str) -> Option<(Vec<u8>, Vec<String>)> {
    let text: String =
        invitation.get(..invitation.len().min(MOST_INVITATION_BYTES))?.split_whitespace().collect();
    let bytes = URL_SAFE_NO_PAD.decode(text.trim_start_matches('\u{feff}').strip_prefix(PREFIX)?).ok()?;
    let (_, body) = bytes.split_first_chunk().filter(|(sum, body)| **sum == checksum(body))?;
    let (seed, addresses) = body.split_at_checked(SEED_BYTES)?;
    let addresses = Vec::from_iter(str::from_utf8(addresses).ok()?.split(' ').map(str::to_owned));
    check_addresses(&addresses).ok().map(|()| (seed.to_vec(), addresses))
}

/// Returns the invitation for the cluster that this one will call `name`. It replaces a peer of that name.
pub async fn invite(node: &Node, name: &str, own_addresses: &[String]) -> Result<String> {
    check_addresses(own_addresses)?;
    let seed = random::<SEED_BYTES>()?.to_vec();
    let invitation = write(&seed, own_addresses);
    let record = PeerRecord {
        addresses: vec![],
        seed,
        is_inviter: true,
        expires_unix: Some(now_unix() + VALID_SECONDS),
    };
    node.set_peer(name, None, Some(record)).await.map(|()| invitation)
}

/// This cluster will call the inviter `name`. It replaces a peer of that name.
pub async fn accept_invitation(
    node: &Node,
    name: &str,
    invitation: &str,
    own_addresses: Vec<String>,
) -> Result<()> {
    varve_node::check_name("peer", name)?;
    check_addresses(&own_addresses)?;
    let wrong =
        || error!(Invalid, "that is no whole invitation; `varve peer invite` on the other cluster makes one");
    let (seed, addresses) = read(invitation).ok_or_else(wrong)?;
    if node.peers().await?.iter().any(|(_, peer)| peer.seed == seed) {
        fail!(Invalid, "that is this cluster's own invitation; run `varve peer add` on the other one");
    }
    let (invited, seed) =
        (PeerRecord { addresses, seed, ..PeerRecord::default() }, random::<SEED_BYTES>()?.to_vec());
    let mut line = Line::dial(name, &invited)
        .await
        .map_err(|error| error.about("an invitation works once, for a day"))?;
    line.ask(&Request::Pair { seed: seed.clone(), addresses: own_addresses }, &[]).await?;
    node.set_peer(name, None, Some(PeerRecord { seed, ..invited })).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_invitation_is_read(seed in any::<[u8; SEED_BYTES]>(), at in any::<usize>(), noise in any::<String>()) {
            let addresses = vec!["[::1]:9400".to_owned(), "far.example:443".to_owned()];
            let text = write(&seed, &addresses);
            let (start, rest) = text.split_at(at % text.len());
            prop_assert_eq!(read(&format!(" {start}\r\n{rest}\n")), Some((seed.to_vec(), addresses)));
            prop_assert_eq!((read(start), read(&noise)), (None, None));
        }
    }
}
