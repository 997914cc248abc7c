//! The host side of a service.
//!
//! A backend is a [`supervisor`] and its deputy, which are not confined and see no tenant, and a
//! [`tender`] and its standby, which are confined and do. They share a `BackendHandles` of descriptors.

pub mod domain;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handles;
mod services;
mod shared;
pub mod supervisor;
pub mod tender;
mod vhost_user;

pub use services::blk::{DiskError, DiskImage, Mark, Marks, check_io_uring, looks_like_qcow};
pub use services::fs::{Filesystem, Quotas, ShareQuota};
pub use shared::{config, control};
