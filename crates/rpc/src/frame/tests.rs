use super::*;
use crate::Attached;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncRead, ReadBuf};

/// Gives out its bytes at most `step` at a time, and then ends.
struct Tape {
    bytes: Bytes,
    step: usize,
}

impl AsyncRead for Tape {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, room: &mut ReadBuf) -> Poll<io::Result<()>> {
        let count = self.step.min(self.bytes.len()).min(room.remaining());
        room.put_slice(&self.bytes.split_to(count));
        Poll::Ready(Ok(()))
    }
}

type Sample = (String, Vec<u8>);

fn encoded(samples: &[Sample]) -> Vec<Vec<u8>> {
    let mut outbox = Outbox::default();
    let encode = |(text, data): &Sample| {
        outbox.push(100, 1, &(text, Attached::from(Bytes::from(data.clone()))));
        outbox.parts.drain(..).chain([outbox.tail.split().freeze()]).flatten().collect()
    };
    samples.iter().map(encode).collect()
}

fn decoded(bytes: Vec<u8>, step: usize) -> (Vec<Sample>, io::Error) {
    let mut stream: Stream = Box::new(tokio::io::join(Tape { bytes: bytes.into(), step }, tokio::io::sink()));
    let (mut inbox, mut samples) = (Inbox::default(), Vec::new());
    loop {
        match inbox.poll_next(&mut Context::from_waker(Waker::noop()), &mut stream) {
            Poll::Ready(Ok((_, message))) => {
                let (text, data): (String, Attached) = message.decode().unwrap();
                samples.push((text, data.into_bytes().to_vec()));
            }
            Poll::Ready(Err(error)) => return (samples, error),
            Poll::Pending => panic!("a tape never waits"),
        }
    }
}

fn samples() -> impl Strategy<Value = Vec<Sample>> {
    let sample = (0..40usize, prop_oneof![Just(0), 1..5000usize, 10_000..300_000usize], any::<u8>());
    let fill = |(text, length, seed): (usize, usize, u8)| {
        ("é".repeat(text), (0..length).map(|at| (at % 251) as u8 ^ seed).collect())
    };
    prop::collection::vec(sample.prop_map(fill), 2..6)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn messages_survive_any_split(samples in samples(), step in 7..400_000usize) {
        prop_assert_eq!(decoded(encoded(&samples).concat(), step).0, samples);
    }

    #[test]
    fn a_flipped_bit_ends_the_stream_before_its_message(samples in samples(), bit: usize) {
        let mut messages = encoded(&samples);
        let bit = bit % (messages[1].len() * 8);
        messages[1][bit / 8] ^= 1 << (bit % 8);
        let (received, error) = decoded(messages.concat(), 9000);
        prop_assert_eq!(&received[..], &samples[..1]);
        prop_assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_repeat_is_dropped_and_a_gap_is_noticed(samples in samples()) {
        let mut messages = encoded(&samples);
        prop_assert_eq!(decoded(messages[1..].concat(), 9000).1.to_string(), "a message was lost");
        messages.insert(2, messages[0].clone());
        prop_assert_eq!(decoded(messages.concat(), 9000).0, samples);
    }

    #[test]
    fn a_body_cannot_claim_more_data_than_came(claim in 4..u64::MAX) {
        let body = postcard::to_allocvec(&claim).unwrap().into();
        let message = Message { body, data: Bytes::from_static(b"abc") };
        prop_assert!(message.decode::<Attached>().is_none());
    }
}

#[test]
fn an_oversized_message_is_refused_before_it_is_read() {
    let (mut header, _) = Header::read_from_prefix(&encoded(&[Sample::default()])[0]).unwrap();
    header.data_bytes = (MOST_BYTES as u32 + 1).into();
    header.sum = crc32c(&header.as_bytes()[4..]).into();
    assert!(decoded(header.as_bytes().to_vec(), 100).1.to_string().contains("over the limit"));
}
