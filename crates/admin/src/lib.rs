//! The admin HTTP API, health and schedules.
