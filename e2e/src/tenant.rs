//! A tenant that writes its own descriptors, well or badly, over the `vhost` crate's frontend.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, Sharing};
use bulkhead_host::process::await_readable;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use vhost::vhost_user::message::{
    VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight, VhostUserProtocolFeatures,
};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_OK, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_ring::{
    VIRTIO_RING_F_EVENT_IDX, VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE,
};
use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vmm_sys_util::poll::PollContext;
use zerocopy::{Immutable, IntoBytes};

use crate::migration::LOG_ALL;
use crate::{TIMEOUT, eventually};

pub const MEMORY_BYTES: u64 = 8 << 20;
pub const QUEUE_SIZE: u16 = 256;
pub const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub const WRITE: u16 = VRING_DESC_F_WRITE as u16;
pub const INDIRECT: u16 = VRING_DESC_F_INDIRECT as u16;

const AVAILABLE: usize = 0x1000;
const USED: usize = 0x2000;
/// Everything from here up is buffers.
pub const HEAP: u64 = 0x3000;
const FRONTEND_BASE: u64 = 0x7f00_0000_0000;
/// The address at which the tenant's two memory regions meet. It is not on a huge page's boundary.
pub const REGION_SEAM: u64 = 0x11_0000;

/// A descriptor of a split virtqueue.
#[derive(Debug, Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

/// How a request is laid over descriptors.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape {
    /// With a seed, the request is cut into descriptors at random places. Without one, the header, the payload and the
    /// status each get a descriptor.
    pub split: Option<u64>,
    pub indirect: bool,
}

/// A request in flight.
#[derive(Debug)]
pub struct Submitted {
    pub head: u16,
    writable: Vec<Descriptor>,
}

/// A connected tenant, with its memory and one queue.
pub struct Tenant {
    pub frontend: Frontend,
    pub socket: UnixStream,
    pub memory_file: Fd,
    memory: MmapRegion,
    pub features: u64,
    pub ledger: Option<(VhostUserInflight, File)>,
    kick: EventFd,
    pub call: EventFd,
    /// Watches `call`.
    interrupts: PollContext<u8>,
    next_descriptor: u16,
    pub next_buffer: u64,
    available: u16,
    used: u16,
}

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [kind.into(), sector].as_bytes().to_vec()
}

/// Makes a write to the eventfd block for ever.
pub fn jam(eventfd: &EventFd) {
    let _ = eventfd.read();
    eventfd.write(u64::MAX - 1).unwrap();
    let own = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    let copy = pidfd_getfd(own, eventfd.as_raw_fd(), PidfdGetfdFlags::empty()).unwrap();
    rustix::io::ioctl_fionbio(copy, false).unwrap();
}

impl Tenant {
    pub fn connect(socket: &Path) -> Self {
        Self::connect_with(socket, u64::MAX, MemfdFlags::empty())
    }

    /// Connects, and negotiates those of the offered features that are in `feature_mask`.
    pub fn connect_with(path: &Path, feature_mask: u64, memory_flags: MemfdFlags) -> Self {
        let memory_file =
            Fd::from(memfd_create("tenant", memory_flags | MemfdFlags::CLOEXEC).unwrap());
        memory_file.set_len(MEMORY_BYTES).unwrap();
        let socket = UnixStream::connect(path).unwrap();
        let mut tenant = Self {
            frontend: Frontend::from_stream(socket.try_clone().unwrap(), 64),
            socket,
            memory: memory::map(&memory_file, 0, MEMORY_BYTES as usize, Sharing::Shared).unwrap(),
            memory_file,
            features: feature_mask & !LOG_ALL,
            ledger: None,
            kick: EventFd::new(EFD_NONBLOCK | libc::EFD_CLOEXEC).unwrap(),
            call: EventFd::new(EFD_NONBLOCK | libc::EFD_CLOEXEC).unwrap(),
            interrupts: PollContext::new().unwrap(),
            next_descriptor: 0,
            next_buffer: HEAP,
            available: 0,
            used: 0,
        };
        tenant.interrupts.add(&tenant.call, 0).unwrap();
        tenant.negotiate(true).unwrap();
        tenant
    }

