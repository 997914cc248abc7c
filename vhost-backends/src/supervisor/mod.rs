//! The process that keeps a tender and a standby alive, and answers the control socket.
//!
//! A child inherits its parent's confinement and cannot shed it, so new tenders must come from this
//! unconfined process. To be safe without confinement, the supervisor reads nothing that a tenant
//! or a component wrote. It is never on the data path, and a deputy takes its place if it dies.
//!
//! `launch` and `deputy` are the two ways in. Both end in `lifecycle`, which builds these parts.
//! Each part owns its state and its locks, and imports only parts further down the table.
//!
//! | part | does |
//! |---|---|
//! | `server` | answers the control socket |
//! | `log` | writes the log, on its own thread |
//! | `status` | puts the status together |
//! | `rollout` | restarts, upgrades and rolls back |
//! | `inject` | causes faults on request |
//! | `watchdog` | replaces a stuck tender |
//! | `children` | keeps a tender, a standby and a deputy alive |
//! | `spares` | starts the domains of a Linux component |
//! | `ports` | opens and closes ports |
//! | `blk`, `fs`, `net` | what is particular to a disk, a share or a switch; other services need none |
//! | `stop` | the request to stop, and the lock that refuses work afterwards |

mod attach;
mod backend;
mod blk;
mod children;
mod clients;
mod deputy;
mod error;
mod foreground;
mod fs;
mod inject;
mod launch;
mod lifecycle;
mod log;
mod measures;
mod net;
mod pids;
mod ports;
mod recoveries;
mod release;
mod rollout;
mod server;
mod signals;
mod socket_file;
mod spares;
mod spawn;
mod state;
mod status;
mod stop;
mod thread;
mod users;
mod watchdog;

pub use self::attach::notify_ready;
pub use self::deputy::run_deputy;
pub use self::error::BackendError;
pub use self::launch::serve;
pub use self::socket_file::remove_if_dead;
pub use self::spawn::{DEPUTY_ARGS, FD_STORE_ARGS};
pub use self::users::UserChoice;
