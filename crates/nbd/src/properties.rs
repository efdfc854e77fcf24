//! Seeded property tests of the parsers, and of framing however the stream is cut.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::iter::Cycle;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::vec;

use bytes::{BufMut, Bytes};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::arena::Arenas;
use crate::export::Payload;
use crate::farewell::leads_to_disconnect;
use crate::inbox::Inbox;
use crate::options::{self, Wish};
use crate::outbox::Outbox;
use crate::reply::Reply;
use crate::request::{HEADER_BYTES, Job, MAX_PAYLOAD_BYTES, Request, Terms};

fn header(flags: u16, command: u16, offset: u64, length: u32) -> [u8; HEADER_BYTES] {
    let mut bytes = vec![0x25, 0x60, 0x95, 0x13];
    bytes.put_u16(flags);
    bytes.put_u16(command);
    bytes.put_u64(!offset);
    bytes.put_u64(offset);
    bytes.put_u32(length);
    bytes.try_into().unwrap()
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

/// A socket that moves at most so many bytes in each call, and none every other time.
struct Choppy {
    bytes: Vec<u8>,
    position: usize,
    cuts: Cycle<vec::IntoIter<usize>>,
}

impl Choppy {
    fn new(bytes: Vec<u8>, cuts: &[usize]) -> Self {
        let cuts: Vec<_> = cuts.iter().flat_map(|&cut| [cut, 0]).collect();
        Self { bytes, position: 0, cuts: cuts.into_iter().cycle() }
    }
}

impl AsyncRead for Choppy {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Some(cut @ 1..) = self.cuts.next() else { return Poll::Pending };
        let count = cut.min(into.remaining()).min(self.bytes.len() - self.position);
        into.put_slice(&self.bytes[self.position..][..count]);
        self.position += count;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Choppy {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Some(cut @ 1..) = self.cuts.next() else { return Poll::Pending };
        let before = self.bytes.len();
        self.bytes.extend(slices.iter().flat_map(|slice| slice.iter()).take(cut));
        Poll::Ready(Ok(self.bytes.len() - before))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn spin<T>(inbox: &mut Inbox, mut poll: impl FnMut(&mut Inbox, &mut Context) -> Poll<T>) -> T {
    loop {
        inbox.begin_turn();
        if let Poll::Ready(output) = poll(inbox, &mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

fn payload_length() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..100usize, 4 => 0..9000usize, 1 => Just(140_000)]
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..60usize, 1..5000usize, Just(1 << 20)], 1..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(10809),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_goodbye_counts_only_whole_and_between_requests(
        requests in vec((prop_oneof![Just(0u16), Just(1), Just(4)], 0..4usize), 1..20),
        cut in any::<prop::sample::Index>(),
    ) {
        let goodbye = header(0, 2, 0, 0);
        let mut stream = Vec::new();
        for (command, count) in requests {
            stream.extend(header(0, command, 0, (count * HEADER_BYTES) as u32));
            stream.extend(goodbye.repeat(if command == 1 { count } else { 0 }));
        }
        stream.extend(goodbye);
        let (first, unread) = stream.split_first_chunk().unwrap();
        let first = Request::parse(first).unwrap();
        prop_assert!(leads_to_disconnect(first, unread));
        prop_assert!(!leads_to_disconnect(first, &unread[..cut.index(unread.len())]));
    }

    #[test]
    fn any_option_is_parsed_or_refused(
        data in vec(prop_oneof![4 => Just(0u8), 2 => 0..8u8, 1 => any::<u8>()], 0..40),
    ) {
        for option in 0..12 {
            let parsed = options::parse(option, &data);
            if let Ok(Wish::Info { name, .. } | Wish::MetaContext { name, .. }) = parsed {
                prop_assert!(data.starts_with(&counted(name)) && !name.contains('\0'));
            }
        }
    }

    #[test]
    fn an_option_parses_only_at_its_exact_length(
        name in "[a-zé@]{0,20}",
        wanted in vec(0..5u16, 0..4),
        queries in vec("base:allocation|base:|x-[a-z]{0,9}:", 0..4),
    ) {
        let mut go = counted(&name);
        go.put_u16(wanted.len() as u16);
        wanted.iter().for_each(|&item| go.put_u16(item));
        let mut select = counted(&name);
        select.put_u32(queries.len() as u32);
        select.extend(queries.iter().flat_map(|query| counted(query)));
        let allocation = queries.iter().any(|query| query == "base:allocation");
        for (option, data, wish) in [
            (7, go, Wish::Info { name: &name, go: true, wants_name: wanted.contains(&1) }),
            (10, select, Wish::MetaContext { name: &name, set: true, allocation }),
        ] {
            prop_assert_eq!(options::parse(option, &data), Ok(wish));
            prop_assert!((0..data.len()).all(|cut| options::parse(option, &data[..cut]).is_err()));
            prop_assert!(options::parse(option, &[&data[..], &[0]].concat()).is_err());
        }
    }

    #[test]
    fn only_safe_requests_reach_storage(
        offset in prop_oneof![0..10_000u64, u64::MAX - 9999..=u64::MAX],
        length in prop_oneof![0..3u32, 0..10_000u32, any::<u32>()],
        size_bytes in prop_oneof![0..20_000u64, Just(u64::MAX)],
        (read_only, structured, allocation) in any::<(bool, bool, bool)>(),
    ) {
        let terms = Terms { size_bytes, read_only, structured, allocation };
        for (flags, command) in (0..64).flat_map(|flags| (0..10).map(move |command| (flags, command))) {
            let request = Request::parse(&header(flags, command, offset, length)).unwrap();
            prop_assert_eq!((request.cookie, request.offset, request.length), (!offset, offset, length));
            let Ok(job) = request.check(&terms) else { continue };
            let inside = length > 0 && u128::from(offset) + u128::from(length) <= size_bytes.into();
            let safe = match job {
                Job::Read => inside && length <= MAX_PAYLOAD_BYTES,
                Job::Write => inside && length <= MAX_PAYLOAD_BYTES && !read_only,
                Job::Zero => inside && !read_only,
                Job::Status { .. } => inside && allocation,
                Job::Nothing => request.payload_bytes() == 0,
            };
            prop_assert!(safe, "{:?}", request);
        }
    }

    #[test]
    fn requests_come_out_whole_however_they_are_cut(
        requests in vec((payload_length(), any::<bool>()), 1..20),
        cuts in cuts(),
        arena_bytes in prop_oneof![Just(0), Just(32 << 10), Just(4 << 20)],
    ) {
        let wire = |index: usize, length| {
            let payload: Vec<u8> = (0..length).map(|at| (at % 251 + index) as u8).collect();
            (header(0, 1, index as u64, length as u32), payload)
        };
        let sent: Vec<_> = (0..requests.len()).map(|index| wire(index, requests[index].0)).collect();
        let bytes = sent.iter().flat_map(|(header, payload)| [header, &payload[..]].concat()).collect();
        let source = &mut Choppy::new(bytes, &cuts);
        let arenas = RefCell::new(Arenas::new(arena_bytes));
        let inbox = &mut Inbox::new(&arenas);
        // Payloads are kept to the end, so that an arena reused too early would spoil them.
        let mut kept = Vec::new();
        for ((header, payload), &(mut length, refused)) in sent.iter().zip(&requests) {
            prop_assert_eq!(&spin(inbox, |inbox, cx| inbox.poll_header(cx, source)).unwrap(), header);
            if refused {
                spin(inbox, |inbox, cx| inbox.poll_discard(cx, source, &mut length)).unwrap();
            } else if length > 0 {
                let received = spin(inbox, |inbox, cx| inbox.poll_payload(cx, source, length));
                kept.push((received.unwrap(), payload));
            }
        }
        prop_assert!(spin(inbox, |inbox, cx| inbox.poll_header(cx, source)).is_err());
        prop_assert!(kept.iter().all(|(received, sent)| received == *sent));
    }

    #[test]
    fn replies_go_out_whole_however_they_are_cut(
        bodies in vec(vec(vec(any::<u8>(), 0..9), 0..150), 1..20),
        cuts in cuts(),
    ) {
        let mut outbox = Outbox::default();
        let mut expected = Vec::new();
        for body in &bodies {
            let request = Request::parse(&header(0, 0, u64::MAX, body.concat().len() as u32)).unwrap();
            let payload: Payload = body.iter().cloned().map(Bytes::from).collect();
            outbox.push(Reply::data(&request, false, payload), 10);
            expected.extend([&[0x67, 0x44, 0x66, 0x98][..], &[0; 12], &body.concat()].concat());
        }
        let mut sink = Choppy::new(Vec::new(), &cuts);
        while !outbox.is_idle() {
            let sent = outbox.poll_send(&mut Context::from_waker(Waker::noop()), &mut sink);
            prop_assert!(!matches!(sent, Poll::Ready(Err(_))));
        }
        prop_assert!(sink.bytes == expected);
        prop_assert_eq!(outbox.take_freed_bytes(), 10 * bodies.len());
    }
}
