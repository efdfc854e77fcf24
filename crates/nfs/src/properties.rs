//! Seeded property tests of the parsers and of framing, and connections on a simulated clock.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};
use varve_cluster::Lease;
use varve_io::{LocalFuture, error};
use varve_share::{Attr, Entry, Fault, FileId, FileKind, Listing, ShareId};

use crate::budget::{Account, Limit};
use crate::connection::{Connection, MAX_IN_FLIGHT, STOP_TIME};
use crate::programs::Service;
use crate::rpc::{self, Call, Header, LAST_FRAGMENT, Refusal};
use crate::v3::{reply, request};
use crate::xdr::{Mark, Reader, Writer};
use crate::{MIN_MEMORY_BYTES, once, rpcbind, status};

const PEER: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const MIB: u32 = 1 << 20;

fn flat(out: &Writer) -> Vec<u8> {
    out.copy_since(Mark::default())
}

/// Mostly small numbers, which get a parser further than random bytes do.
fn words() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![6 => 0..3u32, 2 => 0..40u32, 1 => any::<u32>()], 0..40)
        .prop_map(|words| words.into_iter().flat_map(u32::to_be_bytes).collect())
}

/// A call without its record mark, that asks [`Sleeper`] for a delay and so many bytes.
fn record(xid: u32, seconds: u32, reply_bytes: u32, ballast: &[u8]) -> Vec<u8> {
    flat(rpc::ask(xid, 1, 1, 1).u32(seconds).u32(reply_bytes).opaque(ballast)).split_off(4)
}

fn framed(record: &[u8]) -> Vec<u8> {
    [&(LAST_FRAGMENT | record.len() as u32).to_be_bytes(), record].concat()
}

/// Waits, and answers with the ballast and a payload.
#[derive(Default)]
struct Sleeper {
    begun: Cell<usize>,
    finished: Cell<usize>,
    /// So many tries end in doubt.
    doubts: usize,
}

impl Service for Sleeper {
    fn answer<'a>(
        &'a self,
        call: &'a Call,
        mut args: Reader,
        out: &'a mut Writer,
    ) -> LocalFuture<'a, Result<(), Refusal>> {
        Box::pin(async move {
            let (seconds, bytes) = (args.u32()?, args.u32()? as usize);
            self.begun.update(|count| count + 1);
            if self.begun.get() <= self.doubts {
                return Err(Refusal::InDoubt);
            }
            call.room.reserve(bytes).await;
            sleep(Duration::from_secs(seconds.into())).await;
            let mut payload = Default::default();
            varve_io::zeros(&mut payload, bytes);
            out.opaque(args.slice(usize::MAX)?).payload(payload);
            self.finished.update(|count| count + 1);
            Ok(())
        })
    }
}

/// One client of a node that has little memory.
struct Rig {
    service: Rc<Sleeper>,
    node: Arc<Limit>,
    client: Rc<Limit>,
    stop: Rc<Notify>,
    lease: Lease,
}

