//! Options, good and bad.

use crate::client::*;
use crate::memory::{Gateway, SIZE};

#[test]
fn list_and_info_describe_the_exports() {
    let gateway = Gateway::start();
    let mut client = Client::tcp(&gateway);
    assert_eq!(client.option(LIST, &[]), [(2, counted("disk")), (2, counted("disk@then")), (ACK, vec![])]);

    let export = |flags: u16| (3, [&[0, 0][..], &SIZE.to_be_bytes(), &flags.to_be_bytes()].concat());
    let sizes = (3, vec![0, 3, 0, 0, 0, 1, 0, 0, 0x10, 0, 2, 0, 0, 0]);
    assert_eq!(
        client.option(INFO, &info_data("disk")),
        [export(0b1001_0110_1101), sizes.clone(), (ACK, vec![])]
    );

    assert_eq!(client.verdict(STRUCTURED_REPLY, &[]), ACK);
    let with_name = [counted("disk@then"), vec![0, 2, 0, 99, 0, 1]].concat();
    let name = (3, b"\0\x01disk@then".to_vec());
    assert_eq!(client.option(INFO, &with_name), [export(0b1_1000_1111), sizes, name, (ACK, vec![])]);

    assert_eq!(client.verdict(ABORT, b"ignored"), ACK);
    assert_eq!(client.await_close(), 0);
}

#[test]
fn export_name_pads_unless_asked_not_to() {
    let gateway = Gateway::start();
    for (flags, padding) in [(0, 124), (1, 124), (3, 0)] {
        let mut client = Client::silent(&gateway).greet(flags);
        client.send_option(EXPORT_NAME, b"disk");
        assert_eq!(client.take(10)[..8], SIZE.to_be_bytes());
        assert_eq!(client.take(padding), vec![0; padding]);
        assert_eq!(client.read(0, 3), [0; 3]);
    }
}

#[test]
fn a_refused_export_shows_nothing_and_the_client_may_choose_again() {
    let gateway = Gateway::start();
    let mut client = Client::tcp(&gateway).structured("disk");
    let denied = [(ERR_POLICY, b"not for 127.0.0.1".to_vec())];
    for option in [INFO, GO] {
        assert_eq!(client.option(option, &info_data("private")), denied);
        assert_eq!(client.verdict(option, &info_data("missing")), ERR_UNKNOWN);
        assert_eq!(client.verdict(option, &info_data("")), ERR_UNKNOWN);
    }
    for option in [LIST_META_CONTEXT, SET_META_CONTEXT] {
        assert_eq!(client.option(option, &context_data("private", &["base:allocation"])), denied);
    }
    assert_eq!(client.option(GO, &info_data("broken")), [(ERR_UNKNOWN, b"its store is offline".to_vec())]);
    assert_eq!(client.go("disk").read(0, 1), [0]);

    for name in ["private", "missing", "broken"] {
        let mut client = Client::tcp(&gateway);
        client.send_option(EXPORT_NAME, name.as_bytes());
        assert_eq!(client.await_close(), 0);
    }
}

#[test]
fn bad_options_are_refused_and_the_handshake_goes_on() {
    let gateway = Gateway::start();
    let mut client = Client::tcp(&gateway);
    for (option, data, verdict) in [
        (11, vec![], ERR_UNSUP),
        (0xdead, vec![1; 100], ERR_UNSUP),
        (LIST, vec![0], ERR_INVALID),
        (STRUCTURED_REPLY, vec![0], ERR_INVALID),
        (STARTTLS, vec![], ERR_POLICY),
        (GO, vec![], ERR_INVALID),
        (GO, vec![0xff; 6], ERR_INVALID),
        (GO, [counted("disk"), vec![0, 1]].concat(), ERR_INVALID),
        (GO, vec![0, 0, 0, 1, 0xe9, 0, 0], ERR_INVALID),
        (GO, info_data("disk\0"), ERR_INVALID),
        (GO, info_data(&"x".repeat(4097)), ERR_INVALID),
        (GO, vec![0; 100_000], ERR_TOO_BIG),
        (SET_META_CONTEXT, context_data("disk", &["base:allocation"]), ERR_INVALID),
        (LIST_META_CONTEXT, [counted("disk"), vec![0xff; 4]].concat(), ERR_INVALID),
    ] {
        let answers = client.option(option, &data);
        assert!(matches!(&answers[..], [(kind, why)] if *kind == verdict && !why.is_empty()), "{answers:?}");
    }
    assert_eq!(client.go("disk").read(0, 1), [0]);
}

#[test]
fn nonsense_ends_the_connection_at_once() {
    let gateway = Gateway::start();
    assert_eq!(Client::silent(&gateway).greet(4).await_close(), 0);

    let mut client = Client::tcp(&gateway);
    client.send(b"GET / HTTP/1.1\r\n");
    assert_eq!(client.await_close(), 0);

    let mut client = Client::tcp(&gateway);
    client.send(&option_header(GO, u32::MAX));
    assert_eq!(client.answers(GO)[0].0, ERR_TOO_BIG);
    assert_eq!(client.await_close(), 0);
}

#[test]
fn wildcards_list_contexts_but_select_none() {
    let gateway = Gateway::start();
    let mut client = Client::tcp(&gateway).structured("disk");
    for (queries, listed, selected) in [
        (&[][..], 1, 0),
        (&["base:"], 1, 0),
        (&["qemu:dirty-bitmap:x", "base:other"], 0, 0),
        (&["base:allocation", "base:", "base:allocation"], 1, 1),
    ] {
        let data = context_data("disk", queries);
        assert_eq!(client.option(LIST_META_CONTEXT, &data).len(), listed + 1);
        assert_eq!(client.option(SET_META_CONTEXT, &data).len(), selected + 1);
    }
}

#[test]
fn a_context_holds_only_for_its_export_and_until_the_next_selection() {
    let gateway = Gateway::start();
    let mut other_export = Client::tcp(&gateway).structured("disk@then").go("disk");
    assert_eq!(other_export.call(BLOCK_STATUS, 0, 0, 512).errno, 22);

    let mut reselected = Client::tcp(&gateway).structured("disk");
    assert_eq!(reselected.verdict(SET_META_CONTEXT, &[1]), ERR_INVALID);
    assert_eq!(reselected.go("disk").call(BLOCK_STATUS, 0, 0, 512).errno, 22);
}
