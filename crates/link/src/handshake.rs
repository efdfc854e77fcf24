//! How a connection begins: preambles, TLS 1.3, and a proof of the key in each direction.
//!
//! The node's certificate is made at its start and means nothing. Each end instead signs a value
//! that is exported from the TLS session with the key's secret, so a proof is of no use in another
//! session, and whoever sits in the middle has two different ones.
//!
//! Invariants:
//! - The node says the same to all who fail, whether the share, the key or the secret is wrong.
//! - The mount believes nothing, the choice not to encrypt least of all, without the node's proof.
//! - Neither end sends while the other may still be reading through TLS, so a connection that goes
//!   on unencrypted leaves no byte behind in a buffer.

use crate::Token;
use crate::frame::malformed;
use crate::message::{Lane, decode, encode};
use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use varve_cluster::NodeId;
use varve_rpc::Stream;

pub const VERSION: u8 = 1;
const MAGIC: &[u8; 10] = b"varvemount";
const PREAMBLE_BYTES: usize = 16;
const MOST_MESSAGE_BYTES: usize = 1024;
/// rustls reads 4 KiB at a time, which would be a system call each.
const READ_BYTES: usize = 64 << 10;
const EXPORTER_LABEL: &[u8] = b"EXPORTER-varve-mount";
const MOUNT: u8 = b'm';
const NODE: u8 = b'n';

/// The first bytes each way: the magic, the version, the lane, and the core in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preamble {
    pub lane: Lane,
    /// Taken modulo the number that the node has.
    pub core: u32,
}

impl Preamble {
    fn encode(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self.lane as u8], &self.core.to_le_bytes()].concat()
    }

    fn decode(bytes: [u8; PREAMBLE_BYTES]) -> io::Result<Self> {
        let [magic @ .., version, lane, a, b, c, d] = bytes;
        if magic != *MAGIC {
            return Err(malformed("it does not speak Varve's mount protocol"));
        }
        if version != VERSION {
            let advice = "run the same release on both";
            return Err(malformed(&format!("it speaks version {version}, not {VERSION}; {advice}")));
        }
        let lane = *Lane::ALL.get(usize::from(lane)).ok_or_else(|| malformed("it names no lane"))?;
        Ok(Self { lane, core: u32::from_le_bytes([a, b, c, d]) })
    }

    /// The node's side. A mount of another version is told this one's.
    pub async fn answer(socket: &mut TcpStream) -> io::Result<Self> {
        let mut bytes = [0; PREAMBLE_BYTES];
        socket.read_exact(&mut bytes).await?;
        if bytes.starts_with(MAGIC) {
            socket.write_all(&Self { lane: Lane::Control, core: 0 }.encode()).await?;
        }
        Self::decode(bytes)
    }
}

#[derive(Serialize, Deserialize)]
struct Hello {
    share: String,
    key: String,
    is_local: bool,
    proof: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Guard {
    Tls,
    Checksums,
    /// It never leaves the machine.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub node: NodeId,
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rebuff {
    Refused,
    /// The node cannot check keys just now, or is full.
    Busy,
}

type Verdict = Result<(Welcome, Guard, Vec<u8>), Rebuff>;

pub struct Channel {
    pub stream: Stream,
    pub is_summed: bool,
}

struct Session {
    tls: TlsStream<BufReader<TcpStream>>,
    exported: [u8; 32],
}

impl Session {
    fn new(tls: TlsStream<BufReader<TcpStream>>) -> io::Result<Self> {
        let exported = match &tls {
            TlsStream::Client(tls) => tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None),
            TlsStream::Server(tls) => tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None),
        };
        Ok(Self { tls, exported: exported.map_err(io::Error::other)? })
    }

    fn signed(&self, role: u8) -> Vec<u8> {
        [&[role, VERSION][..], &self.exported].concat()
    }

