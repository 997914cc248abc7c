//! A real port, and a frontend for it in the same thread.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::ipc::{self, Fd};
use bulkhead_host::memory;
use bulkhead_recovery::takeover::{NoLateCalls, try_pass};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use vhost::vhost_user::message::FrontendReq;
use zerocopy::IntoBytes;

use crate::services::blk::{DiskCalls, DiskImage};
use crate::shared::config::{DiskConfig, Format, OnFull};
use crate::shared::state::{PortStateRef, SharedState};
use crate::tender::requests::Requests;
use crate::vhost_user::poller::Poller;
use crate::vhost_user::{Device, Direction, Migration, SocketPort};

pub const MEMORY_BYTES: u64 = 64 << 10;
pub const QUEUE_SIZE: u64 = 8;
pub const AVAILABLE: u64 = 0x1000;
pub const USED: u64 = 0x2000;
pub const BUFFERS: u64 = 0x3000;
pub const DISK_BYTES: u64 = 8192;
pub const DISK_FILL: u8 = 0x5a;

/// A port, with the frontend's socket and the tenant's memory in the hands of a fuzz target.
pub struct FuzzRig {
    pub port: SocketPort,
    pub shared: Rc<SharedState>,
    pub memory: Fd,
    pub eventfd: Fd,
    pub ledger: Fd,
    address: SocketAddr,
    socket: UnixStream,
}

impl FuzzRig {
    pub fn started() -> Self {
        let address =
            SocketAddr::from_abstract_name(format!("bulkhead-fuzz-{}", fastrand::u128(..)))
                .unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let device = Device {
            features: 0,
            config_space: vec![1; 60],
            writable_byte: Some(32),
            failure_status: Some(1),
            max_descriptors: 4096,
            receives_on_even_queues: false,
            can_change: false,
            wants_resets: false,
            migration: Migration::Stateless,
            starts_inactive: false,
            header_bytes: 16,
            identity: 1,
        };
        let shared = Rc::new(SharedState::create("state").unwrap());
        let mut port = SocketPort::new(
            Rc::new(device),
            &listener.into(),
            FdSlot::new().unwrap(),
            PortStateRef { shared: Rc::clone(&shared), number: 0 },
            Poller::new().unwrap(),
            None,
        )
        .unwrap();
        port.pass_fence(try_pass(&mut NoLateCalls).unwrap().unwrap()).unwrap();
        // The file has one page more than the tenant's memory, so that a target can detect a write beyond the
        // end.
        let memory = memory::anonymous_file("tenant", MEMORY_BYTES as usize + 4096).unwrap();
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC).unwrap().into();
        let socket = UnixStream::connect_addr(&address).unwrap();
        let mut rig =
            Self { port, shared, ledger: memory.clone(), memory, eventfd, address, socket };
        rig.start();
        rig
    }

    /// Connects anew, and starts one queue.
    pub fn start(&mut self) {
        self.socket = UnixStream::connect_addr(&self.address).unwrap();
        self.socket.set_nonblocking(true).unwrap();
        self.ledger = self.send(FrontendReq::GET_INFLIGHT_FD as u32, &[0; 3], &[]).remove(0);
        self.send(
            FrontendReq::SET_MEM_TABLE as u32,
            &[1, 0, MEMORY_BYTES, 0, 0],
            &[&self.memory].map(Fd::clone),
        );
        self.send(FrontendReq::SET_VRING_NUM as u32, &[QUEUE_SIZE << 32], &[]);
        self.send(FrontendReq::SET_VRING_ADDR as u32, &[0, 0, USED, AVAILABLE, 0], &[]);
        self.restart_queue();
    }

    pub fn restart_queue(&mut self) {
        self.send(FrontendReq::GET_VRING_BASE as u32, &[0], &[]);
        self.complete_all();
        self.handle_messages();
        self.send(FrontendReq::SET_VRING_KICK as u32, &[0], &[&self.eventfd].map(Fd::clone));
    }

    /// Sends a message and lets the port handle it. Returns the descriptors of the answer.
    pub fn send(&mut self, request: u32, body: &[u64], fds: &[Fd]) -> Vec<Fd> {
        let header = [request, 1, body.as_bytes().len() as u32];
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let parts = [IoSlice::new(header.as_bytes()), IoSlice::new(body.as_bytes())];
        let _ = sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL);
        self.handle_messages();
        let answer = ipc::receive_bytes(self.socket.as_fd(), &mut [0; 8192], RecvFlags::empty());
        answer.map(|(_, fds)| fds).unwrap_or_default()
    }

    fn handle_messages(&mut self) {
        self.port.mark_readable();
        while self.port.handle_messages().unwrap() {}
    }

    pub fn is_connected(&mut self) -> bool {
        self.handle_messages();
        let _ = self.socket.read(&mut [0; 8192]);
        self.shared.ports[0].connected.is_set()
    }

    /// Takes every chain, checks its pieces against its lengths, and completes it.
    pub fn complete_all(&mut self) -> usize {
        let mut chains = Vec::new();
        self.port.pop(4 * QUEUE_SIZE as usize, usize::MAX, |taken| chains.push(taken));
        for taken in &chains {
            for direction in [Direction::Readable, Direction::Writable] {
                let pieces: usize =
                    taken.chain.slices(direction, 0, u32::MAX).map(|slice| slice.len()).sum();
                assert_eq!(pieces, taken.chain.len(direction) as usize);
            }
            self.port.release(taken.queue, taken.head, Some(0));
        }
        self.port.notify();
        chains.len()
    }

    /// Offers and takes one request, whose parts are these addresses and lengths.
    pub fn take_request(
        &mut self,
        readable: &[(u64, u32)],
        writable: Option<(u64, u32)>,
    ) -> Requests {
        let parts = readable.iter().map(|&part| (part, 0)).chain(writable.map(|part| (part, 2)));
        let count = parts.clone().count();
        for (index, ((address, len), flags)) in parts.enumerate() {
            let has_next = u16::from(index + 1 < count);
            self.describe(index as u64, address, len, flags | has_next, index as u16 + 1);
        }
        self.poke(AVAILABLE + 2, [1u16, 0].as_bytes());
        let mut requests = Requests::default();
        self.port.pop(1, 1, |taken| _ = requests.insert(0, taken, Duration::ZERO));
        requests
    }

    /// Writes one descriptor of the queue's table.
    pub fn describe(&self, index: u64, address: u64, len: u32, flags: u16, next: u16) {
        self.poke(
            index * 16,
            &[address.as_bytes(), len.as_bytes(), [flags, next].as_bytes()].concat(),
        );
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    pub fn peek(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    pub fn word(&self, address: u64) -> u16 {
        u16::from_le_bytes(self.peek(address, 2).try_into().unwrap())
    }

    /// A disk in memory. Its file is writable whatever the grant says, so that only the grant protects it.
    pub fn disk(&self, read_only: bool) -> (File, DiskCalls) {
        let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(&[DISK_FILL; DISK_BYTES as usize], 0).unwrap();
        let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
        let config =
            DiskConfig { on_full: OnFull::Error, ..DiskConfig::new(path, Some(Format::Raw)) };
        let image = DiskImage::open(&config, "".as_ref()).unwrap();
        let handle = image.reopen(&config).unwrap();
        (
            file,
            DiskCalls::new(
                &image,
                handle,
                &DiskConfig { read_only, ..config },
                Rc::clone(&self.shared),
            )
            .unwrap(),
        )
    }
}