    pub fn reconnect(&mut self, path: &Path) -> vhost::Result<()> {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        self.socket = UnixStream::connect(path).unwrap();
        self.frontend = Frontend::from_stream(self.socket.try_clone().unwrap(), 64);
        self.negotiate(false)
    }

    /// Connects to another backend as a migration's destination does: as a new device, whose queue is not started yet.
    /// Returns the old connection, which stays open until it is dropped.
    pub fn move_to(&mut self, path: &Path) -> (Frontend, UnixStream) {
        let socket = UnixStream::connect(path).unwrap();
        let frontend = Frontend::from_stream(socket.try_clone().unwrap(), 64);
        let old = (
            std::mem::replace(&mut self.frontend, frontend),
            std::mem::replace(&mut self.socket, socket),
        );
        self.ledger = None;
        self.features &= !LOG_ALL;
        self.set_up(true).unwrap();
        old
    }

    /// Asks for the backend's writes to be logged, or for that to end.
    pub fn set_logging(&mut self, is_on: bool) {
        self.features = self.features & !LOG_ALL | if is_on { LOG_ALL } else { 0 };
        self.frontend.set_features(self.features).unwrap();
        self.frontend.set_vring_addr(0, &self.ring()).unwrap();
    }

    fn negotiate(&mut self, is_new_device: bool) -> vhost::Result<()> {
        self.set_up(is_new_device)?;
        self.start_queue()
    }

