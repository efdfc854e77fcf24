//! Which drives should hold a segment.
