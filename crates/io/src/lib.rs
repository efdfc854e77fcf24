//! Disks, cores and checksums, real or simulated.
