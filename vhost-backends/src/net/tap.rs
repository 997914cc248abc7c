//! A tap device as a port.
//!
//! Frames are read straight into memory that outlives the tender, and stay there until they have
//! been forwarded, as a tenant's stay in its ring.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::SCRATCH_IN_BYTES;
use bulkhead_host::memory::{self, PAGE_BYTES};
use bulkhead_host::parcel::Fd;
use bulkhead_host::tap::{self, LastRead};
use bulkhead_recovery::Failpoint;
use vm_memory::{Bytes, ReadVolatile, VolatileMemoryError, VolatileSlice};

use super::{Delivery, Frame};
use crate::board::Seat;
use crate::poller::{Poller, Source, Watch};
use crate::port::{Chain, PortError, Span, Taken, TenantMemory};

const SLOTS: u32 = 32;
const SLOT_BYTES: u32 = SCRATCH_IN_BYTES as u32;
const FILE_BYTES: u32 = PAGE_BYTES as u32 + SLOTS * SLOT_BYTES;

// The words of the first page. The first three count frames.
const READ: u32 = 0;
const RELEASED: u32 = 1;
/// One more than `READ` once the next slot has been marked.
const AWAITED: u32 = 2;
const LENGTHS: u32 = 3;

/// No header begins with these flags, so a slot that has lost them holds a frame.
const EMPTY: u8 = 0xff;

pub struct Tap {
    device: Watch,
    memory: Rc<TenantMemory>,
    seat: Seat,
    /// Counts the frames that this tender has been handed.
    taken: u32,
    has_news: bool,
}

impl Tap {
    pub fn create_memory() -> io::Result<Fd> {
        memory::anonymous_file("bulkhead-tap", FILE_BYTES as usize)
    }

    pub fn adopt(
        device: &Fd,
        memory: Fd,
        seat: Seat,
        poller: &Poller,
        last_read: &mut LastRead,
    ) -> Result<Self, PortError> {
        let mut tap = Self {
            device: poller.watch(device, Source::Port(seat.number))?,
            memory: Rc::new(TenantMemory::of_file(memory, FILE_BYTES.into())?),
            seat,
            taken: 0,
            has_news: true,
        };
        tap.taken = tap.load(RELEASED);
        tap.seat.connected.set(true);
        let read = tap.load(READ);
        if tap.load(AWAITED) == read.wrapping_add(1)
            && tap.slot_bytes(read).load::<u8>(0, SeqCst).is_ok_and(|flags| flags != EMPTY)
        {
            tap.note_read(last_read.len_of(device).unwrap_or(0));
        }
        Ok(tap)
    }

    pub fn hear_news(&mut self) {
        self.has_news = true;
    }

    pub fn has_news(&self) -> bool {
        self.has_news && self.load(READ).wrapping_sub(self.load(RELEASED)) < SLOTS
    }

    pub fn inherited(&self) -> usize {
        self.load(READ).wrapping_sub(self.taken) as usize
    }

    /// Takes up to `limit` frames, of which at most `new` come from the device.
    pub fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        let mut popped = 0;
        while popped < limit && (self.inherited() > 0 || (popped < new && self.read())) {
            let span = self.slot(self.taken).part(0, self.load(LENGTHS + self.taken % SLOTS));
            let head = (self.taken % SLOTS) as u16;
            accept(Taken {
                queue: 0,
                head,
                chain: Chain::of(&self.memory, crate::port::Direction::Readable, span),
            });
            (self.taken, popped) = (self.taken.wrapping_add(1), popped + 1);
        }
        popped
    }

    fn read(&mut self) -> bool {
        if !self.has_news() {
            return false;
        }
        let read = self.load(READ);
        self.slot_bytes(read).store(EMPTY, 0, SeqCst).expect("a slot has a byte");
        self.store(AWAITED, read.wrapping_add(1));
        let result = self.device.fd().as_fd().read_volatile(&mut self.slot_bytes(read));
        match &result {
            Ok(len) => {
                self.seat.board.pass(Failpoint::FrameRead);
                self.note_read(*len as u32);
            }
            Err(VolatileMemoryError::IOError(error))
                if error.raw_os_error() == Some(libc::EBADFD) =>
            {
                self.seat.connected.set(false);
                self.seat.report_error(&PortError::TapDeleted);
                self.has_news = false;
            }
            Err(VolatileMemoryError::IOError(error)) => {
                self.has_news = error.kind() != io::ErrorKind::WouldBlock;
            }
            Err(_) => self.has_news = false,
        }
        result.is_ok()
    }

    fn note_read(&self, len: u32) {
        let read = self.load(READ);
        self.store(LENGTHS + read % SLOTS, len);
        self.store(READ, read.wrapping_add(1));
    }

    /// The oldest frame has been dealt with.
    pub fn release(&self) {
        self.store(RELEASED, self.load(RELEASED).wrapping_add(1));
    }

    pub fn receive(&self, frame: &Frame) -> Delivery {
        let mut header = frame.full_header(1);
        let parts = [header.as_mut_slice().into()].into_iter().chain(frame.parts.iter().copied());
        match tap::write(self.device.fd(), parts).map_err(|error| error.raw_os_error()) {
            Ok(()) => Delivery::Done,
            Err(Some(libc::EIO | libc::EBADFD)) => Delivery::Down,
            Err(Some(libc::EAGAIN | libc::ENOMEM | libc::ENOBUFS)) => Delivery::NoRoom,
            Err(_) => Delivery::Unfit,
        }
    }

    fn span(&self, offset: u32, len: u32) -> Span {
        self.memory.guest_span(offset.into(), len).expect("the file is mapped")
    }

    fn slot(&self, frame: u32) -> Span {
        self.span(PAGE_BYTES as u32 + frame % SLOTS * SLOT_BYTES, SLOT_BYTES)
    }

    fn slot_bytes(&self, frame: u32) -> VolatileSlice<'_> {
        self.memory.slice(self.slot(frame))
    }

    fn load(&self, word: u32) -> u32 {
        self.memory.slice(self.span(word * 4, 4)).load(0, SeqCst).expect("the word is aligned")
    }

    fn store(&self, word: u32, value: u32) {
        self.memory
            .slice(self.span(word * 4, 4))
            .store(value, 0, SeqCst)
            .expect("the word is aligned");
    }
}
