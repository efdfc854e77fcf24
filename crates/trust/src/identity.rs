//! What one node shows in a TLS handshake, and what it accepts.

use crate::authority::{Authority, Certificate, Founding, unusable};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::net::IpAddr;
use std::sync::Arc;
use varve_cluster::NodeId;
use varve_io::Result;

pub struct Identity {
    pub node: NodeId,
    pub founding: Founding,
    /// Its connections leave from here.
    pub address: IpAddr,
    pub certificate: Certificate,
    pub(crate) authority: CertificateDer<'static>,
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
    /// Asks for no certificate: a node that joins has none yet.
    pub(crate) server_for_guests: Arc<ServerConfig>,
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..rustls::crypto::ring::default_provider() })
}

fn roots(authority: &CertificateDer<'_>) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add(authority.clone()).map_err(unusable)?;
    Ok(Arc::new(roots))
}

fn parse(own: &Certificate) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let certificate = CertificateDer::from_pem_slice(own.certificate.as_bytes()).map_err(unusable)?;
    Ok((vec![certificate], PrivateKeyDer::from_pem_slice(own.key.as_bytes()).map_err(unusable)?))
}

pub(crate) fn client(authority: &CertificateDer<'_>, own: Option<&Certificate>) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(unusable)?.with_root_certificates(roots(authority)?);
    let mut config = match own.map(parse).transpose()? {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(unusable)?,
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

fn server(clients_of: Option<&CertificateDer<'_>>, own: &Certificate) -> Result<Arc<ServerConfig>> {
    let verifier = match clients_of.map(roots).transpose()? {
        Some(roots) => {
            WebPkiClientVerifier::builder_with_provider(roots, provider()).build().map_err(unusable)?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let (chain, key) = parse(own)?;
    let builder = builder.map_err(unusable)?.with_client_cert_verifier(verifier);
    let mut config = builder.with_single_cert(chain, key).map_err(unusable)?;
    // Nothing may follow the handshake unasked: without wire encryption it would be taken for data.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

impl Identity {
    /// Issues the node a new certificate.
    pub fn new(authority: &Authority, node: NodeId, founding: Founding, address: IpAddr) -> Result<Identity> {
        let (certificate, authority) = (authority.issue(node, founding, address)?, authority.der()?);
        Ok(Identity {
            node,
            founding,
            address,
            client: client(&authority, Some(&certificate))?,
            server: server(Some(&authority), &certificate)?,
            server_for_guests: server(None, &certificate)?,
            certificate,
            authority,
        })
    }
}
