//! The transmission phase: data, errors, and the ways that it ends.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Buf;

use crate::client::*;
use crate::memory::{BAD_OFFSET, Gateway, SIZE, await_count, runtime};

pub fn round_trips(mut client: Client<impl Read + Write>) {
    for (seed, (offset, length)) in
        [(0, 1), (4095, 2), (77, 300_001), (1, 32 * MIB), (SIZE - 4096, 4096)].into_iter().enumerate()
    {
        let data = pattern(seed as u64, length);
        client.write(offset, &data);
        assert!(client.read(offset, length) == data, "{length} bytes at {offset}");
    }
    client.send(&request(DISC, 0, 0, 0, 0));
    assert_eq!(client.await_close(), 0);
}

#[test]
fn any_offset_and_length_round_trips_with_either_kind_of_reply() {
    round_trips(Client::attached(&Gateway::start()));
    round_trips(Client::unix(&Gateway::start()).go("disk"));
}

#[test]
fn bad_requests_get_errors_and_the_connection_goes_on() {
    let gateway = Gateway::start();
    for structured in [false, true] {
        let mut client =
            if structured { Client::attached(&gateway) } else { Client::tcp(&gateway).go("disk") };
        let (too_long, df, status) = if structured { (75, 0, 0) } else { (22, 22, 22) };
        for (command, flags, offset, length, errno) in [
            (READ, 0, SIZE, 1, 22),
            (READ, 0, u64::MAX, 2, 22),
            (READ, 0, 0, 32 * MIB + 1, too_long),
            (READ, 4, 0, 512, df),
            (READ, 1, 0, 0, 0),
            (READ, 0, BAD_OFFSET, 1, 5),
            (WRITE, 0, SIZE - 1, 2, 28),
            (WRITE, 2, 0, 100_000, 22),
            (WRITE, 0, 0, 32 * MIB + 1, 22),
            (WRITE, 1, SIZE, 0, 0),
            (WRITE, 0, BAD_OFFSET, 1, 28),
            (FLUSH, 1, 0, 0, 0),
            (TRIM, 0, SIZE, 1, 22),
            (TRIM, 1, 0, u32::MAX, 0),
            (WRITE_ZEROES, 0, SIZE, 1, 28),
            (WRITE_ZEROES, 1 | 2 | 16, 0, 64 * MIB, 0),
            (BLOCK_STATUS, 0, 0, 1, status),
            (BLOCK_STATUS, 0, 0, 0, 22),
            (BLOCK_STATUS, 0, SIZE, 1, 22),
            (99, 0, 0, 4096, 22),
        ] {
            let reply = client.call(command, flags, offset, length);
            assert_eq!(reply.errno, errno, "command {command}, flags {flags}, {length} bytes at {offset}");
            if structured && errno != 0 {
                assert!((1..=4096).contains(&String::from_utf8(reply.data).unwrap().len()));
            }
        }
        assert_eq!(client.read(0, 16), [0; 16]);
    }
}

#[test]
fn a_read_only_export_refuses_every_change() {
    let gateway = Gateway::start();
    Client::attached(&gateway).write(0, b"kept");
    let mut client = Client::tcp(&gateway).go("disk@then");
    for command in [WRITE, TRIM, WRITE_ZEROES] {
        assert_eq!(client.call(command, 0, 0, 4096).errno, 1);
    }
    assert_eq!(client.read(0, 4), b"kept");
}

#[test]
fn a_wrong_magic_or_an_enormous_write_ends_the_connection() {
    let gateway = Gateway::start();
    let mut client = Client::attached(&gateway);
    client.send(&[0; 28]);
    assert_eq!(client.await_close(), 0);

    let mut client = Client::attached(&gateway);
    client.send(&request(WRITE, 0, 1, 0, u32::MAX));
    assert_eq!(client.reply(0).errno, 22);
    assert_eq!(client.await_close(), 0);
    assert_eq!(gateway.disk.fences.load(SeqCst), 2);
}

#[test]
fn block_status_joins_like_extents_and_can_give_just_one() {
    let gateway = Gateway::start();
    let mut client = Client::attached(&gateway);
    client.write(8192, &[1; 3 * 4096]);
    assert_eq!(client.call(TRIM, 0, 16384, 4096).errno, 0);
    let mut status = |flags, offset, length| -> Vec<(u32, u32)> {
        let descriptors = client.call(BLOCK_STATUS, flags, offset, length).data;
        descriptors.chunks(8).map(|mut pair| (pair.get_u32(), pair.get_u32())).collect()
    };
    assert_eq!(status(0, 100, 30_000), [(8092, 3), (8192, 0), (13_716, 3)]);
    assert_eq!(status(8, 8192, 30_000), [(8192, 0)]);
}

#[test]
fn writes_that_arrive_together_start_together() {
    let gateway = Gateway::start();
    let mut client = Client::unix(&gateway).go("disk");
    client.send(&(0..32).flat_map(|at| write_request(at, at * 512, &[1; 512])).collect::<Vec<_>>());
    await_count(&gateway.disk.finished, 32);
    assert_eq!(*gateway.disk.batches.lock().unwrap(), [32; 32]);
}

