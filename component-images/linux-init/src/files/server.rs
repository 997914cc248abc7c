//! The init's FUSE client of the engine. It sends one request at a time. Node ids and handles here are the engine's,
//! not the tenant's.

use std::mem::offset_of;

use bulkhead_fuse::{
    Attr, AttrOut, EntryOut, InHeader, Init, MAJOR, OLDEST_MINOR, Opcode, OutHeader, ROOT, SetAttr,
    option, valid,
};
use bulkhead_host::describe;
use bulkhead_linux_abi::queue::{HEADER_BYTES, ProtocolViolation, Shape};
use bulkhead_linux_abi::window::Death;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::bytes::get;
use crate::frontend::DaemonQueue;
use crate::link::Link;

/// Room enough for any reply, except one with a file's data, a listing or an extended attribute's value.
pub const USUAL_ROOM: usize = 4096;
/// The FUSE features that a tenant may negotiate. The others would keep completed writes in the
/// tenant, or make state that the journal has no record for.
pub const FEATURES: u32 = (option::ASYNC_READ
    | option::BIG_WRITES
    | option::AUTO_INVAL_DATA
    | option::ASYNC_DIO
    | option::PARALLEL_DIROPS
    | option::MAX_PAGES) as u32;
/// The session that the init opens for itself, until a tenant mounts.
const OWN_INIT: Init =
    Init { major: MAJOR, minor: OLDEST_MINOR, max_readahead: 1 << 20, flags: FEATURES };

/// The daemon, as a FUSE server.
pub struct Server {
    pub link: Link,
    pub session: DaemonQueue,
}

impl Server {
    /// Sends a request, and returns the body of the reply, which may have `room` bytes.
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
        let parts = self.session.queue.parts(slot);
        let area = self.session.queue.area().clone();
        self.session.queue.set_header(slot, first);
        area.slice(parts.readable).copy_from(rest);
        let written = self
            .session
            .perform(slot)
            .unwrap_or_else(|error| self.link.die(Death::Crashed, &describe(&error)));
        let mut reply = vec![0; written as usize];
        area.slice(parts.writable).copy_to(&mut reply);
        self.session.queue.free(slot);
        match get::<OutHeader>(&reply, 0).map(|header| header.error) {
            Err(_) if header.opcode == Opcode::Forget as u32 => Ok(reply),
            Ok(0) => Ok(reply.split_off(size_of::<OutHeader>())),
            Ok(error @ -4095..0) => Err(Errno::from_raw_os_error(-error)),
            _ => self.link.die(Death::Crashed, &ProtocolViolation::Status.to_string()),
        }
    }

    /// Sends a request of the init's own, as root.
    pub fn ask_own(&mut self, op: Opcode, node: u64, body: &[&[u8]]) -> Result<Vec<u8>, Errno> {
        self.ask(
            InHeader { opcode: op as u32, node, unique: 1, ..InHeader::default() },
            &body.concat(),
            USUAL_ROOM,
        )
    }

    /// Starts a new session: the daemon forgets all nodes and handles, and opens its root again.
    pub fn begin(&mut self) -> Result<(), Errno> {
        self.ask_own(Opcode::Init, 0, &[OWN_INIT.as_bytes()]).map(drop)
    }

    /// Looks a name up. The engine keeps the node until [`Self::forget`] is called.
    pub fn look_up(&mut self, parent: u64, name: &[u8]) -> Result<EntryOut, Errno> {
        get(&self.ask_own(Opcode::Lookup, parent, &[name, &[0]])?, 0)
    }

    pub fn forget(&mut self, node: u64, count: u64) {
        if node != ROOT {
            let _ = self.ask_own(Opcode::Forget, node, &[count.as_bytes()]);
        }
    }

    pub fn attributes(&mut self, node: u64) -> Result<Attr, Errno> {
        get(&self.ask_own(Opcode::GetAttr, node, &[&[0; 16]])?, offset_of!(AttrOut, attr))
    }

    pub fn set_mode(&mut self, node: u64, mode: u32) -> Result<(), Errno> {
        let body = SetAttr { valid: valid::MODE, mode, ..SetAttr::default() };
        self.ask_own(Opcode::SetAttr, node, &[body.as_bytes()]).map(drop)
    }

    /// Opens a node, without creating or truncating it. Returns the whole reply, which begins with the handle.
    pub fn open(&mut self, node: u64, flags: u32, is_directory: bool) -> Result<Vec<u8>, Errno> {
        let flags = flags & !(libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC) as u32;
        self.ask_own(
            if is_directory { Opcode::OpenDir } else { Opcode::Open },
            node,
            &[[flags, 0].as_bytes()],
        )
    }

    pub fn release(&mut self, node: u64, handle: u64, is_directory: bool) {
        let _ = self.ask_own(
            if is_directory { Opcode::ReleaseDir } else { Opcode::Release },
            node,
            &[[handle, 0, 0].as_bytes()],
        );
    }
}