    fn prove(&self, role: u8, secret: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), &self.signed(role)).as_ref().into()
    }

    fn is_proof(&self, role: u8, secret: &[u8], proof: &[u8]) -> bool {
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret), &self.signed(role), proof).is_ok()
    }

    fn is_local(&self) -> io::Result<bool> {
        let socket = self.tls.get_ref().0.get_ref();
        let peer = socket.peer_addr()?.ip();
        Ok(peer.to_canonical().is_loopback() || peer == socket.local_addr()?.ip())
    }

    async fn send(&mut self, message: Vec<u8>) -> io::Result<()> {
        self.tls.write_all(&[&(message.len() as u16).to_le_bytes()[..], &message].concat()).await?;
        self.tls.flush().await
    }

    async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let length = usize::from(self.tls.read_u16_le().await?);
        if length > MOST_MESSAGE_BYTES {
            return Err(malformed("its greeting is too long"));
        }
        let mut message = vec![0; length];
        self.tls.read_exact(&mut message).await.map(|_| message)
    }

    fn into_channel(self, guard: Guard) -> io::Result<Channel> {
        let socket = match self.tls {
            tls if guard == Guard::Tls => return Ok(Channel { stream: Box::new(tls), is_summed: false }),
            TlsStream::Client(tls) => tls.into_inner().0,
            TlsStream::Server(tls) => tls.into_inner().0,
        };
        if !socket.buffer().is_empty() {
            return Err(malformed("it sent data before the handshake was over"));
        }
        Ok(Channel { stream: Box::new(socket.into_inner()), is_summed: guard == Guard::Checksums })
    }
}

/// The mount's side. The caller bounds the wait.
pub async fn call(
    mut socket: TcpStream,
    connector: &TlsConnector,
    preamble: Preamble,
    token: &Token,
) -> io::Result<Result<(Welcome, Channel), Rebuff>> {
    socket.write_all(&preamble.encode()).await?;
    let mut bytes = [0; PREAMBLE_BYTES];
    socket.read_exact(&mut bytes).await?;
    Preamble::decode(bytes)?;
    let name = ServerName::from(socket.peer_addr()?.ip());
    let tls = connector.connect(name, BufReader::with_capacity(READ_BYTES, socket)).await?;
    let mut session = Session::new(tls.into())?;
    let (share, key, is_local) = (token.share.clone(), token.key.clone(), session.is_local()?);
    session.send(encode(&Hello { share, key, is_local, proof: session.prove(MOUNT, &token.secret) })).await?;
    match decode::<Verdict>(&session.receive().await?) {
        Some(Ok((welcome, guard, proof))) if session.is_proof(NODE, &token.secret, &proof) => {
            Ok(Ok((welcome, session.into_channel(guard)?)))
        }
        Some(Err(rebuff)) => Ok(Err(rebuff)),
        _ => Err(malformed("it cannot prove that it knows the key")),
    }
}

/// A mount that has named its key, as the node sees it.
pub struct Visitor {
    session: Session,
    hello: Hello,
}

impl Visitor {
    /// Follows [`Preamble::answer`]. The caller bounds the wait.
    pub async fn hear(socket: TcpStream, acceptor: &TlsAcceptor) -> io::Result<Self> {
        let tls = acceptor.accept(BufReader::with_capacity(READ_BYTES, socket)).await?;
        let mut session = Session::new(tls.into())?;
        let hello =
            decode(&session.receive().await?).ok_or_else(|| malformed("its greeting is malformed"))?;
        Ok(Self { session, hello })
    }

    pub fn share(&self) -> &str {
        &self.hello.share
    }

    pub fn key(&self) -> &str {
        &self.hello.key
    }

    pub fn knows(&self, secret: &[u8]) -> bool {
        !secret.is_empty() && self.session.is_proof(MOUNT, secret, &self.hello.proof)
    }

    pub async fn rebuff(mut self, rebuff: Rebuff) -> io::Result<()> {
        self.session.send(encode(&Verdict::Err(rebuff))).await
    }

    pub async fn welcome(mut self, welcome: Welcome, secret: &[u8], encrypts: bool) -> io::Result<Channel> {
        // Both must think so: one end alone may be looking at a proxy.
        let guard = match self.hello.is_local && self.session.is_local()? {
            true => Guard::Nothing,
            false if encrypts => Guard::Tls,
            false => Guard::Checksums,
        };
        self.session.send(encode(&Verdict::Ok((welcome, guard, self.session.prove(NODE, secret))))).await?;
        self.session.into_channel(guard)
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..rustls::crypto::ring::default_provider() })
}

pub fn acceptor() -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::default().self_signed(&key)?.der().clone();
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    // On a connection that goes on unencrypted they would be taken for frames.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

pub fn connector() -> TlsConnector {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has a suite for TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate(provider())))
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config).into()
}

/// The proofs take the place of an authority.
#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("TLS 1.2 is not offered".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.0.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}

#[cfg(test)]
mod tests;
