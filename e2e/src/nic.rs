//! A virtio-net driver over the `vhost` crate's frontend, for any vhost-user-net backend.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, Sharing};
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserProtocolFeatures};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_net::*;
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vmm_sys_util::poll::PollContext;
use zerocopy::IntoBytes;

use crate::TIMEOUT;
use crate::migration::{LOG_ALL, Replica};
use crate::tenant::{Descriptor, NEXT, WRITE};

pub const RING_SIZE: u16 = 256;

/// The features of a plain device: virtio 1, and vhost-user's `PROTOCOL_FEATURES`.
pub const PLAIN: u64 = 1 << 32 | 1 << 30;
pub const LEGACY: u64 = 1 << 30;
pub const EVENT_INDEX: u64 = 1 << 29;
pub const MERGEABLE: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF;
pub const CHECKSUMS: u64 = 1 << VIRTIO_NET_F_CSUM | 1 << VIRTIO_NET_F_GUEST_CSUM;
/// The features that Linux's driver negotiates.
pub const FULL: u64 = PLAIN | EVENT_INDEX | MERGEABLE | CHECKSUMS | SEGMENTATION;
const SEGMENTATION: u64 = 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6;

const AVAILABLE: usize = 0x1000;
const USED: usize = 0x2000;
const BUFFERS: usize = 0x3000;
const FRONTEND_BASE: u64 = 0x7f00_0000_0000;
/// Not a power of two, so that the buffers do not all share their cache lines.
const RECEIVE_BYTES: usize = 2112;

/// The virtio-net header of a frame.
pub type Header = [u8; 10];

/// A frame that the backend has delivered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Received {
    pub pair: usize,
    pub header: Header,
    pub frame: Vec<u8>,
}

struct Ring {
    start: usize,
    buffer_bytes: usize,
    kick: EventFd,
    call: EventFd,
    available: u16,
    published: u16,
    used: u16,
}

/// A connected network device.
pub struct Nic {
    pub frontend: Frontend,
    memory: MmapRegion,
    file: Fd,
    features: u64,
    /// Each pair's receive ring, and then its send ring.
    rings: Vec<Ring>,
    interrupts: PollContext<u8>,
    /// For each pair, the send buffers that the backend does not have.
    free: Vec<Vec<u16>>,
}

impl Nic {
    pub fn connect(socket: &Path, features: u64) -> Self {
        Self::connect_with(socket, features, 1, 72 << 10)
    }

    pub fn connect_with(socket: &Path, features: u64, pairs: usize, longest_frame: usize) -> Self {
        let (interrupts, mut end) = (PollContext::new().unwrap(), 0usize);
        let ring = |buffer_bytes: usize| {
            let [kick, call] =
                [(); 2].map(|()| EventFd::new(EFD_NONBLOCK | libc::EFD_CLOEXEC).unwrap());
            interrupts.add(&call, 0).unwrap();
            let start = end;
            end = (start + BUFFERS + buffer_bytes * usize::from(RING_SIZE)).next_multiple_of(4096);
            Ring { start, buffer_bytes, kick, call, available: 0, published: 0, used: 0 }
        };
        let rings =
            [RECEIVE_BYTES, longest_frame + 64].repeat(pairs).into_iter().map(ring).collect();
        let file = memory::anonymous_file("nic", end).unwrap();
        let mut nic = Self {
            frontend: Frontend::connect(socket, 64).unwrap(),
            memory: memory::map(&file, 0, end, Sharing::Shared).unwrap(),
            file,
            features,
            rings,
            interrupts,
            free: vec![(0..RING_SIZE).collect(); pairs],
        };
        for ring in (0..2 * pairs).step_by(2) {
            for head in 0..RING_SIZE {
                nic.describe(ring, head, nic.buffer(ring, head) as u64, RECEIVE_BYTES, WRITE);
                nic.offer(ring, head);
            }
            nic.publish(ring);
        }
        nic.negotiate().unwrap();
        nic
    }

    /// Connects again, and resumes each ring from its used index, as QEMU does.
    pub fn reconnect(&mut self, socket: &Path) -> vhost::Result<()> {
        let stream =
            std::os::unix::net::UnixStream::connect(socket).map_err(vhost::Error::IOError)?;
        self.frontend = Frontend::from_stream(stream, 64);
        self.negotiate()
    }

