//! Seeds, the safety rules each broken on purpose, and scripted faults.

mod bucket_model;
mod buckets;
mod cluster_regressions;
mod cluster_rules;
mod cluster_scenarios;
mod conformance;
mod fleet;
mod imports;
mod layers;
mod moving;
mod references;
mod regressions;
mod rules;
mod scenarios;
mod seeds;
mod shares;
mod site;
mod streams;
mod stripes;
mod tenants;
mod tiers;
mod upkeep;
