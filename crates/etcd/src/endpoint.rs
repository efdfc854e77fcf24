//! Where one etcd member listens, and how to reach it.

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use tokio::net::{TcpSocket, TcpStream};
use varve_io::{Result, error, fail};

const DEFAULT_PORT: u16 = 2379;
const MAX_URL_BYTES: usize = 300;

#[derive(Clone)]
pub struct Tls(Arc<ClientConfig>);

impl Tls {
    /// All is PEM. `identity` is the client's certificate chain and its key.
    pub fn new(authorities: &str, identity: Option<(&str, &str)>) -> Result<Tls> {
        let certificates = |what: &str, pem: &str| {
            let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
            let found = found.ok().filter(|found| !found.is_empty());
            found.ok_or_else(|| error!(Invalid, "{what} holds no certificate in PEM form"))
        };
        let mut roots = rustls::RootCertStore::empty();
        if roots.add_parsable_certificates(certificates("the authority's file", authorities)?).0 == 0 {
            fail!(Invalid, "the authority's file holds no usable certificate");
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(roots);
        let mut config = match identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
                    .map_err(|_| error!(Invalid, "the key's file holds no private key in PEM form"))?;
                builder
                    .with_client_auth_cert(certificates("the certificate's file", chain)?, key)
                    .map_err(|cause| error!(Invalid, "the certificate and its key cannot be used: {cause}"))?
            }
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Tls(Arc::new(config)))
    }
}

#[derive(Clone)]
pub struct Endpoint {
    host: String,
    port: u16,
    from: Option<IpAddr>,
    /// With the name that the member's certificate must bear.
    tls: Option<(Tls, ServerName<'static>)>,
}

impl Endpoint {
    /// `http://HOST[:PORT]`, or with `tls`, `https://HOST[:PORT]`.
    pub fn parse(url: &str, tls: Option<&Tls>) -> Result<Endpoint> {
        if url.len() > MAX_URL_BYTES {
            fail!(Invalid, "an etcd URL has at most {MAX_URL_BYTES} characters");
        }
        let malformed =
            || error!(Invalid, "{url:?} is not an etcd URL; write http://HOST:2379 or https://HOST:2379");
        let (scheme, place) = url.split_once("://").ok_or_else(malformed)?;
        let place = place.strip_suffix('/').unwrap_or(place);
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port > 0).ok_or_else(malformed)?),
            None => (place, DEFAULT_PORT),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        if bracketed.is_some() != host.contains(':') {
            return Err(malformed());
        }
        let host = bracketed.unwrap_or(host).to_owned();
        let name = ServerName::try_from(host.clone()).map_err(|_| malformed())?;
        let tls = match (scheme, tls) {
            ("http", None) => None,
            ("https", Some(tls)) => Some((tls.clone(), name)),
            ("http", Some(_)) => fail!(Invalid, "{url} would not use the certificates given; write https://"),
            ("https", None) => {
                fail!(Invalid, "{url} needs the authority that signed its certificate: --etcd-ca")
            }
            _ => return Err(malformed()),
        };
        Ok(Endpoint { host, port, from: None, tls })
    }

    /// A member that is known by the `name` in its certificate, and is dialled from the address `from`.
    pub fn named(address: SocketAddr, from: IpAddr, tls: &Tls, name: ServerName<'static>) -> Endpoint {
        let (host, port) = (address.ip().to_string(), address.port());
        Endpoint { host, port, from: Some(from), tls: Some((tls.clone(), name)) }
    }

    pub fn url(&self) -> String {
        let (scheme, host, port) = (if self.tls.is_some() { "https" } else { "http" }, &self.host, self.port);
        if host.contains(':') {
            format!("{scheme}://[{host}]:{port}")
        } else {
            format!("{scheme}://{host}:{port}")
        }
    }

    pub(crate) async fn connect(&self) -> io::Result<crate::grpc::Channel> {
        let stream = match (self.from, self.host.parse::<IpAddr>()) {
            (Some(from), Ok(to)) if from.is_ipv4() == to.is_ipv4() => {
                let socket = if to.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
                socket.bind((from, 0).into())?;
                socket.connect((to, self.port).into()).await?
            }
            _ => TcpStream::connect((self.host.as_str(), self.port)).await?,
        };
        stream.set_nodelay(true)?;
        match self.tls.clone() {
            None => crate::grpc::Channel::open(stream, self.url()).await,
            Some((Tls(config), name)) => {
                let stream = tokio_rustls::TlsConnector::from(config).connect(name, stream).await?;
                crate::grpc::Channel::open(stream, self.url()).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn urls_are_read_as_etcdctl_reads_them() {
        for (given, whole) in [
            ("http://etcd-1.example:4001/", "http://etcd-1.example:4001"),
            ("http://192.0.2.1", "http://192.0.2.1:2379"),
            ("http://[::1]", "http://[::1]:2379"),
            ("http://[::1]:9", "http://[::1]:9"),
        ] {
            assert_eq!(Endpoint::parse(given, None).unwrap().url(), whole);
        }
        let bad =
            ["", "a:1", "ftp://a", "http://", "http://a:0", "http://a:65536", "http://::1", "http://[a]"];
        for url in bad.into_iter().chain(["http://a/b", "http://u:p@a:1", "http://a b", "https://a"]) {
            assert!(Endpoint::parse(url, None).is_err(), "{url}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_accepted_url_is_written_back_in_a_form_that_means_the_same(url in r"http://[a1:.\[\]/@é]{0,8}") {
            if let Ok(endpoint) = Endpoint::parse(&url, None) {
                prop_assert!(endpoint.url().parse::<http::Uri>().is_ok());
                prop_assert_eq!(Endpoint::parse(&endpoint.url(), None).unwrap().url(), endpoint.url());
            }
        }
    }
}
