//! TLS 1.3 between two peers. Each side's key comes from their shared seed, and each trusts just the other's.

use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::sync::Arc;
use varve_io::{Result, error};
use varve_node::PeerRecord;

/// The version of all that peers say to each other.
const PROTOCOL: &[u8] = b"varve-peer/1";
/// What comes before the seed of an Ed25519 key in PKCS #8, by RFC 8410.
const KEY_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

type Failure = Box<dyn std::error::Error>;

/// What a caller asks for in its hello, to reach one side. It gives nothing of the seed away.
pub fn server_name(seed: &[u8], is_inviter: bool) -> String {
    let digest = blake3::Hash::from(blake3::derive_key("varve peer name", seed)).to_hex();
    format!("{}{}{}", if is_inviter { 'a' } else { 'b' }, &digest[..24], crate::SERVER_SUFFIX)
}

fn identity(
    seed: &[u8],
    is_inviter: bool,
) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Failure> {
    let secret = blake3::derive_key("varve peer key", &[seed, &[is_inviter.into()]].concat());
    let key = PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &secret].concat());
    let pair = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)?;
    let certificate = rcgen::CertificateParams::new([server_name(seed, is_inviter)])?.self_signed(&pair)?;
    Ok((certificate.der().clone(), key.into()))
}

fn configure(
    PeerRecord { seed, is_inviter, .. }: &PeerRecord,
) -> Result<(ClientConfig, ServerConfig), Failure> {
    let ((certificate, key), mut roots) = (identity(seed, *is_inviter)?, RootCertStore::empty());
    roots.add(identity(seed, !is_inviter)?.0)?;
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
    let (provider, roots) = (Arc::new(rustls::crypto::ring::default_provider()), Arc::new(roots));
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots.clone())
        .with_client_auth_cert(vec![certificate.clone()], key.clone_key())?;
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?)
        .with_single_cert(vec![certificate], key)?;
    (client.alpn_protocols, server.alpn_protocols) = (vec![PROTOCOL.into()], vec![PROTOCOL.into()]);
    Ok((client, server))
}

pub struct Keys {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    /// The other side's.
    pub far_name: ServerName<'static>,
}

impl Keys {
    pub fn of(peer: &PeerRecord) -> Result<Self> {
        let (client, server) =
            configure(peer).map_err(|cause| error!(Damaged, "a peer's keys cannot be made: {cause}"))?;
        let far_name = server_name(&peer.seed, !peer.is_inviter).try_into().expect("it is a DNS name");
        Ok(Self { client: client.into(), server: server.into(), far_name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    /// Whether the caller and the one called accept each other, the caller asking for the right name.
    async fn meet(caller: (u8, bool), called: (u8, bool)) -> bool {
        let keys = |(seed, is_inviter)| {
            Keys::of(&PeerRecord { seed: vec![seed; 32], is_inviter, ..PeerRecord::default() }).unwrap()
        };
        let ((near, far), name) = (tokio::io::duplex(1 << 16), server_name(&[called.0; 32], called.1));
        let connect = TlsConnector::from(keys(caller).client).connect(name.try_into().unwrap(), near);
        let (connected, accepted) = tokio::join!(connect, TlsAcceptor::from(keys(called).server).accept(far));
        connected.is_ok() && accepted.is_ok()
    }

    #[tokio::test]
    async fn only_the_two_sides_of_one_seed_accept_each_other() {
        assert!(meet((1, true), (1, false)).await && meet((1, false), (1, true)).await);
        assert!(!meet((2, true), (1, false)).await && !meet((1, true), (1, true)).await);
    }
}
