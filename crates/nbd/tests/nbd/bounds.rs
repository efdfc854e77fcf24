//! Limits on memory, connections and time, and clients that would hog them.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use varve_nbd::Limits;

use crate::client::*;
use crate::memory::{Gateway, await_count};

/// Long enough for a gateway that ignores a bound to show it. A slow machine cannot fail a test here.
fn settle() {
    thread::sleep(Duration::from_millis(100));
}

fn impatient() -> Gateway {
    Gateway::with(Limits { stall_time: Duration::from_secs(1), ..Limits::default() }, None)
}

#[test]
fn a_connection_has_128_requests_in_flight_and_the_rest_wait() {
    let gateway = Gateway::start();
    gateway.disk.held.send_replace(true);
    let mut client = Client::attached(&gateway);
    client.send(&(0..1000).flat_map(|at| request(READ, 0, at, at, 1)).collect::<Vec<_>>());
    await_count(&gateway.disk.started, 128);
    settle();
    assert_eq!(gateway.disk.started.load(SeqCst), 128);
    gateway.disk.held.send_replace(false);
    assert_eq!((0..1000).map(|_| client.reply(0).cookie).collect::<BTreeSet<_>>().len(), 1000);
}

#[test]
fn requests_that_need_no_waiting_are_all_answered() {
    let gateway = Gateway::start();
    let mut client = Client::attached(&gateway);
    client.send(&(0..1000).flat_map(|at| request(FLUSH, 0, at, 0, 0)).collect::<Vec<_>>());
    assert!((0..1000).all(|at| client.reply(0).cookie == at));
}

#[test]
fn one_budget_covers_all_connections_and_one_takes_at_most_half() {
    let gateway = Gateway::start();
    gateway.disk.held.send_replace(true);
    let reads: Vec<u8> = (0..8).flat_map(|at| request(READ, 0, at, 0, 4 * MIB)).collect();
    // Requests have 42 MiB of the 48.
    let clients = [5, 10, 10].map(|started| {
        let mut client = Client::attached(&gateway);
        client.send(&reads);
        await_count(&gateway.disk.started, started);
        settle();
        assert_eq!(gateway.disk.started.load(SeqCst), started);
        client
    });
    gateway.disk.held.send_replace(false);
    thread::scope(|scope| {
        for mut client in clients {
            scope.spawn(move || (0..8).for_each(|_| assert_eq!(client.reply(0).data.len(), 4 << 20)));
        }
    });
}

#[test]
fn many_deep_writers_share_the_receive_buffers() {
    let gateway = &Gateway::start();
    thread::scope(|scope| {
        for writer in 0..24 {
            scope.spawn(move || {
                let mut client = Client::attached(gateway);
                let data = pattern(writer, 2 * MIB);
                let base = writer << 21;
                let pieces = data.chunks(8000).zip(0..);
                let writes: Vec<_> =
                    pieces.map(|(piece, at)| write_request(at, base + at * 8000, piece)).collect();
                client.send(&writes.concat());
                assert!(writes.iter().all(|_| client.reply(0).errno == 0));
                assert!(client.read(base, 2 * MIB) == data);
            });
        }
    });
}

#[test]
fn a_client_that_does_not_read_is_dropped_only_when_others_need_its_memory() {
    let gateway = impatient();
    let mut hog = Client::attached(&gateway);
    hog.send(&request(READ, 0, 1, 0, 32 * MIB));
    await_count(&gateway.disk.finished, 1);
    let mut other = Client::attached(&gateway);
    thread::sleep(Duration::from_millis(2500));
    assert_eq!(other.read(0, MIB).len(), 1 << 20);
    assert_eq!(gateway.disk.fences.load(SeqCst), 0);

    assert_eq!(other.read(0, 32 * MIB).len(), 32 << 20);
    assert!(hog.await_close() < 32 << 20);
}

#[test]
fn a_trickle_of_payload_does_not_hold_memory_for_ever() {
    let gateway = impatient();
    let mut hog = Client::attached(&gateway);
    // More than sockets buffer, so the write has been admitted when this returns.
    hog.send(&[request(WRITE, 0, 1, 0, 32 * MIB), vec![1; 30 << 20]].concat());
    let trickle = thread::spawn(move || {
        while hog.stream.write_all(&[1]).is_ok() {
            thread::sleep(Duration::from_millis(20));
        }
    });
    assert!(Client::attached(&gateway).read(0, 32 * MIB) == vec![0; 32 << 20]);
    trickle.join().unwrap();
}

#[test]
fn a_connection_over_the_limit_is_told_why() {
    let gateway = Gateway::with(Limits { connections: 1, ..Limits::default() }, None);
    let first = Client::attached(&gateway);
    let mut second = Client::tcp(&gateway);
    let (verdict, why) = second.option(GO, &info_data("disk")).remove(0);
    assert_eq!(verdict, ERR_POLICY);
    assert!(String::from_utf8(why).unwrap().contains("limit of 1 NBD connections"));
    drop(first);
    await_count(&gateway.disk.sessions, 0);
    assert_eq!(second.go("disk").read(0, 1), [0]);
}

#[test]
fn a_handshake_has_a_deadline() {
    let limits = Limits { handshake_time: Duration::from_millis(100), ..Limits::default() };
    let gateway = Gateway::with(limits, None);
    // More than may negotiate at once: the others get their turn.
    let clients: Vec<_> = (0..200).map(|_| Client::silent(&gateway)).collect();
    assert!(clients.into_iter().all(|client| client.await_close() <= 18));
}
