//! Load, its history, events, forecasts, alerts and the doctor's findings.

use crate::health::Severity;
use serde::{Deserialize, Serialize};
use varve_node::{Kind, Role};

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct WhoAmI {
    /// A node's own token has none.
    pub name: Option<String>,
    pub role: Role,
    pub tenant: Option<String>,
    pub version: String,
}

/// Means over a stretch of time. The latencies are missing if no request was timed.
#[derive(Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Load {
    pub read_iops: f64,
    pub write_iops: f64,
    pub other_iops: f64,
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub latency_us: Option<f64>,
    pub p99_us: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Sample {
    pub unix: u64,
    #[serde(flatten)]
    pub load: Load,
    pub raw_used_bytes: u64,
    pub raw_total_bytes: u64,
    /// The share of its cores that the busiest node uses.
    pub cpu: f64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    #[default]
    Live,
    Day,
    Month,
    Year,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct History {
    pub step_seconds: u64,
    pub samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Busy {
    pub name: String,
    pub kind: Kind,
    pub tenant: String,
    #[serde(flatten)]
    pub load: Load,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Busiest {
    pub seconds: f64,
    pub total: Load,
    pub datasets: Vec<Busy>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EventState {
    Raised,
    Cleared,
}

/// A problem has come or gone.
#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Event {
    pub unix: u64,
    pub code: String,
    pub severity: Severity,
    pub state: EventState,
    pub message: String,
    pub advice: String,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Events {
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Pool,
    Load,
    Wear,
}

/// A number of days is missing if it is too early to say, or if it is over ten years.
#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Forecast {
    pub subject: Subject,
    pub name: String,
    /// From 0 to 1.
    pub used: f64,
    pub days: Option<f64>,
    pub soonest_days: Option<f64>,
    pub latest_days: Option<f64>,
    pub observed_days: f64,
    pub message: String,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Forecasts {
    pub forecasts: Vec<Forecast>,
}

#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Finding {
    pub node: Option<String>,
    pub check: String,
    pub passed: bool,
    pub message: String,
    /// What mends it.
    pub fix: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Findings {
    pub findings: Vec<Finding>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Alerts {
    pub webhooks: Vec<String>,
    pub auto_drain: bool,
}

#[derive(Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EditAlerts {
    pub webhooks: Option<Vec<String>>,
    pub auto_drain: Option<bool>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Delivery {
    pub url: String,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Deliveries {
    pub deliveries: Vec<Delivery>,
}
