//! The admin HTTP API and the dashboard; health, monitoring and schedules.
//!
//! Nothing here is on the data path, and only history is stored here: the node owns the facts, and
//! this crate serves them, explains them and acts on them at set times.

mod access;
mod copies;
mod dashboard;
mod doctor;
mod entrance;
mod error;
mod guard;
pub mod health;
mod metrics;
mod pace;
mod routes;
mod schedule;
mod server;
mod token;
mod watch;
pub mod wire;
pub mod words;

pub use doctor::examine_host;
pub use schedule::scrub_on_schedule;
pub use server::{Config, JoinTokens, Mounts, ObjectGateway, Server, ShareGateways, VolumeUris};
pub use token::Token;
pub use watch::Watch;
