//! The backend's side of vhost-user: ports, their virtqueues and their tenants' memory. It knows no service.
//!
//! Start with [`SocketPort`]. A malformed chain fails its request, or else its queue. A malformed
//! message ends the connection.

mod chain;
mod channel;
mod config_space;
mod connection;
mod device;
mod device_state;
mod dirty_log;
mod error;
mod ledger_file;
mod memory;
mod memory_table;
mod message;
pub mod poller;
mod port;
mod queue;
mod queues;
mod session;
mod vring;

pub use self::chain::{Chain, Direction};
pub use self::device::{Device, MAX_QUEUE_SIZE, MAX_QUEUES, Migration};
pub use self::device_state::Transfer;
pub use self::error::PortError;
pub use self::memory::{Span, TenantMemory};
pub use self::port::{Demand, Drain, SocketPort};
pub use self::queue::{Queue, QueueError};
pub use self::queues::Taken;
