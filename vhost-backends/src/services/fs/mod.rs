//! The tender's half of a share: a confined file server for one directory.
//!
//! The tender knows no FUSE. A session, a handle and a count mean only what the component makes of them.
//!
//! | where | what |
//! |---|---|
//! | `share/` | the I/O thread's part: requests, and the order in which their calls may run |
//! | `worker/` | the worker threads, and the host calls that they make |
//! | `space/` | the share's quota, and the headroom of the host's filesystem |
//! | `journal.rs`, `handles.rs`, `intents.rs` | what a successor needs to carry on after a tender's death |
//! | `saved.rs`, `share/transfer.rs`, `worker/save.rs`, `worker/load.rs` | a session that goes along with its tenant's snapshot or migration |
//! | `directory.rs`, `drain.rs`, `location.rs` | what the supervisor opens and does for a share |

mod device;
mod directory;
mod drain;
mod file;
pub mod grant;
mod handles;
mod intents;
mod journal;
mod location;
mod saved;
mod service;
pub mod share;
mod space;
mod state;
mod syscalls;
mod worker;

pub use self::device::{device, fail};
pub use self::directory::{ShareError, SharedDirectory};
pub use self::service::Fs;
pub use self::space::headroom::Filesystem;
pub use self::space::quota::{Quotas, ShareQuota};
