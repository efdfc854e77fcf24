//! A DNS responder for one name, over UDP. It never looks anything up.

use crate::interface::octets;
use socket2::Type;
use std::io;
use std::net::{IpAddr, SocketAddr};
use tokio::net::UdpSocket;

const LIFE_SECONDS: u8 = 5;
/// With the longest name, an answer still fits in 512 bytes.
const MOST_ANSWERS: usize = 8;
const MOST_NAME_BYTES: usize = 255;
const FORMAT_ERROR: u8 = 1;
const NOT_IMPLEMENTED: u8 = 4;
const REFUSED: u8 = 5;

/// The name in lower case, the type and class, and the length of the question.
fn question(bytes: &[u8]) -> Option<(Vec<Vec<u8>>, [u8; 4], usize)> {
    let (mut labels, mut at) = (vec![], 0);
    while let length @ 1.. =
        usize::from(*bytes.get(at).filter(|&&length| length < 64 && at < MOST_NAME_BYTES)?)
    {
        labels.push(bytes.get(at + 1..=at + length)?.to_ascii_lowercase());
        at += 1 + length;
    }
    Some((labels, bytes.get(at + 1..at + 5)?.try_into().ok()?, at + 5))
}

/// Names beneath `name` get the same addresses, which serves S3's virtual hosts. `turn` says which is first.
fn answer(query: &[u8], name: &str, addresses: &[IpAddr], turn: &mut [usize; 2]) -> Option<Vec<u8>> {
    let (head, rest) = query.split_at_checked(12).filter(|(head, _)| head[2] & 0x80 == 0)?;
    let mut out = vec![head[0], head[1], 0x80 | head[2] & 0x79, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let Some((labels, kind, length)) = question(rest).filter(|_| head[2] & 0x78 == 0 && head[4..6] == [0, 1])
    else {
        out[3] = if head[2] & 0x78 == 0 { FORMAT_ERROR } else { NOT_IMPLEMENTED };
        return Some(out);
    };
    out[5] = 1;
    out.extend(&rest[..length]);
    if !labels.ends_with(&Vec::from_iter(name.split('.').map(|label| label.as_bytes().to_vec())))
        || kind[2..] != [0, 1]
    {
        out[3] = REFUSED;
        return Some(out);
    }
    out[2] |= 0x04;
    let is_v6 = match kind[..2] {
        [0, 1] => false,
        [0, 28] => true,
        _ => return Some(out),
    };
    let (fitting, turn) =
        (addresses.iter().filter(|ip| ip.is_ipv6() == is_v6), &mut turn[usize::from(is_v6)]);
    let count = fitting.clone().count();
    *turn = (*turn + 1) % count.max(1);
    for ip in fitting.cycle().skip(*turn).take(count.min(MOST_ANSWERS)) {
        let address = octets(*ip);
        out.extend(
            [&[0xc0, 12][..], &kind, &[0, 0, 0, LIFE_SECONDS, 0, address.len() as u8], &address].concat(),
        );
        out[7] += 1;
    }
    Some(out)
}

pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    UdpSocket::from_std(varve_listen::free_socket(address, Type::DGRAM)?.into())
}

/// `zone` gives the name, and the addresses that are served.
pub async fn respond(socket: UdpSocket, zone: impl Fn() -> Option<(String, Vec<IpAddr>)>) {
    let (mut query, mut turn) = ([0; 512], [0; 2]);
    loop {
        if let Ok((length, peer)) = socket.recv_from(&mut query).await
            && let Some((name, addresses)) = zone()
            && let Some(answer) = answer(&query[..length], &name, &addresses, &mut turn)
        {
            let _ = socket.try_send_to(&answer, peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x01b\x03NAS\x04test\0\0\x01\0\x01";

    #[test]
    fn each_address_of_the_family_comes_first_in_turn() {
        let (addresses, mut turn) =
            (["192.0.2.1", "2001:db8::1", "192.0.2.2"].map(|ip| ip.parse().unwrap()), [0; 2]);
        let answers = [(); 3].map(|()| answer(QUERY, "nas.test", &addresses, &mut turn).unwrap());
        assert_eq!(answers.map(|answer| (answer[7], answer[QUERY.len() + 15])), [(2, 2), (2, 1), (2, 2)]);
        assert_eq!(answer(QUERY, "as.test", &addresses, &mut turn).unwrap()[3], REFUSED);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_answer_fits_a_datagram_and_is_not_answered(labels in 0..140usize, at in 0..400usize, byte: u8, cut in 0..9usize) {
            let mut query = [&QUERY[..12], &b"\x01a".repeat(labels), &QUERY[12..QUERY.len() - 3], &[28, 0, 1]].concat();
            query.get_mut(at).into_iter().for_each(|old| *old = byte);
            let addresses = [IpAddr::from([1; 16]); 40];
            if let Some(out) = answer(&query[..query.len() - cut / 5], "nas.test", &addresses, &mut [0; 2]) {
                prop_assert!(out.len() <= 512);
                prop_assert_eq!(answer(&out, "nas.test", &addresses, &mut [0; 2]), None);
            }
        }
    }
}
