//! What volumes, networks and shares have in common: each is served by a backend of its own.

pub mod admission;
mod component;
pub mod engine;
pub mod handle;
pub mod legacy;
pub mod reconciler;
pub mod settings;