    fn set_up(&mut self, is_new_device: bool) -> vhost::Result<()> {
        self.frontend.set_owner()?;
        self.features &= self.frontend.get_features()?;
        self.frontend.set_features(self.features)?;
        let protocol = self.frontend.get_protocol_features()?;
        self.frontend.set_protocol_features(protocol)?;
        self.frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        // Like a VMM, read the config space for a new device, and not on a reconnect.
        if is_new_device && protocol.contains(VhostUserProtocolFeatures::CONFIG) {
            self.frontend.get_config(0, 8, VhostUserConfigFlags::empty(), &[0; 8])?;
        }
        if self.ledger.is_none() && protocol.contains(VhostUserProtocolFeatures::INFLIGHT_SHMFD) {
            self.ledger =
                Some(self.frontend.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, QUEUE_SIZE))?);
        }
        if let Some((layout, file)) = &self.ledger {
            self.frontend.set_inflight_fd(layout, file.as_raw_fd())?;
        }
        self.frontend.set_mem_table(&self.regions()).map(drop)
    }

    pub fn regions(&self) -> [VhostUserMemoryRegionInfo; 2] {
        [(0, REGION_SEAM), (REGION_SEAM, MEMORY_BYTES)].map(|(start, end)| {
            VhostUserMemoryRegionInfo {
                guest_phys_addr: start,
                memory_size: end - start,
                userspace_addr: FRONTEND_BASE + start,
                mmap_offset: start,
                mmap_handle: self.memory_file.as_raw_fd(),
            }
        })
    }

    fn ring(&self) -> VringConfigData {
        let is_logged = self.features & LOG_ALL != 0;
        VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: FRONTEND_BASE,
            avail_ring_addr: FRONTEND_BASE + AVAILABLE as u64,
            used_ring_addr: FRONTEND_BASE + USED as u64,
            flags: is_logged.into(),
            log_addr: is_logged.then_some(USED as u64),
        }
    }

    /// Starts the queue, with the available index as its base. Cloud Hypervisor does the same, although that base is
    /// wrong whenever requests are in flight.
    pub fn start_queue(&mut self) -> vhost::Result<()> {
        self.frontend.set_vring_num(0, QUEUE_SIZE)?;
        self.frontend.set_vring_addr(0, &self.ring())?;
        self.frontend.set_vring_base(0, self.available)?;
        self.frontend.set_vring_call(0, &self.call)?;
        self.frontend.set_vring_kick(0, &self.kick)?;
        self.frontend.set_vring_enable(0, true)
    }

    pub fn config(&mut self, offset: u32, len: u32) -> Vec<u8> {
        self.frontend
            .get_config(offset, len, VhostUserConfigFlags::empty(), &vec![0; len as usize])
            .unwrap()
            .1
    }

    fn ram(&self) -> VolatileSlice<'_> {
        self.memory.as_volatile_slice()
    }

    pub fn peek(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.ram().read_slice(&mut bytes, address as usize).unwrap();
        bytes
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.ram().write_slice(bytes, address as usize).unwrap();
    }

    /// A descriptor for a fresh buffer with this content. Buffers are reused once memory runs out.
    pub fn buffer(&mut self, content: &[u8], flags: u16, alignment: u64) -> Descriptor {
        let len = content.len() as u64;
        let address = Some(self.next_buffer.next_multiple_of(alignment))
            .filter(|address| address + len < MEMORY_BYTES);
        let address = address.unwrap_or(HEAP);
        self.next_buffer = address + len + 1;
        self.poke(address, content);
        Descriptor { address, len: len as u32, flags, next: 0 }
    }

    /// Links the descriptors in the queue's table, and returns the head.
    pub fn link(&mut self, chain: &[Descriptor]) -> u16 {
        let head = if usize::from(self.next_descriptor) + chain.len() > QUEUE_SIZE.into() {
            0
        } else {
            self.next_descriptor
        };
        self.next_descriptor = head + chain.len() as u16;
        self.poke(u64::from(head) * 16, linked(chain, head).as_bytes());
        head
    }

    pub fn offer(&mut self, head: u16) {
        self.ram()
            .store(head, AVAILABLE + 4 + 2 * usize::from(self.available % QUEUE_SIZE), SeqCst)
            .unwrap();
        self.advance_available(1);
    }

    /// Advances the available index by `count`, and kicks the device only if it has asked for a kick.
    pub fn advance_available(&mut self, count: u16) {
        let old = self.available;
        self.available = old.wrapping_add(count);
        self.ram().store(self.available, AVAILABLE + 2, SeqCst).unwrap();
        let wanted = match self.features & 1 << VIRTIO_RING_F_EVENT_IDX {
            0 => self.load(USED) == 0,
            _ => self.load(USED + 4 + 8 * usize::from(QUEUE_SIZE)).wrapping_sub(old) < count,
        };
        if wanted {
            self.kick.write(1).unwrap();
        }
    }

    fn load(&self, address: usize) -> u16 {
        self.ram().load(address, SeqCst).unwrap()
    }

    /// Completions that have not been collected.
    pub fn uncollected(&self) -> u16 {
        self.load(USED + 2).wrapping_sub(self.used)
    }

    /// Makes another eventfd the one that interrupts are awaited on. The backend is not told.
    pub fn replace_call(&mut self, call: EventFd) {
        self.interrupts.delete(&self.call).unwrap();
        self.interrupts.add(&call, 0).unwrap();
        self.call = call;
    }

    /// Asks for an interrupt only after `completions` more completions.
    pub fn interrupt_after(&self, completions: u16) {
        let event = self.used.wrapping_add(completions - 1);
        self.ram().store(event, AVAILABLE + 4 + 2 * usize::from(QUEUE_SIZE), SeqCst).unwrap();
    }

    /// The next head and length in the used ring. Sleeps until interrupted, as a driver does.
    pub fn try_collect(&mut self, timeout: Duration) -> Option<(u16, u32)> {
        self.interrupt_after(1);
        while self.uncollected() == 0 {
            self.interrupts.wait_timeout(timeout).unwrap().iter().next()?;
            let _ = self.call.read();
        }
        let entry = USED + 4 + 8 * usize::from(self.used % QUEUE_SIZE);
        self.used = self.used.wrapping_add(1);
        Some((self.load(entry), self.ram().load(entry + 4, SeqCst).unwrap()))
    }

    #[track_caller]
    pub fn collect(&mut self) -> (u16, u32) {
        self.try_collect(TIMEOUT).expect("a completion")
    }

    /// Submits a disk request. `readable` begins with the header. `room` is the writable length, without the status
    /// byte.
    pub fn submit(&mut self, readable: &[u8], room: usize, shape: Shape) -> Submitted {
        let mut random = shape.split.map(fastrand::Rng::with_seed);
        let mut lay_out = |bytes: &[u8], flags, natural_cut: usize| {
            let mut cuts = match &mut random {
                Some(random) => {
                    (0..random.usize(..8)).map(|_| random.usize(..=bytes.len())).collect()
                }
                None => vec![natural_cut]
                    .into_iter()
                    .filter(|cut| (1..bytes.len()).contains(cut))
                    .collect::<Vec<_>>(),
            };
            cuts.extend([0, bytes.len()]);
            cuts.sort_unstable();
            let alignment = if random.is_some() { 1 } else { 4096 };
            cuts.windows(2)
                .map(|cut| self.buffer(&bytes[cut[0]..cut[1]], flags, alignment))
                .collect::<Vec<_>>()
        };
        let readable = lay_out(readable, 0, 16);
        let writable = lay_out(&vec![0xee; room + 1], WRITE, room);
        let mut chain = [readable, writable.clone()].concat();
        if shape.indirect {
            chain = vec![self.buffer(linked(&chain, 0).as_bytes(), INDIRECT, 16)];
        }
        let head = self.link(&chain);
        self.offer(head);
        Submitted { head, writable }
    }

    /// The status and the bytes before it.
    pub fn result(&self, request: &Submitted) -> (u32, Vec<u8>) {
        let mut bytes: Vec<_> = request
            .writable
            .iter()
            .flat_map(|part| self.peek(part.address, part.len.into()))
            .collect();
        (bytes.pop().unwrap().into(), bytes)
    }

    #[track_caller]
    pub fn finish(&mut self, request: &Submitted) -> (u32, Vec<u8>) {
        assert_eq!(self.collect().0, request.head);
        self.result(request)
    }

    #[track_caller]
    pub fn request(&mut self, readable: &[u8], room: usize) -> (u32, Vec<u8>) {
        let request = self.submit(readable, room, Shape::default());
        self.finish(&request)
    }

    pub fn submit_write(&mut self, offset: u64, content: &[u8]) -> Submitted {
        self.submit(
            &[&header(VIRTIO_BLK_T_OUT, offset / 512), content].concat(),
            0,
            Shape::default(),
        )
    }

    pub fn submit_read(&mut self, offset: u64, len: usize) -> Submitted {
        self.submit(&header(VIRTIO_BLK_T_IN, offset / 512), len, Shape::default())
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, content: &[u8]) {
        let request = self.submit_write(offset, content);
        assert_eq!(self.finish(&request).0, VIRTIO_BLK_S_OK);
    }

    #[track_caller]
    pub fn read(&mut self, offset: u64, len: usize) -> Vec<u8> {
        let request = self.submit_read(offset, len);
        let (status, bytes) = self.finish(&request);
        assert_eq!(status, VIRTIO_BLK_S_OK);
        bytes
    }

    /// Whether the backend has hung up. It sends nothing unasked, so a readable socket is a closed one.
    pub fn is_disconnected(&self) -> bool {
        await_readable(&[self.socket.as_fd()], Some(Duration::ZERO))
    }

    #[track_caller]
    pub fn await_disconnect(&self) {
        eventually("the port has hung up", || self.is_disconnected().then_some(()));
    }
}

fn linked(chain: &[Descriptor], first: u16) -> Vec<Descriptor> {
    let link =
        |(descriptor, next): (&Descriptor, u16)| match usize::from(next - first) == chain.len() {
            true => *descriptor,
            false => Descriptor { flags: descriptor.flags | NEXT, next, ..*descriptor },
        };
    chain.iter().zip(first + 1..).map(link).collect()
}