    fn negotiate(&mut self) -> vhost::Result<()> {
        self.frontend.set_owner()?;
        assert_eq!(self.features & !self.frontend.get_features()?, 0);
        let logs = self.frontend.get_protocol_features()? & VhostUserProtocolFeatures::LOG_SHMFD;
        self.frontend.set_protocol_features(
            VhostUserProtocolFeatures::MQ | VhostUserProtocolFeatures::REPLY_ACK | logs,
        )?;
        self.frontend.set_features(self.features)?;
        self.frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        self.frontend.set_mem_table(&[VhostUserMemoryRegionInfo {
            guest_phys_addr: 0,
            memory_size: self.memory.size() as u64,
            userspace_addr: FRONTEND_BASE,
            mmap_offset: 0,
            mmap_handle: self.file.as_raw_fd(),
        }])?;
        for (index, ring) in self.rings.iter().enumerate() {
            self.frontend.set_vring_num(index, RING_SIZE)?;
            self.frontend.set_vring_base(index, self.load(index, USED + 2))?;
            self.frontend.set_vring_addr(index, &self.addresses(ring))?;
            self.frontend.set_vring_call(index, &ring.call)?;
            self.frontend.set_vring_kick(index, &ring.kick)?;
            self.frontend.set_vring_enable(index, true)?;
        }
        Ok(())
    }

    fn addresses(&self, ring: &Ring) -> VringConfigData {
        let start = FRONTEND_BASE + ring.start as u64;
        let is_logged = self.features & LOG_ALL != 0;
        VringConfigData {
            queue_max_size: RING_SIZE,
            queue_size: RING_SIZE,
            desc_table_addr: start,
            avail_ring_addr: start + AVAILABLE as u64,
            used_ring_addr: start + USED as u64,
            flags: is_logged.into(),
            log_addr: is_logged.then_some((ring.start + USED) as u64),
        }
    }

    /// Has the backend log its writes, and copies the memory.
    pub fn begin_migration(&mut self) -> Replica {
        let replica = Replica::begin(&self.frontend, &self.file);
        self.features |= LOG_ALL;
        self.frontend.set_features(self.features).unwrap();
        for (index, ring) in self.rings.iter().enumerate() {
            self.frontend.set_vring_addr(index, &self.addresses(ring)).unwrap();
        }
        replica
    }

    pub fn is_connected(&self) -> bool {
        self.frontend.get_features().is_ok()
    }

    /// Makes a write to the first receive ring's call descriptor block for ever.
    pub fn jam_interrupts(&self) {
        crate::tenant::jam(&self.rings[0].call);
    }