#[test]
fn disconnecting_finishes_what_is_in_flight() {
    let gateway = Gateway::start();
    for waits_for_reply in [true, false] {
        gateway.disk.held.send_replace(true);
        let data = pattern(waits_for_reply.into(), 100);
        let started = gateway.disk.started.load(SeqCst);
        let mut client = Client::attached(&gateway);
        client.send(&[write_request(1, 0, &data), request(DISC, 0, 2, 0, 0)].concat());
        await_count(&gateway.disk.started, started + 1);
        let client = waits_for_reply.then_some(client);
        gateway.disk.held.send_replace(false);
        if let Some(mut client) = client {
            assert_eq!(client.reply(0).errno, 0);
            assert_eq!(client.await_close(), 0);
        }
        await_count(&gateway.disk.sessions, 0);
        assert_eq!(Client::attached(&gateway).read(0, 100), data);
        await_count(&gateway.disk.sessions, 0);
    }
}

#[test]
fn a_lost_connection_is_fenced_and_its_writes_are_never_cancelled() {
    let gateway = Gateway::start();
    gateway.disk.held.send_replace(true);
    let mut client = Client::attached(&gateway);
    client.send(&[write_request(1, 0, b"late"), request(WRITE, 0, 2, 0, 4096), vec![1; 10]].concat());
    drop(client);
    await_count(&gateway.disk.fences, 1);
    assert_eq!(gateway.disk.sessions.load(SeqCst), 1);

    gateway.disk.held.send_replace(false);
    await_count(&gateway.disk.sessions, 0);
    assert_eq!((gateway.disk.started.load(SeqCst), gateway.disk.finished.load(SeqCst)), (1, 1));
    assert_eq!(Client::attached(&gateway).read(0, 4), [0; 4]);
}

/// 200 writes, which is more than a connection has in flight. Each payload looks like a goodbye.
fn backlog() -> Vec<u8> {
    (0..200).flat_map(|at| write_request(at, at * 4096, &request(DISC, 0, 0, 0, 0))).collect()
}

/// `client` sends the backlog, and closes once the gateway has stopped reading.
pub fn abandons_a_backlog(gateway: &Gateway, mut client: Client<impl Read + Write>) {
    gateway.disk.held.send_replace(true);
    client.send(&backlog());
    await_count(&gateway.disk.started, 128);
    client.send(&backlog());
    drop(client);
    await_count(&gateway.disk.fences, 1);

    gateway.disk.held.send_replace(false);
    await_count(&gateway.disk.sessions, 0);
    assert_eq!(gateway.disk.started.load(SeqCst), 128);
    assert!(Client::unix(gateway).go("disk").read(0, MIB).iter().all(|&byte| byte == 0));
}

#[test]
fn a_connection_lost_with_requests_waiting_is_fenced() {
    let gateway = Gateway::start();
    abandons_a_backlog(&gateway, Client::attached(&gateway));
    let gateway = Gateway::start();
    abandons_a_backlog(&gateway, Client::unix(&gateway).go("disk"));
}

#[test]
fn a_goodbye_behind_waiting_requests_lets_them_all_finish() {
    for waits_for_replies in [true, false] {
        let gateway = Gateway::start();
        gateway.disk.held.send_replace(true);
        let mut client = Client::attached(&gateway);
        client.send(&backlog());
        await_count(&gateway.disk.started, 128);
        client.send(&[backlog(), write_request(1, MIB.into(), b"last"), request(DISC, 0, 0, 0, 0)].concat());
        client.stream.shutdown(Shutdown::Write).unwrap();
        let client = waits_for_replies.then_some(client);
        gateway.disk.held.send_replace(false);
        if let Some(mut client) = client {
            assert!((0..401).all(|_| client.reply(0).errno == 0));
        }
        await_count(&gateway.disk.sessions, 0);
        assert_eq!((gateway.disk.finished.load(SeqCst), gateway.disk.fences.load(SeqCst)), (401, 0));
        assert_eq!(Client::attached(&gateway).read(MIB.into(), 4), b"last");
    }
}

#[test]
fn a_failure_of_an_ended_session_closes_the_connection_unanswered() {
    let gateway = Gateway::start();
    let mut client = Client::attached(&gateway);
    gateway.disk.ended.store(true, SeqCst);
    client.write(0, b"fine");
    client.send(&write_request(1, BAD_OFFSET, b"again"));
    assert_eq!(client.await_close(), 0);
    assert_eq!(gateway.disk.fences.load(SeqCst), 1);
}

#[test]
fn stopping_answers_what_is_in_flight_and_closes_every_socket() {
    let mut gateway = Gateway::start();
    gateway.disk.held.send_replace(true);
    let (mut busy, idle, negotiating) =
        (Client::attached(&gateway), Client::attached(&gateway), Client::tcp(&gateway));
    busy.send(&write_request(1, 0, b"last"));
    await_count(&gateway.disk.started, 1);

    let server = gateway.server.take().unwrap();
    let stopping = std::thread::spawn(|| runtime().block_on(server.stop()));
    assert_eq!((idle.await_close(), negotiating.await_close()), (0, 0));
    gateway.disk.held.send_replace(false);
    assert_eq!(busy.reply(0).errno, 0);
    assert_eq!(busy.await_close(), 0);
    stopping.join().unwrap();
    assert!(!gateway.socket.exists());
}
