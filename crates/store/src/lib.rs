//! Transactions, snapshots and space for one writer.
