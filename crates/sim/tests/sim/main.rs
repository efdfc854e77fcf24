//! Seeds, the safety rules each broken on purpose, and scripted faults.

mod layers;
mod regressions;
mod rules;
mod scenarios;
mod seeds;
mod site;
