//! The daemon. It keeps the desired state and reconciles it, and is never on a data path:
//! backends and machines run detached, and any daemon on the same state directory adopts them.
//!
//! A module imports only from the rows below its own, or from its own row without a cycle.
//!
//! | modules | are |
//! |---|---|
//! | `serve`, `teardown` | the commands `bulkhead serve` and `bulkhead teardown` |
//! | `api`, `reconcile`, `housekeeping`, `backup_metrics` | the threads of a running daemon |
//! | `kinds` | admission and reconciliation for each kind of object |
//! | `pass`, `origin`, `disks` | what the kinds share |
//! | `context` | the `Daemon`, which holds everything below |
//! | all others | the store, the state directory and other parts that know no `Daemon` |

mod api;
mod backend_watches;
mod backup_metrics;
mod busy;
mod conditions;
mod context;
mod disks;
mod error;
mod error_check_fds;
mod events;
mod fetcher;
mod housekeeping;
mod kinds;
mod layout;
mod origin;
mod pass;
mod pki;
mod queue;
mod reconcile;
mod repository_jobs;
mod reserve;
mod run_dir;
mod serve;
mod steps;
mod store;
pub mod teardown;
mod timers;
mod usage;
mod vmm_users;

pub use self::error::DaemonError;
pub use self::kinds::network::nat_checks;
pub use self::serve::{Options, serve};
