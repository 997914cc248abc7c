//! Passing a disk's requests from the window to the engine, and its replies back.
//!
//! The engine cannot be given the window itself, since direct I/O needs ordinary memory.

use std::os::fd::AsFd;

use bulkhead_host::process::await_readable;
use bulkhead_linux_abi::queue::{BlockHeader, Device, Driver, QueuedRequest, SLOTS, Shape};
use bulkhead_linux_abi::window::Queue;
use zerocopy::IntoBytes;

use crate::InitError;
use crate::frontend::DaemonQueue;
use crate::link::Link;

const WARMING_READS: usize = 8;

/// Sends a few reads through the relay, so that the first real request or probe is not slow. A restored VM has to fault
/// in all the code that they touch, and under emulation QEMU has to translate it too. The reads use the journal's
/// queue, which a disk does not otherwise need.
pub fn warm_up(link: &Link, session: &mut DaemonQueue, block_bytes: u32) -> Result<(), InitError> {
    let mut tender = Driver::new(link.window.area(Queue::Journal));
    let mut left = WARMING_READS;
    let send = |tender: &mut Driver| {
        let slot = tender.reserve(Shape::block(0, block_bytes)).expect("the queue is empty");
        tender.set_header(slot, BlockHeader::default().as_bytes());
        tender.submit(slot, 0);
        link.requests.ring();
    };
    send(&mut tender);
    relay(link, session, Queue::Journal, &mut || {
        if let Some((slot, _)) = tender.reap()? {
            tender.free(slot);
            if let Some(daemon) = link.daemon.get() {
                daemon.states();
            }
            left -= 1;
            if left > 0 {
                send(&mut tender);
            }
        }
        Ok(left > 0)
    })
}

pub fn run(link: &Link, mut session: DaemonQueue) -> Result<(), InitError> {
    relay(link, &mut session, Queue::Requests, &mut || Ok(true))
}

/// Never inlined, so that [`warm_up`] warms the very code that [`run`] executes.
#[inline(never)]
fn relay(
    link: &Link,
    DaemonQueue { queue: daemon, kick, call, .. }: &mut DaemonQueue,
    queue: Queue,
    goes_on: &mut dyn FnMut() -> Result<bool, InitError>,
) -> Result<(), InitError> {
    let window = link.window.area(queue);
    let mut tender = Device::new(window.clone());
    let mut jobs = vec![None::<QueuedRequest>; SLOTS];
    let mut next = None;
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
        if !goes_on()? {
            return Ok(());
        }
        await_readable(&[link.requests.0.as_fd(), call.0.as_fd()], None);
    }
}
