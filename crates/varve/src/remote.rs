//! The node that the environment names, and how a command comes to trust it.

use crate::error::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use std::net::SocketAddr;
use std::sync::Arc;
use tokio_rustls::TlsConnector;
use varve_admin::Token;

const API_VARIABLE: &str = "VARVE_API";
const TOKEN_VARIABLE: &str = "VARVE_TOKEN";
pub const CA_VARIABLE: &str = "VARVE_CA";
const DEFAULT_PORT: u16 = 9400;

/// An admin port, and the token for it.
#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub token: Token,
    /// For HTTPS, with the name that its certificate must have.
    pub tls: Option<(TlsConnector, ServerName<'static>)>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|text| text.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

pub fn given_token() -> Result<Option<Token>> {
    let wrong = || Error::invalid(format!("{TOKEN_VARIABLE} is not a token; `varve token create` makes one"));
    variable(TOKEN_VARIABLE).map(|text| Token::parse(&text).ok_or_else(wrong)).transpose()
}

fn connector(authorities: Option<String>) -> Result<TlsConnector> {
    let found = match &authorities {
        Some(path) => CertificateDer::pem_file_iter(path).into_iter().flatten().flatten().collect(),
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    if roots.add_parsable_certificates(found).0 == 0 && authorities.is_some() {
        return Err(Error::invalid(format!(
            "{CA_VARIABLE} names no readable file of PEM certificates, such as the node's admin.pem"
        )));
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler")]
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config =
        config.with_safe_default_protocol_versions().expect("ring supports the default TLS versions");
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

/// `[http[s]://]HOST[:PORT]`. Without a scheme it is HTTPS only if an authority is given.
pub async fn named() -> Result<Option<Endpoint>> {
    let Some(api) = variable(API_VARIABLE) else { return Ok(None) };
    // The directory's token must go to no other place.
    let token =
        given_token()?.ok_or_else(|| Error::invalid(format!("{API_VARIABLE} needs a {TOKEN_VARIABLE}")))?;
    let wrong = || {
        Error::invalid(format!(
            "{API_VARIABLE} names no host; write one such as https://192.0.2.11:{DEFAULT_PORT}"
        ))
    };
    let (is_secure, place) = match api.split_once("://") {
        Some((scheme, place)) if scheme.eq_ignore_ascii_case("https") => (true, place),
        Some((scheme, place)) if scheme.eq_ignore_ascii_case("http") => (false, place),
        Some(_) => return Err(wrong()),
        None => (variable(CA_VARIABLE).is_some(), api.as_str()),
    };
    let place = place.trim_end_matches('/');
    let (host, port) = match place
        .rsplit_once(':')
        .filter(|_| place.parse::<std::net::IpAddr>().is_err() && !place.ends_with(']'))
    {
        Some((host, port)) => (host, port.parse().map_err(|_| wrong())?),
        None => (place, DEFAULT_PORT),
    };
    let host = host.trim_matches(['[', ']']);
    let address =
        tokio::net::lookup_host((host, port)).await.ok().and_then(|mut all| all.next()).ok_or_else(wrong)?;
    let secure = || {
        Ok::<_, Error>((connector(variable(CA_VARIABLE))?, host.to_owned().try_into().map_err(|_| wrong())?))
    };
    Ok(Some(Endpoint { address, token, tls: is_secure.then(secure).transpose()? }))
}
