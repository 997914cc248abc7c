//! A tap device as a port.
//!
//! Frames are read straight into memory that outlives the tender, and stay there until they have
//! been forwarded, as a tenant's stay in its ring.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_abi::net::{HEADER_BYTES, SCRATCH_IN_BYTES};
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES};
use bulkhead_host::process::await_readable;
use bulkhead_host::tap::{LastRead, Writer};
use bulkhead_recovery::Failpoint;
use bulkhead_recovery::forwarding::{Attempt, DeliveryStep};
use bulkhead_recovery::slots::{self, Filled, Medium, Slots};
use vm_memory::{Bytes, ReadVolatile, VolatileMemoryError, VolatileSlice};

use super::frame::{Delivery, Frame};
use super::state::SwitchPortRef;
use crate::shared::state::PortStateRef;
use crate::vhost_user::poller::{Poller, Source, Watch};
use crate::vhost_user::{Chain, Direction, PortError, Span, Taken, TenantMemory};

const SLOTS: u32 = 32;
const SLOT_BYTES: u32 = SCRATCH_IN_BYTES as u32;
/// The size of a tap's memory: a page for the words that track the slots, and then the slots, of one frame
/// each.
const FILE_BYTES: u32 = PAGE_BYTES as u32 + SLOTS * SLOT_BYTES;

/// Where `MARK` is written in a slot before a read, so that a successor can tell whether a frame has
/// overwritten it. This is the first byte of the source address. A real frame with that value there has a
/// multicast source, and would be discarded anyway.
const MARK_AT: usize = HEADER_BYTES + 6;
const MARK: u8 = 0xff;

/// A tap device, and the tender's position in the frames that were read from it.
pub struct Tap {
    device: TapDevice,
    slots: Slots,
    writer: Rc<Writer>,
}

/// The device, and the memory that its frames are read into.
struct TapDevice {
    watch: Watch,
    memory: Rc<TenantMemory>,
    state: PortStateRef,
    may_be_readable: Cell<bool>,
}

impl Tap {
    pub fn create_memory() -> io::Result<Fd> {
        memory::anonymous_file("bulkhead-tap", FILE_BYTES as usize)
    }

    pub fn adopt(
        tap: &Fd,
        memory: Fd,
        state: PortStateRef,
        poller: &Poller,
        last_read: &mut LastRead,
        writer: Rc<Writer>,
    ) -> Result<Self, PortError> {
        let device = TapDevice {
            watch: poller.watch(tap, Source::Port(state.number))?,
            memory: Rc::new(TenantMemory::of_file(memory, FILE_BYTES.into())?),
            state,
            may_be_readable: Cell::new(true),
        };
        device.state.connected.set(true);
        let slots = Slots::resume(&device, || last_read.len_of(tap).unwrap_or(0));
        Ok(Self { device, slots, writer })
    }

    pub fn mark_readable(&mut self) {
        self.device.may_be_readable.set(true);
    }

    /// Whether the device may have a frame, and a slot is free for it. It makes no system call.
    pub fn may_be_readable(&self) -> bool {
        self.device.may_be_readable.get() && slots::has_room(&self.device)
    }

    /// Whether a frame waits in the kernel.
    pub fn is_readable(&self) -> bool {
        self.device.may_be_readable.get()
            && await_readable(&[self.device.watch.fd().as_fd()], Some(Duration::ZERO))
    }

    pub fn inherited(&self) -> usize {
        self.slots.inherited(&self.device) as usize
    }

    /// The slot of the frame that is to be forwarded next.
    pub fn oldest(&self) -> Option<u16> {
        slots::oldest(&self.device).map(|slot| slot as u16)
    }

    /// Takes up to `limit` frames, of which at most `new` come from the device.
    pub fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        let device = &self.device;
        for popped in 0..limit {
            let may_read = popped < new && device.may_be_readable.get();
            let Some(Filled { slot, len }) = self.slots.take(device, may_read) else {
                return popped;
            };
            let chain =
                Chain::of(&device.memory, Direction::Readable, device.slot(slot).part(0, len));
            accept(Taken { queue: 0, head: slot as u16, chain });
        }
        limit
    }

    /// Frees the slot of the oldest frame, which has been forwarded or dropped.
    pub fn release(&self) {
        slots::release(&self.device);
    }

    pub fn receive(&self, frame: &Frame, step: DeliveryStep, switch: &SwitchPortRef) -> Delivery {
        let mut header = frame.header;
        let parts = [header.as_mut_slice().into()].into_iter().chain(frame.parts.iter().copied());
        switch.announce(Attempt::ToTap(step));
        let written = self.writer.write(self.device.watch.fd(), parts, switch.write_receipt());
        match written.map_err(|error| error.raw_os_error()) {
            Ok(()) => Delivery::Done,
            Err(Some(libc::EIO | libc::EBADFD)) => Delivery::Down,
            Err(Some(libc::EAGAIN | libc::ENOMEM | libc::ENOBUFS)) => Delivery::NoRoom,
            Err(_) => Delivery::Unfit,
        }
    }
}

impl TapDevice {
    fn span(&self, offset: u32, len: u32) -> Span {
        self.memory.guest_span(offset.into(), len).expect("the file is mapped")
    }

    fn slot(&self, slot: u32) -> Span {
        self.span(PAGE_BYTES as u32 + slot * SLOT_BYTES, SLOT_BYTES)
    }

    fn slot_bytes(&self, slot: u32) -> VolatileSlice<'_> {
        self.memory.slice(self.slot(slot))
    }

    fn word(&self, word: u32) -> VolatileSlice<'_> {
        self.memory.slice(self.span(word * 4, 4))
    }
}

impl Medium for TapDevice {
    const SLOTS: u32 = SLOTS;

    fn load(&self, word: u32) -> u32 {
        self.word(word).load(0, SeqCst).expect("the word is aligned")
    }

    fn store(&self, word: u32, value: u32) {
        self.word(word).store(value, 0, SeqCst).expect("the word is aligned");
    }

    fn mark(&self, slot: u32) {
        self.slot_bytes(slot).store(MARK, MARK_AT, SeqCst).expect("a slot is that long");
    }

    fn is_marked(&self, slot: u32) -> bool {
        self.slot_bytes(slot).load::<u8>(MARK_AT, SeqCst).expect("a slot is that long") == MARK
    }

    fn read_into(&self, slot: u32) -> Option<u32> {
        let errno = match self.watch.fd().as_fd().read_volatile(&mut self.slot_bytes(slot)) {
            Ok(len) => return Some(len as u32),
            Err(VolatileMemoryError::IOError(error)) => error.raw_os_error(),
            Err(_) => None,
        };
        if errno == Some(libc::EBADFD) {
            self.state.connected.set(false);
            self.state.report_error(&io::Error::other("the tap device has been deleted"));
        }
        // After any other error there may be more frames.
        self.may_be_readable.set(!matches!(errno, None | Some(libc::EAGAIN | libc::EBADFD)));
        None
    }

    fn reached(&self, failpoint: Failpoint) {
        self.state.shared.pass(failpoint);
    }
}
