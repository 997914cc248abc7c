//! The host resources of the network service: tap devices, and the frames that await a receiver.

mod backlog;
mod frame;
mod settings;
mod tap;

pub use backlog::Backlog;
pub use frame::{Delivery, Frame};
pub use settings::{TAP_FEATURES, device};
pub use tap::Tap;
