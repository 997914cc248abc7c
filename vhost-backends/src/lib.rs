//! The host side of a backend: the processes that stand between a tenant's VMM and a component.
//!
//! | module | runs in | is |
//! |---|---|---|
//! | [`supervisor`] | the supervisor and its deputy | starts and watches the others; not confined, and sees no tenant |
//! | `tender` | the tender and its standby | the loop that moves requests and recovers the component |
//! | `services` | the tender; the supervisor opens their files and reads their shared state | what is particular to a disk, a switch, a share or an entropy source |
//! | `vhost_user` | the tender | sockets, virtqueues and tenant memory |
//! | [`domain`] | the tender, and a domain's runner | the host side of a Linux component |
//! | `shared` | all of them | configuration, the control protocol and shared state |
//!
//! Each module imports only from those below it in this order: `supervisor`, `domain`, `services`,
//! `tender`, `vhost_user`, `shared`.

pub mod domain;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handles;
mod services;
mod shared;
pub mod supervisor;
mod tender;
mod tender_main;
mod vhost_user;

pub use services::blk::{Arrival, Arrivals, CHUNK_BYTES, ChunkAddress, Milestone};
pub use services::blk::{Content, DiskError, DiskImage, Mark, Marks, check_io_uring, image_job};
pub use services::fs::{Filesystem, Quotas, ShareQuota};
pub use shared::{config, control};
pub use tender::TenderError;
pub use tender_main::{TENDER_ARGS, run_tender};
