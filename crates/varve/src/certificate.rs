//! The admin port's certificate: the operator's, or one that the node signs itself.

use crate::directory::Lock;
use crate::error::{Context, Error, Result};
use crate::settings::Settings;
use varve_listen::{Security, Tls};

const CERTIFICATE_FILE: &str = "admin.pem";
const KEY_FILE: &str = "admin.key";

/// The node's own is made once, so that clients can pin it.
pub fn load(lock: &Lock, settings: &Settings) -> Result<Security> {
    let (dir, admin) = (lock.directory().path(), &settings.admin);
    let own = (dir.join(CERTIFICATE_FILE), dir.join(KEY_FILE));
    if admin.tls_cert.is_none() && !own.0.exists() {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let addresses = [Some(settings.listen), settings.cluster.listen]
            .into_iter()
            .flatten()
            .filter(|ip| !ip.is_unspecified());
        let names = ["localhost", "127.0.0.1", &host]
            .map(str::to_owned)
            .into_iter()
            .chain(addresses.map(|ip| ip.to_string()));
        let made = rcgen::generate_simple_self_signed(Vec::from_iter(names.filter(|name| name.is_ascii())));
        let made = made.context("cannot make a certificate")?;
        lock.replace(KEY_FILE, made.signing_key.serialize_pem().trim_end())?;
        lock.replace(CERTIFICATE_FILE, made.cert.pem().trim_end())?;
    }
    let (certificate, key) = admin.tls_cert.clone().zip(admin.tls_key.clone()).unwrap_or(own);
    Security::load(&Tls { certificate, key, client_ca: None, required: !admin.plain }).map_err(|unusable| {
        let varve_listen::Unusable { role, path, cause } = unusable;
        Error::invalid(format!("cannot use {} as the admin port's {role}: {cause}", path.display()))
    })
}
