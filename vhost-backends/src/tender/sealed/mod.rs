//! A sealed component: a `no_std` image in a microVM or a process, which answers events with commands.

mod component;
mod instance;
mod service;

pub use self::component::Sealed;
pub use self::instance::Instance;
pub use self::service::{SealedService, describe_request};
