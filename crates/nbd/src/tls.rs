//! TLS for `NBD_OPT_STARTTLS`.

pub(crate) use varve_listen::Security;
use varve_listen::Unusable;

use crate::config::BindError;

impl From<Unusable> for BindError {
    fn from(Unusable { role, path, cause }: Unusable) -> Self {
        Self::Tls { role, path, cause }
    }
}
