//! Loading the TLS certificate, key and client authorities.
//!
//! Invariant: with a client authority, no TLS session starts without a certificate that it signed.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

/// The PEM files that a gateway offers TLS with.
#[derive(Clone, Debug)]
pub struct Tls {
    /// The server's certificate, then any intermediates.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Clients must show a certificate that one of these authorities signed. Implies `required`,
    /// or a client could dodge the check by never starting TLS.
    pub client_ca: Option<PathBuf>,
    /// Refuse TCP clients that do not start TLS.
    pub required: bool,
}

/// A file that TLS cannot be offered with.
#[derive(Debug)]
pub struct Unusable {
    /// What the file was to be: the certificate, the key or the client authority.
    pub role: &'static str,
    pub path: PathBuf,
    pub cause: String,
}

/// TLS, ready to be offered.
#[derive(Clone)]
pub struct Security {
    pub acceptor: TlsAcceptor,
    pub required: bool,
}

impl Security {
    pub fn load(tls: &Tls) -> Result<Self, Unusable> {
        let chain = certificates("certificate", &tls.certificate)?;
        let key = PrivateKeyDer::from_pem_file(&tls.key).map_err(|error| match error {
            pem::Error::NoItemsFound => unusable("key", &tls.key, "it holds no unencrypted PEM private key"),
            error => unusable("key", &tls.key, error),
        })?;
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = match &tls.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let role = "client authority";
                let mut roots = RootCertStore::empty();
                for authority in certificates(role, path)? {
                    roots.add(authority).map_err(|error| unusable(role, path, error))?;
                }
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
                    .build()
                    .map_err(|error| unusable(role, path, error))?
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring supports the default TLS versions")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(|error| {
                let certificate = tls.certificate.display();
                unusable("key", &tls.key, format!("it does not go with {certificate} ({error})"))
            })?;
        // Storage clients keep their connections open, and gain little by resuming sessions.
        config.send_tls13_tickets = 0;
        Ok(Self { acceptor: Arc::new(config).into(), required: tls.required || tls.client_ca.is_some() })
    }
}

fn certificates(role: &'static str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Unusable> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| unusable(role, path, error))?;
    if found.is_empty() {
        return Err(unusable(role, path, "it holds no PEM certificate"));
    }
    Ok(found)
}

fn unusable(role: &'static str, path: &Path, cause: impl Display) -> Unusable {
    Unusable { role, path: path.to_owned(), cause: cause.to_string() }
}
