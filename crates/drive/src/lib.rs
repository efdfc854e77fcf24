//! Pieces of segments on one device or file.
