//! Reaching a store's owner from any core.
