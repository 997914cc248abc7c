//! The tender's half of each service. The other half is its component, in `component-images/`.
//!
//! Each folder has these files, and then the host I/O that is particular to it:
//!
//! | file | has |
//! |---|---|
//! | `device.rs` | the virtio device that frontends are offered |
//! | `grant.rs` | the check of the component's commands |
//! | `service.rs` | the implementations of `Service` and `SealedService` |
//! | `state.rs` | the shared memory that outlives a tender, if it needs any |
//! | `syscalls.rs` | the system calls that its confined tender may make |

pub mod blk;
pub mod fs;
pub mod net;
pub mod rng;
