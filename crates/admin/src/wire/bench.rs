//! The bodies of the routes with which `varve bench` runs load on the nodes.

use serde::{Deserialize, Serialize};
use varve_bench::nodes::Standing;
use varve_bench::{Job, Run};

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewBench {
    pub run: Run,
    /// Ends any other run.
    #[serde(default)]
    pub force: bool,
    /// Each node takes a network benchmark's load on this port of its cluster address. Zero is any.
    pub sink_port: Option<u16>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BenchStep {
    /// Above that of the step before.
    pub step: u32,
    pub job: Job,
    /// The ids of those that drive load. The others measure their CPU.
    pub nodes: Vec<u32>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Bench {
    /// Those that are up.
    pub nodes: Vec<BenchNode>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct BenchNode {
    pub id: u32,
    pub name: String,
    #[serde(flatten)]
    pub standing: Standing,
}
