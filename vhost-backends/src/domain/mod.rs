//! The host side of a Linux component. The tender runs `start`, `component`, `service`, `shadow` and `storage`. The
//! runner runs `runner`, `image`, `syscalls` and `error`. `handles` and `state` are shared with the supervisor.
//!
//! Each domain has a [`runner`], which the supervisor starts ahead of need and a tender then claims. A
//! domain serves one generation, and ends when its runner's socket is closed.

mod component;
mod error;
mod handles;
mod image;
pub mod runner;
mod service;
mod shadow;
mod start;
mod state;
mod storage;
mod syscalls;

pub(crate) use self::handles::{DomainChannels, DomainHandles, Spare};
pub use self::image::Manifest;
pub(crate) use self::start::run_tender;
pub(crate) use self::state::SharedDomain;
