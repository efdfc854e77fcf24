//! Binding the sockets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use varve_nbd::{Config, Listeners};

use crate::memory::{Gateway, config};

pub fn complaint(config: Config) -> String {
    Listeners::bind(config).err().expect("it was accepted").to_string()
}

fn at(socket: &Path) -> Config {
    Config { unix: Some(socket.to_owned()), ..config() }
}

#[test]
fn what_is_in_use_is_left_alone() {
    let gateway = Gateway::start();
    assert!(complaint(Config { tcp: Some(gateway.address), ..config() }).contains("another port"));
    assert!(complaint(at(&gateway.socket)).contains("another program listens"));
    assert!(gateway.socket.exists());

    let file = gateway.socket.with_extension("txt");
    fs::write(&file, "mine").unwrap();
    assert!(complaint(at(&file)).contains("not a socket"));
    assert_eq!(fs::read(&file).unwrap(), b"mine");
}

#[test]
fn a_stale_socket_is_replaced_by_a_private_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("nbd.sock");
    // Bound but never listening, as a child process of another test might briefly hold a listener open.
    let stale = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    stale.bind(&socket2::SockAddr::unix(&path).unwrap()).unwrap();
    assert!(UnixListener::bind(&path).is_err());

    let listeners = Listeners::bind(at(&path)).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    drop(listeners);
    assert!(!path.exists());
}

#[test]
fn impossible_settings_are_named() {
    assert!(complaint(at(Path::new(&"x".repeat(200)))).contains("107 bytes"));
    assert!(complaint(Config { memory_bytes: 1 << 20, ..config() }).contains("more memory"));
}
