use std::net::Shutdown;

use super::*;
use crate::{MAX_HEAD_BYTES, MAX_HEADERS};

const GET: &str = "GET /next HTTP/1.1\r\n\r\n";
const BRIEF: Duration = Duration::from_millis(200);

fn put(path: &str, length_bytes: usize, more: &str) -> String {
    format!("PUT {path} HTTP/1.1\r\ncontent-length: {length_bytes}\r\n{more}\r\n")
}

fn ok(body: &str) -> (u16, String) {
    (200, body.to_owned())
}

#[test]
fn connections_are_spread_evenly() {
    let rig = Rig::new(Limits::default());
    let mut peers: Vec<_> = (0..10).map(|_| rig.send("GET /core HTTP/1.1\r\n\r\n")).collect();
    assert_eq!(peers.iter_mut().map(Peer::receive).filter(|reply| *reply == ok("0")).count(), 5);
}

#[test]
fn continue_comes_for_empty_and_other_bodies() {
    let rig = Rig::new(Limits::default());
    let mut peer = rig.send("");
    for body in ["", "pears", ""] {
        peer.send(&put("/echo", body.len(), "expect: 100-continue\r\n"));
        assert_eq!(peer.receive().0, 100);
        peer.send(body);
        assert_eq!(peer.receive(), ok(body));
    }
}

#[test]
fn continue_waits_for_the_response_before_it() {
    let rig = Rig::new(Limits::default());
    let mut peer =
        rig.send(&("GET /slices HTTP/1.1\r\n\r\n".repeat(20) + &put("/echo", 0, "expect: 100-continue\r\n")));
    for _ in 0..20 {
        assert!(peer.receive().1.as_bytes() == slices().concat());
    }
    assert_eq!([peer.receive().0, peer.receive().0], [100, 200]);
}

#[test]
fn an_unread_body_is_never_taken_for_a_request() {
    let rig = Rig::new(Limits::default());
    let inner = "GET /smuggled HTTP/1.1\r\n\r\n";
    let mut peer = rig.send(&(put("/small", inner.len(), "") + inner + GET));
    assert_eq!([peer.receive(), peer.receive()], [ok("/small"), ok("/next")]);

    let mut peer = rig.send(&put("/unasked", inner.len(), "expect: 100-continue\r\n"));
    assert_eq!(peer.receive(), ok("/unasked"));
    peer.send(inner);
    assert_eq!(peer.rest(), b"");

    // Far more than the kernel buffers, and all sent before the client reads.
    let large = inner.repeat(1 << 20);
    let mut peer = rig.send(&(put("/large", large.len(), "") + &large));
    assert_eq!(peer.receive(), ok("/large"));
    assert_eq!(peer.rest(), b"");
}

#[test]
fn a_body_that_stalls_ends_early_or_is_too_long_is_an_error() {
    let stalled = Rig::new(Limits { stall_time: BRIEF, ..Limits::default() });
    assert_eq!(stalled.send(&(put("/echo", 9, "") + "pear")).receive(), ok("Stalled"));
    let rig = Rig::new(Limits::default());
    assert_eq!(rig.send(&put("/echo", 2 << 20, "")).receive(), ok("TooLarge"));
    for start in [
        put("/echo", 9, "") + "pear",
        "PUT /echo HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n".into(),
    ] {
        let mut peer = rig.send(&start);
        peer.0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(peer.receive(), ok("Incomplete"));
    }
}

#[test]
fn an_error_in_a_stream_cuts_the_connection() {
    let rest = Rig::new(Limits::default()).send("GET /broken HTTP/1.1\r\n\r\n").rest();
    assert!(!rest.ends_with(b"0\r\n\r\n"));
}

#[test]
fn heads_have_limits() {
    let rig = Rig::new(Limits::default());
    let status = |headers: String| rig.send(&format!("GET / HTTP/1.1\r\n{headers}\r\n")).receive().0;
    assert_eq!(status("a: b\r\n".repeat(MAX_HEADERS)), 200);
    assert_eq!(status("a: b\r\n".repeat(MAX_HEADERS + 1)), 431);
    assert_eq!(status(format!("a: {}\r\n", "b".repeat(MAX_HEAD_BYTES - 100))), 200);
    assert_eq!(status(format!("a: {}\r\n", "b".repeat(MAX_HEAD_BYTES))), 431);
}

#[test]
fn a_full_server_says_so_until_a_client_that_does_not_read_is_dropped() {
    let rig =
        Rig::new(Limits { connections: 1, head_time: 4 * BRIEF, stall_time: BRIEF, ..Limits::default() });
    let mut first = rig.send(GET);
    assert_eq!(first.receive().0, 200);
    assert_eq!(rig.send(GET).receive().0, 503);
    first.send("GET /endless HTTP/1.1\r\n\r\n");
    assert!((0..300).any(|_| {
        std::thread::sleep(BRIEF);
        rig.send(GET).receive().0 == 200
    }));
}

#[test]
fn slow_heads_and_idle_connections_are_dropped() {
    assert_eq!(Rig::new(Limits { head_time: BRIEF, ..Limits::default() }).send("GET / HT").rest(), b"");
    assert_eq!(
        Rig::new(Limits { head_time: BRIEF, idle_time: BRIEF, ..Limits::default() }).send("").rest(),
        b""
    );
}

#[test]
fn stopping_finishes_requests_in_flight() {
    let rig = Rig::new(Limits::default());
    let mut peer = rig.send(&put("/slow", 0, "expect: 100-continue\r\n"));
    assert_eq!(peer.receive().0, 100);
    runtime().block_on(rig.server.stop());
    assert!(rig.finished.load(Ordering::SeqCst));
    assert_eq!(peer.receive().0, 200);
    assert_eq!(peer.rest(), b"");
}
