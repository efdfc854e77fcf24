//! The cluster map, leases and store roots, by compare-and-swap.
