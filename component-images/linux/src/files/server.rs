//! Asking the daemon, one request at a time. Every number here is the daemon's.

use bulkhead_host::describe;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::wire::{self, Attributes, Entry, InHeader, Op, OutHeader};
use crate::frontend::Session;
use crate::link::Link;
use crate::queue::{HEADER_BYTES, ProtocolViolation, Shape};
use crate::window::Death;

/// Enough for any reply but data, a listing or an attribute's value.
pub const USUAL_ROOM: usize = 4096;
/// FUSE 7.31, and how much a mount may read ahead.
const OWN_INIT: [u32; 4] = [7, 31, 1 << 20, wire::FEATURES];

pub struct Server {
    pub link: Link,
    pub session: Session,
}

impl Server {
    /// `room` is for what follows the reply's header.
    pub fn ask(&mut self, header: InHeader, body: &[u8], room: usize) -> Result<Vec<u8>, Errno> {
        let request = [
            InHeader { len: (size_of::<InHeader>() + body.len()) as u32, ..header }.as_bytes(),
            body,
        ]
        .concat();
        let (first, rest) = request.split_at(HEADER_BYTES);
        let shape = Shape {
            readable: rest.len() as u32,
            writable: (size_of::<OutHeader>() + room) as u32,
            has_status: false,
        };
        let slot = self.session.queue.reserve(shape).ok_or(Errno::NOMEM)?;
        let (parts, area) = (self.session.queue.parts(slot), self.session.queue.area().clone());
        self.session.queue.set_header(slot, first);
        area.slice(parts.readable).copy_from(rest);
        let written = self
            .session
            .perform(slot)
            .unwrap_or_else(|error| self.link.die(Death::Crashed, &describe(&error)));
        let mut reply = vec![0; written as usize];
        area.slice(parts.writable).copy_to(&mut reply);
        self.session.queue.free(slot);
        match wire::get::<OutHeader>(&reply, 0).map(|header| header.error) {
            Err(_) if header.op == Op::Forget as u32 => Ok(reply),
            Ok(0) => Ok(reply.split_off(size_of::<OutHeader>())),
            Ok(error @ -4095..0) => Err(Errno::from_raw_os_error(-error)),
            _ => self.link.die(Death::Crashed, &ProtocolViolation::Status.to_string()),
        }
    }

    /// For the init's own ends, as root.
    pub fn ask_own(&mut self, op: Op, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, Errno> {
        self.ask(
            InHeader { op: op as u32, node, unique: 1, ..InHeader::default() },
            &body.concat(),
            USUAL_ROOM,
        )
    }

    /// The daemon forgets all that it knew, and opens its root again.
    pub fn begin(&mut self) -> Result<(), Errno> {
        self.ask_own(Op::Init, 0, &[OWN_INIT.as_bytes()]).map(drop)
    }

    /// The daemon keeps the node until it is told to forget it.
    pub fn look_up(&mut self, parent: u64, name: &[u8]) -> Result<Entry, Errno> {
        wire::get(&self.ask_own(Op::Lookup, parent, &[name, &[0]])?, 0)
    }

    pub fn forget(&mut self, node: u64, count: u64) {
        if node != wire::ROOT {
            let _ = self.ask_own(Op::Forget, node, &[count.as_bytes()]);
        }
    }

    pub fn attributes(&mut self, node: u64) -> Result<Attributes, Errno> {
        wire::get(&self.ask_own(Op::Getattr, node, &[&[0; 16]])?, wire::ATTRIBUTES_AT)
    }

    pub fn set_mode(&mut self, node: u64, mode: u32) -> Result<(), Errno> {
        let mut body = [0; wire::SETATTR_BYTES];
        wire::put(&mut body, 0, wire::SETATTR_HAS_MODE).and(wire::put(
            &mut body,
            wire::SETATTR_MODE_AT,
            mode,
        ))?;
        self.ask_own(Op::Setattr, node, &[&body]).map(drop)
    }

    /// Returns the whole reply, which begins with the handle.
    pub fn open(&mut self, node: u64, flags: u32, is_directory: bool) -> Result<Vec<u8>, Errno> {
        let flags = flags & !(libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC) as u32;
        self.ask_own(
            if is_directory { Op::Opendir } else { Op::Open },
            node,
            &[[flags, 0].as_bytes()],
        )
    }

    pub fn release(&mut self, node: u64, handle: u64, is_directory: bool) {
        let _ = self.ask_own(
            if is_directory { Op::Releasedir } else { Op::Release },
            node,
            &[[handle, 0, 0].as_bytes()],
        );
    }
}
