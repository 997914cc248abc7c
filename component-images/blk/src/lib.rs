//! The virtio-blk service.
//!
//! [`Blk`] turns a request into a call on a raw disk. Where the disk is an image with layers, a
//! task then turns that call into calls on the files. A task can be cut off at any of them.
#![no_std]

extern crate alloc;

mod error;
mod host;
mod image_job;
mod locks;
pub mod luks;
pub mod qcow2;
mod raw;
#[cfg(any(test, feature = "rig"))]
pub mod rig;
mod volume;
mod wire;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use bulkhead_abi::blk::{DiskPage, DiskSettings, FLATTEN_PORT, ImageJobKind, Op};
use bulkhead_abi::{Call, Command, HostError, Request, Settings, slot_of};
use bulkhead_runtime::Service;
use zerocopy::transmute;

use self::host::Host;
pub use self::raw::Blk;
use self::volume::Volume;

/// The work on one request. Its result is the request's last command, which needs no more work on the layers.
type Task = Pin<Box<dyn Future<Output = Command>>>;

/// The virtio-blk service, for a raw disk or an image with layers.
pub struct Storage {
    page: &'static DiskPage,
    blk: Blk,
    settings: DiskSettings,
    volume: Option<Rc<Volume>>,
    /// The tasks that wait for an outcome, indexed by their request's slot.
    tasks: Vec<Option<Task>>,
}

impl Storage {
    pub fn new(page: &'static DiskPage) -> Self {
        let (blk, settings) = Default::default();
        Self { page, blk, settings, volume: None, tasks: Vec::new() }
    }

    /// Passes a command on. A flush first has the pending table entries written.
    fn commit_before_flush(&mut self, command: Command) -> Command {
        match &self.volume {
            Some(volume)
                if command.call.op == Op::Flush as u8 && volume.may_have_pending_entries() =>
            {
                let host = Rc::clone(&volume.host);
                let task = Box::pin(Rc::clone(volume).prepare_flush(command));
                self.advance(&host, command.call.request, task)
            }
            _ => command,
        }
    }

    fn advance(&mut self, host: &Host, request: u64, mut task: Task) -> Command {
        match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(command) => command,
            Poll::Pending => {
                let slot = slot_of(request);
                if self.tasks.len() <= slot {
                    self.tasks.resize_with(slot + 1, || None);
                }
                self.tasks[slot] = Some(task);
                Command { call: Call { request, ..host.pending() }, ..Command::default() }
            }
        }
    }
}

impl Service for Storage {
    fn configure(&mut self, settings: Settings) {
        self.blk.configure(settings);
        self.settings = transmute!(settings);
        self.tasks.clear();
        self.volume = (self.settings.layers > 0)
            .then(|| Rc::new(Volume::new(Rc::new(Host::new(self.page)), &self.settings)));
    }

    fn request(&mut self, request: &Request) -> Command {
        let Some(volume) = self.volume.clone() else { return self.blk.request(request) };
        let host = Rc::clone(&volume.host);
        let task: Task = if request.port == FLATTEN_PORT {
            let [offset, ..]: [u64; 4] = transmute!(request.head);
            Box::pin(volume.flatten(request.id, offset))
        } else if self.settings.kind == ImageJobKind::Serve as u8 {
            let command = self.blk.request(request);
            match Op::from_repr(command.call.op) {
                Some(op @ (Op::Read | Op::Write | Op::Punch | Op::Zero)) => {
                    Box::pin(volume.serve(op, command))
                }
                _ => return self.commit_before_flush(command),
            }
        } else {
            Box::pin(image_job::run(Rc::clone(&host), self.settings, request.id))
        };
        self.advance(&host, request.id, task)
    }

    fn outcome(&mut self, call: Call, result: Result<(), HostError>) -> Command {
        let task = self.tasks.get_mut(slot_of(call.request)).and_then(Option::take);
        match task.zip(self.volume.clone()) {
            Some((task, volume)) => {
                volume.host.conclude(result.map(|()| call.offset));
                self.advance(&volume.host, call.request, task)
            }
            None => {
                let command = self.blk.outcome(call, result);
                self.commit_before_flush(command)
            }
        }
    }
}
