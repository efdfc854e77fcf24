//! The cluster's certificate authority.
//!
//! Every node holds its key, so any node can admit another, and any one surviving directory can
//! rebuild the cluster. Certificates are valid from 1970 to 9999: a wrong clock locks nobody out.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, date_time_ymd,
};
use ring::{digest, hmac};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use varve_cluster::NodeId;
use varve_io::{Error, Result, error};

/// Every node's certificate bears it. No name under `.invalid` is ever in the DNS.
const ANY_NODE: &str = "varve.invalid";

/// One life of a cluster's state, from its making or its recovery to the next recovery. Of two, the
/// greater is the one in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Founding {
    pub number: u32,
    /// Random, to tell apart two recoveries that did not know of each other.
    pub stamp: u32,
}

impl std::fmt::Display for Founding {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}-{:08x}", self.number, self.stamp)
    }
}

/// With a `founding`, it is a name that the node bears only while it acts on that state.
pub fn node_name(node: NodeId, founding: Option<Founding>) -> ServerName<'static> {
    let founding = founding.map_or(String::new(), |founding| format!("f{founding}."));
    ServerName::try_from(format!("node{}.{founding}{ANY_NODE}", node.0)).expect("it is a valid name")
}

pub(crate) fn any_node() -> ServerName<'static> {
    ServerName::try_from(ANY_NODE).expect("it is a valid name")
}

/// Both are PEM. It has no `Debug`, so that it cannot slip into a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Certificate {
    pub certificate: String,
    pub key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Authority(Certificate);

pub(crate) fn unusable(cause: impl std::fmt::Display) -> Error {
    error!(Damaged, "the cluster's authority cannot be used: {cause}")
}

pub(crate) fn fingerprint(certificate: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, certificate).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(unusable)
}

fn params(common_name: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names).map_err(unusable)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (date_time_ymd(1970, 1, 1), date_time_ymd(9999, 12, 31));
    Ok(params)
}

fn authority_params() -> Result<CertificateParams> {
    let mut params = params("Varve cluster", Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

impl Authority {
    pub fn generate() -> Result<Authority> {
        let key = new_key()?;
        let certificate = authority_params()?.self_signed(&key).map_err(unusable)?.pem();
        Ok(Authority(Certificate { certificate, key: key.serialize_pem() }))
    }

    /// Known to all of the cluster's nodes, and to nobody else.
    pub fn common_key(&self) -> [u8; 32] {
        fingerprint(format!("varve common key\n{}", self.0.key).as_bytes())
    }

    /// As PEM.
    pub fn certificate(&self) -> &str {
        &self.0.certificate
    }

    pub(crate) fn der(&self) -> Result<CertificateDer<'static>> {
        CertificateDer::from_pem_slice(self.0.certificate.as_bytes()).map_err(unusable)
    }

    fn key(&self) -> Result<KeyPair> {
        KeyPair::from_pem(&self.0.key).map_err(unusable)
    }

    pub(crate) fn token_key(&self) -> Result<hmac::Key> {
        let salt = ring::hkdf::Salt::new(ring::hkdf::HKDF_SHA256, b"varve join token");
        let secret = salt.extract(&self.key()?.serialize_der());
        Ok(secret.expand(&[], hmac::HMAC_SHA256).map_err(unusable)?.into())
    }

    /// Nodes go by the names alone. The address is there because etcd compares it with the source
    /// of a peer's connection, and for `etcdctl`.
    pub fn issue(&self, node: NodeId, founding: Founding, address: IpAddr) -> Result<Certificate> {
        let names = [any_node(), node_name(node, None), node_name(node, Some(founding)), address.into()];
        let mut params = params(&format!("node{}", node.0), names.map(|name| name.to_str().into()).into())?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let (key, issuer) = (new_key()?, Issuer::new(authority_params()?, self.key()?));
        let certificate = params.signed_by(&key, &issuer).map_err(unusable)?.pem();
        Ok(Certificate { certificate, key: key.serialize_pem() })
    }
}