    fn ram(&self) -> VolatileSlice<'_> {
        self.memory.as_volatile_slice()
    }

    fn load(&self, ring: usize, offset: usize) -> u16 {
        self.ram().load(self.rings[ring].start + offset, Acquire).unwrap()
    }

    fn store(&self, ring: usize, offset: usize, value: u16) {
        self.ram().store(value, self.rings[ring].start + offset, Release).unwrap();
    }

    fn buffer(&self, ring: usize, head: u16) -> usize {
        self.rings[ring].start + BUFFERS + usize::from(head) * self.rings[ring].buffer_bytes
    }

    fn header_bytes(&self) -> usize {
        if self.features & (1 << 32 | MERGEABLE) == 0 { 10 } else { 12 }
    }

    pub fn describe(&self, ring: usize, head: u16, address: u64, len: usize, flags: u16) {
        let descriptor = Descriptor { address, len: len as u32, flags, next: 0 };
        self.poke(self.rings[ring].start + usize::from(head) * 16, descriptor.as_bytes());
    }

    pub fn make_endless(&self, ring: usize, head: u16) {
        self.poke(self.rings[ring].start + usize::from(head) * 16 + 12, [NEXT, head].as_bytes());
    }

    pub fn poke(&self, address: usize, bytes: &[u8]) {
        self.ram().subslice(address, bytes.len()).unwrap().copy_from(bytes);
    }

    fn offer(&mut self, ring: usize, head: u16) {
        let position = self.rings[ring].available;
        self.store(ring, AVAILABLE + 4 + 2 * usize::from(position % RING_SIZE), head);
        self.rings[ring].available = position.wrapping_add(1);
    }

    /// Makes the offered buffers visible to the backend, and kicks it only if it has asked for a kick.
    fn publish(&mut self, ring: usize) {
        let new = self.rings[ring].available;
        let old = std::mem::replace(&mut self.rings[ring].published, new);
        if old == new {
            return;
        }
        self.store(ring, AVAILABLE + 2, new);
        fence(SeqCst);
        let is_wanted = match self.features & EVENT_INDEX {
            0 => self.load(ring, USED) == 0,
            _ => {
                self.load(ring, USED + 4 + 8 * usize::from(RING_SIZE)).wrapping_sub(old)
                    < new.wrapping_sub(old)
            }
        };
        if is_wanted {
            self.rings[ring].kick.write(1).unwrap();
        }
    }

    pub fn uncollected(&self, ring: usize) -> u16 {
        self.load(ring, USED + 2).wrapping_sub(self.rings[ring].used)
    }

    fn collect(&mut self, ring: usize) -> (u16, usize) {
        let position = self.rings[ring].used;
        let entry = USED + 4 + 8 * usize::from(position % RING_SIZE);
        self.rings[ring].used = position.wrapping_add(1);
        let len: u32 = self.ram().load(self.rings[ring].start + entry + 4, Relaxed).unwrap();
        (self.load(ring, entry), len as usize)
    }

    /// How many more frames the pair's ring can take.
    pub fn room(&mut self, pair: usize) -> usize {
        for _ in 0..self.uncollected(2 * pair + 1) {
            let (head, _) = self.collect(2 * pair + 1);
            assert!(self.free[pair].len() < RING_SIZE.into(), "a frame was completed twice");
            self.free[pair].push(head);
        }
        self.free[pair].len()
    }

    /// Puts a frame in the pair's send ring, which must have room. The frame is sent by the next `flush`. Returns the
    /// descriptor's head and the frame's address.
    pub fn stage(&mut self, pair: usize, header: Header, frame: &[u8]) -> (u16, usize) {
        let (ring, head) = (2 * pair + 1, self.free[pair].pop().unwrap());
        let (at, header_bytes) = (self.buffer(ring, head), self.header_bytes());
        self.poke(at, &header);
        self.poke(at + header_bytes, frame);
        self.describe(ring, head, at as u64, header_bytes + frame.len(), 0);
        self.offer(ring, head);
        (head, at + header_bytes)
    }

    pub fn flush(&mut self) {
        (0..self.rings.len()).for_each(|ring| self.publish(ring));
    }

    #[track_caller]
    pub fn send_on(&mut self, pair: usize, header: Header, frame: &[u8]) {
        while self.room(pair) == 0 {
            assert!(self.sleep(&[2 * pair + 1], TIMEOUT), "the send ring stays full");
        }
        self.stage(pair, header, frame);
        self.flush();
    }

    #[track_caller]
    pub fn send(&mut self, frame: &[u8]) {
        self.send_on(0, Header::default(), frame);
    }

    /// Waits until the backend has dealt with all that was sent.
    #[track_caller]
    pub fn settle(&mut self) {
        for pair in 0..self.free.len() {
            while self.room(pair) < RING_SIZE.into() {
                assert!(self.sleep(&[2 * pair + 1], TIMEOUT), "a frame is never completed");
            }
        }
    }

    /// Waits for a completion on any of the rings, and returns whether one came in time.
    pub fn sleep(&self, rings: &[usize], timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        loop {
            for &ring in rings {
                self.store(ring, AVAILABLE + 4 + 2 * usize::from(RING_SIZE), self.rings[ring].used);
            }
            fence(SeqCst);
            if rings.iter().any(|&ring| self.uncollected(ring) > 0) {
                return true;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            // The wait drops any fraction of a millisecond.
            let left = left + Duration::from_micros(999);
            if self.interrupts.wait_timeout(left).unwrap().iter().next().is_none() {
                return false;
            }
            self.rings.iter().for_each(|ring| _ = ring.call.read());
        }
    }

    /// Hands back the first pair's received buffers unread, and counts them.
    pub fn discard_received(&mut self) -> u64 {
        let count = self.uncollected(0);
        for _ in 0..count {
            let (head, _) = self.collect(0);
            self.offer(0, head);
        }
        self.publish(0);
        count.into()
    }

    pub fn try_receive(&mut self) -> Option<Received> {
        let ring = (0..self.rings.len()).step_by(2).find(|&ring| self.uncollected(ring) > 0)?;
        let (mut bytes, mut buffers) = (Vec::new(), 1);
        while buffers > 0 {
            assert!(self.uncollected(ring) > 0, "a frame was published in part");
            let ((head, len), start) = (self.collect(ring), bytes.len());
            bytes.resize(start + len, 0);
            self.ram().read_slice(&mut bytes[start..], self.buffer(ring, head)).unwrap();
            if start == 0 && self.features & MERGEABLE != 0 {
                buffers = u16::from_le_bytes([bytes[10], bytes[11]]);
            }
            self.offer(ring, head);
            buffers -= 1;
        }
        self.publish(ring);
        let frame = bytes.split_off(self.header_bytes());
        Some(Received { pair: ring / 2, header: *bytes.first_chunk().unwrap(), frame })
    }

    /// Returns the next frame. Until one arrives, this sleeps for an interrupt, as a driver does.
    #[track_caller]
    pub fn receive(&mut self) -> Received {
        assert!(
            self.sleep(&Vec::from_iter((0..self.rings.len()).step_by(2)), TIMEOUT),
            "no frame came"
        );
        self.try_receive().unwrap()
    }
}
