//! Passing a disk's requests from the window to the daemon, and its replies back.
//!
//! The daemon cannot be given the window itself, since direct I/O needs ordinary memory.

use std::os::fd::AsFd;

use bulkhead_host::process::await_readable;
use zerocopy::IntoBytes;

use crate::InitError;
use crate::frontend::Session;
use crate::link::Link;
use crate::queue::{BlockHeader, Device, Job, SLOTS, Shape};
use crate::window::Queue;

const WARMING_READS: usize = 8;

/// A restored VM has to fault in, and under emulation to translate, all that a request touches.
pub fn warm_up(session: &mut Session, block_bytes: u32) -> Result<(), InitError> {
    for slot in Vec::from_iter(
        (0..WARMING_READS).filter_map(|_| session.queue.reserve(Shape::block(0, block_bytes))),
    ) {
        session.queue.set_header(slot, BlockHeader::default().as_bytes());
        session.perform(slot)?;
        session.queue.free(slot);
    }
    Ok(())
}

pub fn run(
    link: &Link,
    Session { queue: mut daemon, kick, call, frontend: _connection }: Session,
) -> Result<(), InitError> {
    let window = link.window.area(Queue::Requests);
    let (mut tender, mut jobs, mut next) =
        (Device::new(window.clone()), vec![None::<Job>; SLOTS], None);
    loop {
        link.requests.silence();
        call.silence();
        while let Some((slot, _)) = daemon.reap()? {
            let job = jobs[slot].take().expect("a slot in flight has its job");
            daemon
                .area()
                .slice(daemon.parts(slot).writable)
                .copy_to_volatile_slice(window.slice(job.parts.writable.clone()));
            tender.push_status(&job, daemon.status(slot).unwrap_or(u8::MAX));
            daemon.free(slot);
        }
        if tender.needs_signal() {
            link.ring();
        }
        while let Some(job) = next.take().map_or_else(|| tender.pop(), |job| Ok(Some(job)))? {
            let Some(slot) = daemon.reserve(Shape::block(
                job.parts.readable.len() as u32,
                job.parts.writable.len() as u32,
            )) else {
                next = Some(job);
                break;
            };
            daemon.set_header(slot, tender.block_header(&job).as_bytes());
            window
                .slice(job.parts.readable.clone())
                .copy_to_volatile_slice(daemon.area().slice(daemon.parts(slot).readable));
            daemon.submit(slot, 0);
            jobs[slot] = Some(job);
        }
        if daemon.needs_kick() {
            kick.ring();
        }
        await_readable(&[link.requests.0.as_fd(), call.0.as_fd()], None);
    }
}
