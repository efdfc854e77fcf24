//! A running node: cores, drives, stores and their supervision.
