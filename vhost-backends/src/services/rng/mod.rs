//! The tender's half of an entropy source (virtio-rng). It is the smallest service, and the worked
//! example of `docs/writing-a-service.md`.

mod device;
mod grant;
mod service;
mod syscalls;

pub use service::Rng;
