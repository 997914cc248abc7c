//! The decisions of recovery. Nothing here makes a system call or reads a clock, so the tests and
//! the model checker run the same code as the tender.

mod cause;
pub mod deadline;
pub mod detection;
pub mod escalation;
pub mod exchange;
mod failpoint;
pub mod forwarding;
pub mod ledger;
pub mod rejuvenation;
pub mod slots;
pub mod takeover;

pub use cause::Cause;
pub use failpoint::Failpoint;
