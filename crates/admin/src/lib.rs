//! The admin HTTP API, health and schedules.
//!
//! Nothing here is on the data path, and nothing here stores state: the node owns the facts, and
//! this crate serves them, explains them and acts on them at set times.

mod access;
mod error;
mod guard;
pub mod health;
mod pace;
mod routes;
mod schedule;
mod server;
mod token;
pub mod wire;
pub mod words;

pub use schedule::scrub_on_schedule;
pub use server::{Config, JoinTokens, Mounts, ObjectGateway, Server, ShareGateways, VolumeUris};
pub use token::Token;
