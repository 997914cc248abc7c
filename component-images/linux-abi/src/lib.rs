//! The contract between the host and a Linux component, or *domain*. Both sides compile this crate.
//!
//! A domain runs a stock vhost-user daemon, its [`engine`]. It shares only a [`window`] with the
//! tender, and requests pass through the [`queue`]s in that window.

pub mod bell;
pub mod engine;
pub mod offer;
pub mod queue;
pub mod window;
