//! The NBD gateway.
