//! The tender's half of a disk: an image file or a block device with its backing files, and the image jobs
//! that work on them.

mod arrivals;
mod block_device;
mod calls;
mod changes;
mod device;
mod flatten;
mod gate;
pub mod grant;
mod hold;
mod host_call;
mod image;
pub mod image_job;
mod kernel_call;
mod limits;
mod marks;
mod ownership;
mod page;
mod probe;
mod service;
mod state;
pub mod syscalls;
mod uring;
pub mod write_cache;

pub use arrivals::{Arrival, Arrivals, ChunkAddress, Milestone};
pub use calls::{CallStatus, DiskCalls, FULL_RETRY_INTERVAL, reopen_error};
pub use changes::{CHUNK_BYTES, ChangeMark};
pub use device::offered_device;
pub use gate::{EngineGate, Obstacle};

pub use image::{DiskError, DiskHandle, DiskImage};
pub use marks::{Mark, Marks};
pub use ownership::Ownership;
pub use probe::Content;
pub use state::{COPY_CHUNKS, SharedDisk};
pub use uring::check_io_uring;

pub use host_call::{DiskOp, HostCall};
pub use limits::RateLimit;
pub use service::Blk;
