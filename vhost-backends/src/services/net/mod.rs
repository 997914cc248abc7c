//! The tender's half of a switch: its ports and taps, and the frames that await a receiver.

mod backlog;
mod device;
mod frame;
pub mod grant;
mod port;
mod rate_limit;
mod receive;
mod resume;
mod service;
mod state;
mod syscalls;
mod tap;

pub use port::SwitchPortHandles;
pub use service::Net;
pub use state::{SharedSwitch, SwitchPortState};
