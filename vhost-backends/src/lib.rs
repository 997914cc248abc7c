//! The host side of a service.
//!
//! A backend is a [`supervisor`] and its deputy, which are not confined and see no tenant, and a
//! [`tender`] and its standby, which are confined and do. They share a `Kit` of descriptors.

mod board;
pub mod config;
pub mod control;
mod disk;
pub mod domain;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod grant;
mod kit;
mod links;
mod net;
mod poller;
mod port;
mod requests;
mod roster;
mod share;
pub mod supervisor;
pub mod tender;

pub use disk::{DiskError, DiskImage, Mark, Marks, check_io_uring, looks_like_qcow};
pub use share::{Filesystem, Quotas, ShareQuota};
