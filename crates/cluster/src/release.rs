//! Which formats a release knows, and which release each node runs.
//!
//! Invariant: what a format adds is neither stored nor sent until the map has that format. The map then
//! bears it as its version byte, so that an older release refuses the cluster instead of misreading it.

use crate::{Holder, Map, Record};

/// Adds the settings of alerts to the map, and the call by which nodes share what they measure.
pub const MONITORING_FORMAT: u8 = 2;
/// Adds imports, schedules, streams and mirrors: their attributes, their calls and their records.
pub const COPIES_FORMAT: u8 = 2;
/// Adds the class of protected drives, which an older release would take for flash.
pub const ARRAYS_FORMAT: u8 = 2;
pub const NEWEST_FORMAT: u8 = 2;

/// Its name is the node's id. It is true only while `holder` has its lease: the node may since have gone
/// back to a release that writes none.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ReleaseRecord {
    #[prost(message, required, tag = "1")]
    pub holder: Holder,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(uint32, tag = "3")]
    pub newest_format: u32,
}

impl Record for ReleaseRecord {
    const PREFIX: &'static str = "release/";
}

impl Map {
    pub fn format(&self) -> u8 {
        self.format.clamp(crate::FORMAT.into(), u8::MAX.into()) as u8
    }
}