impl Rig {
    fn run(test: impl AsyncFnOnce(Self)) {
        let node = Arc::new(Limit::of_node(2 * MIN_MEMORY_BYTES));
        let rig = Self {
            service: Rc::default(),
            client: Rc::new(Limit::of_client(&node)),
            node,
            stop: Rc::default(),
            lease: Lease::default(),
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build_local(Default::default()).unwrap().block_on(test(rig));
    }

    fn connect(&self, pipe_bytes: usize) -> (DuplexStream, JoinHandle<io::Result<()>>) {
        let (ours, theirs) = tokio::io::duplex(pipe_bytes);
        let (source, sink) = tokio::io::split(theirs);
        let account = Account::new(self.node.clone(), self.client.clone());
        let (connection, stop) = (
            Connection::new(self.service.clone(), account, PEER, PEER, self.lease.clone()),
            self.stop.clone(),
        );
        (ours, spawn_local(connection.serve(source, sink, async move { stop.notified().await })))
    }
}

/// The xid, the ballast and the length of the payload.
async fn receive(pipe: &mut (impl AsyncReadExt + Unpin)) -> (u32, Vec<u8>, usize) {
    let mut record = vec![0; (pipe.read_u32().await.unwrap() ^ LAST_FRAGMENT) as usize];
    pipe.read_exact(&mut record).await.unwrap();
    let mut results = Reader::new(record.into());
    let xid = results.clone().u32().unwrap();
    rpc::read_success(&mut results, xid).unwrap();
    let reply = (xid, results.slice(usize::MAX).unwrap().to_vec(), results.slice(usize::MAX).unwrap().len());
    assert!(results.rest().is_empty());
    reply
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_written_reads_back(items in vec((vec(any::<u8>(), 0..9), 0..4u8), 0..12)) {
        let mut out = Writer::default();
        for (bytes, how) in &items {
            let (start, blank) = (out.mark(), out.blank());
            let (first, second) = bytes.split_at(bytes.len() / 2);
            match how {
                0 => out.opaque(bytes),
                _ => out.payload([first, second].map(Bytes::copy_from_slice).into_iter().collect()),
            };
            out.patch(blank, out.len_since(start) as u32);
            prop_assert_eq!(out.copy_since(start).len(), out.len_since(start));
            if *how == 3 {
                out.truncate(start);
            }
        }
        let (whole, mut parts) = (flat(&out), Vec::new());
        out.into_parts(|part| parts.push(part));
        prop_assert!(parts.concat() == whole && !parts.iter().any(Bytes::is_empty));
        let mut reader = Reader::new(whole.into());
        for (bytes, _) in items.iter().filter(|(_, how)| *how != 3) {
            prop_assert_eq!(reader.u32(), Ok(8 + bytes.len().next_multiple_of(4) as u32));
            prop_assert!(bytes.is_empty() || reader.clone().slice(bytes.len() - 1).is_err());
            prop_assert_eq!(reader.slice(bytes.len()), Ok(&bytes[..]));
        }
        prop_assert!(reader.u32().is_err());
    }

    #[test]
    fn a_header_gives_bounded_credentials_or_a_refusal(flavor in 0..3u32, body in words(), rest in words()) {
        let mut out = Writer::default();
        out.u32(7).u32(0).u32(2).u32(1).u32(1).u32(1).u32(flavor).opaque(&body).fixed(&rest);
        match rpc::read_header(&mut Reader::new(flat(&out).into()), PEER) {
            Ok(Header::Call(Call { credentials, .. })) => {
                prop_assert!(flavor == rpc::AUTH_SYS || (flavor, credentials.uid) == (rpc::AUTH_NONE, rpc::NOBODY));
                prop_assert!(credentials.groups.len() <= 16);
            }
            Ok(Header::Refused { xid: 7, why: Refusal::BadCredentials | Refusal::BadVerifier }) => {}
            _ => prop_assert!(false, "the call got no answer"),
        }
    }

    #[test]
    fn no_part_of_a_request_passes_for_a_request(rest in words(), handles in 1..3) {
        let mut out = Writer::default();
        for _ in 0..handles {
            out.opaque(&FileId::root(ShareId(9)).handle());
        }
        let bytes = Bytes::from(flat(out.fixed(&rest)));
        for procedure in 0..23 {
            let mut args = Reader::new(bytes.clone());
            if request::parse(procedure, &mut args).is_ok() {
                for cut in 0..args.position() {
                    let outcome = request::parse(procedure, &mut Reader::new(bytes.slice(..cut)));
                    prop_assert_eq!(outcome, Err(request::Failure::Rpc(Refusal::Garbage)));
                }
            }
        }
    }

    #[test]
    fn rpcbind_names_no_server_by_accident(bytes in words()) {
        prop_assert!(rpcbind::read_entries(&mut Reader::new(bytes.into())).unwrap_or_default().is_empty());
    }

    #[test]
    fn a_listing_fills_its_room_and_no_more(
        names in vec((1..256usize, any::<bool>()), 0..12), cookie in 0..3u64, room in 0..2500usize, plus: bool,
    ) {
        let entry = |(&(length, has_attr), cookie): (&(usize, bool), u64)| {
            let attr = has_attr.then(Attr::default);
            Entry { name: vec![b'n'; length], cookie, id: FileId::default(), kind: FileKind::File, attr }
        };
        let entries = names.iter().zip(3..).map(entry).collect();
        let listing = Listing { directory: Attr::default(), parent: FileId::default(), entries, is_end: true };
        let (mut whole, mut out) = (Writer::default(), Writer::default());
        prop_assert!(reply::listing(&mut whole, &listing, cookie, usize::MAX, plus));
        if reply::listing(&mut out, &listing, cookie, room, plus) {
            let bytes = flat(&out);
            prop_assert!(bytes.len() <= room && flat(&whole).starts_with(&bytes[..bytes.len() - 8]));
            prop_assert_eq!(bytes.last() == Some(&1), whole.len() <= room);
        } else {
            prop_assert!(whole.len() > room && room < 512);
        }
    }

    #[test]
    fn calls_are_answered_however_they_are_cut(
        calls in vec((vec(any::<u8>(), 0..60), 0..3u32, 0..300u32, 1..200usize), 1..6), pipe_bytes in 1..400usize,
    ) {
        let mut stream = Vec::new();
        for (xid, (ballast, seconds, reply_bytes, fragment_bytes)) in (0..).zip(&calls) {
            let record = record(xid, *seconds, *reply_bytes, ballast);
            let mut fragments = record.chunks(*fragment_bytes);
            let last = fragments.next_back().unwrap();
            stream.extend(fragments.flat_map(|part| [&(part.len() as u32).to_be_bytes(), part].concat()));
            stream.extend(framed(last));
        }
        Rig::run(async |rig| {
            let (mut pipe, served) = rig.connect(pipe_bytes);
            pipe.write_all(&stream).await.unwrap();
            pipe.shutdown().await.unwrap();
            let mut replies = Vec::new();
            for _ in &calls {
                replies.push(receive(&mut pipe).await);
            }
            replies.sort();
            let expected = (0..).zip(calls).map(|(xid, (ballast, _, bytes, _))| (xid, ballast, bytes as usize));
            assert_eq!(replies, expected.collect::<Vec<_>>());
            served.await.unwrap().unwrap();
        });
    }
}

#[test]
fn calls_in_flight_are_bounded_and_outlive_their_connection() {
    Rig::run(async |rig| {
        let (mut pipe, served) = rig.connect(MIB as usize);
        pipe.write_all(&framed(&record(1, 100, 0, b"")).repeat(MAX_IN_FLIGHT + 1)).await.unwrap();
        sleep(Duration::from_secs(99)).await;
        assert_eq!(rig.service.begun.get(), MAX_IN_FLIGHT);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(rig.service.begun.get(), MAX_IN_FLIGHT + 1);
        pipe.write_u32(u32::MAX).await.unwrap();
        assert!(served.await.unwrap().is_err());
        sleep(Duration::from_secs(100)).await;
        assert_eq!(rig.service.finished.get(), MAX_IN_FLIGHT + 1);
    });
}

#[test]
fn a_client_that_takes_no_replies_holds_only_its_share_and_not_for_long() {
    Rig::run(async |rig| {
        let (mut deaf, served) = rig.connect(64 << 10);
        deaf.write_all(&framed(&record(1, 0, MIB, b"")).repeat(50)).await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(rig.service.finished.get(), 6);
        let (mut other, _) = rig.connect(64 << 10);
        other.write_all(&framed(&record(2, 0, MIB, b""))).await.unwrap();
        assert_eq!(receive(&mut other).await.2, MIB as usize);
        assert!(!served.is_finished());
        assert!(served.await.unwrap().unwrap_err().to_string().contains("replies"));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(rig.service.finished.get(), 51);
        assert_eq!(Rc::strong_count(&rig.client), 2, "the dropped connection's account is still open");
    });
}

#[test]
fn stalled_and_idle_clients_are_dropped() {
    Rig::run(async |rig| {
        let began = Instant::now();
        let ((mut stalled, stalled_end), (_idle, idle_end)) = (rig.connect(100), rig.connect(100));
        let (mut patient, _) = rig.connect(100);
        patient.write_all(&framed(&record(1, 1000, 0, b""))).await.unwrap();
        stalled.write_u32(LAST_FRAGMENT | MIB).await.unwrap();
        while stalled.write_u8(0).await.is_ok() {
            sleep(Duration::from_secs(1)).await;
        }
        assert!(stalled_end.await.unwrap().is_err() && (30..40).contains(&began.elapsed().as_secs()));
        assert!(idle_end.await.unwrap().is_ok() && (360..370).contains(&began.elapsed().as_secs()));
        assert_eq!(receive(&mut patient).await.0, 1);
    });
}

#[test]
fn a_stop_answers_what_ends_in_time() {
    Rig::run(async |rig| {
        let (mut pipe, served) = rig.connect(1000);
        pipe.write_all(&[framed(&record(1, 100, 0, b"")), framed(&record(2, 2, 0, b""))].concat())
            .await
            .unwrap();
        sleep(Duration::from_secs(1)).await;
        rig.stop.notify_waiters();
        let began = Instant::now();
        assert_eq!(receive(&mut pipe).await.0, 2);
        served.await.unwrap().unwrap();
        assert!(began.elapsed().as_secs() == STOP_TIME.as_secs() && pipe.read_u8().await.is_err());
    });
}

#[test]
fn a_change_in_doubt_is_tried_again_and_then_left_to_be_retransmitted() {
    Rig::run(async |rig| {
        let rig = Rig { service: Rc::new(Sleeper { doubts: 90, ..Sleeper::default() }), ..rig };
        let ((mut first, served), (mut second, _)) = (rig.connect(1000), rig.connect(1000));
        first.write_all(&framed(&record(1, 0, 0, b""))).await.unwrap();
        assert!(first.read_u8().await.is_err() && served.await.unwrap().is_err());
        second.write_all(&framed(&record(1, 0, 0, b""))).await.unwrap();
        assert_eq!((receive(&mut second).await.0, rig.service.finished.get()), (1, 1));
    });
}

#[test]
fn long_calls_that_stall_do_not_hold_up_short_ones() {
    Rig::run(async |rig| {
        let mut stalled: Vec<_> = (0..20).map(|_| rig.connect(100)).collect();
        for (pipe, _) in &mut stalled {
            pipe.write_u32(LAST_FRAGMENT | MIB).await.unwrap();
        }
        sleep(Duration::from_secs(1)).await;
        let (mut pipe, _) = rig.connect(1000);
        pipe.write_all(&framed(&record(1, 0, 0, b""))).await.unwrap();
        assert_eq!(receive(&mut pipe).await.0, 1);
        assert!(!stalled.iter().any(|(_, served)| served.is_finished()));
    });
}

#[test]
fn no_call_begins_once_the_lease_has_ended() {
    Rig::run(async |rig| {
        let (mut pipe, served) = rig.connect(1000);
        pipe.write_all(&framed(&record(1, 0, 0, b""))).await.unwrap();
        rig.lease.end();
        assert!(served.await.unwrap().is_err());
        sleep(Duration::from_secs(1)).await;
        assert_eq!(rig.service.begun.get(), 0);
    });
}

#[test]
fn a_key_is_the_same_only_for_a_retransmission() {
    let key = |alter: fn(&mut Call), parts: &[&[u8]]| {
        let header = rpc::read_header(&mut Reader::new(record(1, 0, 0, b"").into()), PEER);
        let Ok(Header::Call(mut call)) = header else { panic!("the header is valid") };
        alter(&mut call);
        once::key(&call, parts)
    };
    let first = key(|_| {}, &[b"ab"]);
    assert_eq!(first, key(|_| {}, &[b"ab"]));
    assert_ne!(first, key(|_| {}, &[b"a", b"b"]));
    let others: [fn(&mut Call); 7] = [
        |call| call.peer = Ipv4Addr::new(127, 0, 0, 2).into(),
        |call| call.xid += 1,
        |call| call.procedure += 1,
        |call| call.machine += 1,
        |call| call.credentials.uid += 1,
        |call| call.credentials.gid += 1,
        |call| call.credentials.groups.push(0),
    ];
    assert!(others.into_iter().all(|alter| key(alter, &[b"ab"]) != first));
}

#[test]
fn an_outage_asks_the_client_to_try_again() {
    assert_eq!(status::of(&Fault::Storage(error!(Unavailable, "no owner"))), status::JUKEBOX);
    assert_eq!(status::of(&Fault::Storage(error!(NotFound, "no store"))), status::IO);
}
