//! STARTTLS, with certificates that `openssl` makes afresh.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;
use varve_nbd::{Config, Limits, Tls};

use crate::client::*;
use crate::listening::complaint;
use crate::memory::{Gateway, config};
use crate::requests::{abandons_a_backlog, round_trips};

/// Self-signed certificates for `server`, `friend` and `stranger`.
struct Papers(TempDir);

impl Papers {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        for name in ["server", "friend", "stranger"] {
            let arguments = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                 -keyout {name}.key -out {name}.pem -subj /CN={name} \
                 -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
            );
            let made = Command::new("openssl").args(arguments.split(' ')).current_dir(&directory).output();
            assert!(made.expect("these tests need openssl").status.success());
        }
        Self(directory)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn settings(&self) -> Tls {
        Tls {
            certificate: self.path("server.pem"),
            key: self.path("server.key"),
            client_ca: None,
            required: false,
        }
    }

    fn secure(
        &self,
        mut client: Client<TcpStream>,
        name: Option<&str>,
    ) -> Client<StreamOwned<ClientConnection, TcpStream>> {
        assert_eq!(client.verdict(STARTTLS, &[]), ACK);
        let certificate = |name| CertificateDer::from_pem_file(self.path(&format!("{name}.pem"))).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("server")).unwrap();
        #[allow(deprecated, reason = "it picks ring, as the gateway does")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = match name {
            None => builder.with_no_client_auth(),
            Some(name) => {
                let key = PrivateKeyDer::from_pem_file(self.path(&format!("{name}.key"))).unwrap();
                builder.with_client_auth_cert(vec![certificate(name)], key).unwrap()
            }
        };
        let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        Client { stream: StreamOwned::new(session, client.stream) }
    }
}

#[test]
fn a_tls_session_moves_to_its_core_and_forgets_what_was_agreed_in_the_clear() {
    let papers = Papers::new();
    let gateway = Gateway::with(Limits::default(), Some(papers.settings()));
    let mut client = papers.secure(Client::tcp(&gateway).structured("disk"), None);
    assert_eq!(client.verdict(STARTTLS, &[]), ERR_INVALID);
    let mut client = client.go("disk");
    client.send(&request(BLOCK_STATUS, 0, 1, 0, 512));
    assert_eq!(client.take(16)[..8], [0x67, 0x44, 0x66, 0x98, 0, 0, 0, 22]);
    round_trips(client);
    assert_eq!(Client::attached(&gateway).read(1 << 30, 1), [0]);
}

#[test]
fn required_tls_tells_a_plain_tcp_client_nothing() {
    let papers = Papers::new();
    let gateway = Gateway::with(Limits::default(), Some(Tls { required: true, ..papers.settings() }));
    let mut client = Client::tcp(&gateway);
    for (option, data) in [(LIST, vec![]), (INFO, info_data("disk")), (GO, info_data("disk")), (99, vec![])] {
        assert_eq!(client.option(option, &data)[0].0, ERR_TLS_REQD);
    }
    assert_eq!(papers.secure(client, None).go("disk").read(0, 1), [0]);

    let mut old_client = Client::tcp(&gateway);
    old_client.send_option(EXPORT_NAME, b"disk");
    assert_eq!(old_client.await_close(), 0);
    assert_eq!(Client::unix(&gateway).go("disk").read(0, 1), [0]);
}

#[test]
fn a_client_authority_admits_only_its_own() {
    let papers = Papers::new();
    let tls = Tls { client_ca: Some(papers.path("friend.pem")), ..papers.settings() };
    let gateway = Gateway::with(Limits::default(), Some(tls));
    assert_eq!(Client::tcp(&gateway).verdict(GO, &info_data("disk")), ERR_TLS_REQD);
    assert_eq!(papers.secure(Client::tcp(&gateway), Some("friend")).go("disk").read(0, 1), [0]);
    for name in [None, Some("stranger")] {
        let mut stream = papers.secure(Client::tcp(&gateway), name).stream;
        let error = std::io::Read::read(&mut stream, &mut [0]).unwrap_err();
        assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock);
    }
}

#[test]
fn unusable_files_are_named_before_serving() {
    let papers = Papers::new();
    let good = || papers.settings();
    for (tls, words) in [
        (Tls { certificate: papers.path("absent.pem"), ..good() }, "absent.pem as the TLS certificate"),
        (Tls { certificate: papers.path("server.key"), ..good() }, "no PEM certificate"),
        (Tls { key: papers.path("server.pem"), ..good() }, "no unencrypted PEM private key"),
        (Tls { key: papers.path("friend.key"), ..good() }, "does not go with"),
        (Tls { client_ca: Some(papers.path("friend.key")), ..good() }, "client authority"),
    ] {
        let complaint = complaint(Config { tls: Some(tls), ..config() });
        assert!(complaint.contains(words), "{complaint}");
    }
}

#[test]
fn a_tls_connection_lost_with_requests_waiting_is_fenced() {
    let papers = Papers::new();
    let gateway = Gateway::with(Limits::default(), Some(papers.settings()));
    abandons_a_backlog(&gateway, papers.secure(Client::tcp(&gateway), None).go("disk"));
}
