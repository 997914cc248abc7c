//! Playing vhost-user frontend to a daemon, with one queue that is all the memory that it gets.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory;
use bulkhead_host::process::await_readable;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use vhost::vhost_user::message::{
    VhostUserConfigFlags, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{self, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES, virtio_blk_config as Config,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use vmm_sys_util::eventfd::EventFd;

use crate::InitError;
use crate::queue::{self, Driver};
use crate::window::{Area, Queue};

/// Those that pass from a disk's daemon to its tenant.
const DISK_FEATURES: [(u32, &str); 6] = [
    (VIRTIO_BLK_F_RO, "VIRTIO_BLK_F_RO"),
    (VIRTIO_BLK_F_BLK_SIZE, "VIRTIO_BLK_F_BLK_SIZE"),
    (VIRTIO_BLK_F_FLUSH, "VIRTIO_BLK_F_FLUSH"),
    (VIRTIO_BLK_F_TOPOLOGY, "VIRTIO_BLK_F_TOPOLOGY"),
    (VIRTIO_BLK_F_DISCARD, "VIRTIO_BLK_F_DISCARD"),
    (VIRTIO_BLK_F_WRITE_ZEROES, "VIRTIO_BLK_F_WRITE_ZEROES"),
];
/// Up to the limits of write-zeroes. An older daemon refuses to give more.
pub const CONFIG_BYTES: usize = 60;
const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// What a daemon says of its disk. It is empty for files.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub features: u64,
    pub config: Vec<u8>,
}

impl Offer {
    pub fn has(&self, feature: u32) -> bool {
        self.features & 1 << feature != 0
    }

    fn field(&self, offset: usize, len: usize) -> u64 {
        self.config
            .iter()
            .skip(offset)
            .take(len)
            .rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn bytes(&self) -> u64 {
        self.field(std::mem::offset_of!(Config, capacity), 8).saturating_mul(512)
    }

    pub fn block_bytes(&self) -> u32 {
        if self.has(VIRTIO_BLK_F_BLK_SIZE) {
            self.field(std::mem::offset_of!(Config, blk_size), 4) as u32
        } else {
            512
        }
    }

    /// Whether it can take the place of the one that tenants have negotiated with.
    pub fn check_covers(&self, promised: &Self) -> Result<(), InitError> {
        use std::mem::offset_of;
        let limits = [
            (VIRTIO_BLK_F_DISCARD, offset_of!(Config, max_discard_sectors)),
            (VIRTIO_BLK_F_DISCARD, offset_of!(Config, max_discard_seg)),
            (VIRTIO_BLK_F_WRITE_ZEROES, offset_of!(Config, max_write_zeroes_sectors)),
        ];
        let lacking =
            DISK_FEATURES.iter().find(|(feature, _)| promised.has(*feature) && !self.has(*feature));
        Err(InitError::Unfit(match lacking {
            _ if self.has(VIRTIO_BLK_F_RO) && !promised.has(VIRTIO_BLK_F_RO) => {
                "is read-only, and the tenant's disk is not".into()
            }
            Some((_, name)) => format!("lacks {name}, which the tenant was given"),
            None if self.bytes() < promised.bytes() => {
                format!(
                    "has a disk of {} bytes, and the tenant's has {}",
                    self.bytes(),
                    promised.bytes()
                )
            }
            None if self.block_bytes() != promised.block_bytes() => {
                format!(
                    "has blocks of {} bytes, and the tenant's have {}",
                    self.block_bytes(),
                    promised.block_bytes()
                )
            }
            None if limits.iter().any(|&(feature, at)| {
                promised.has(feature) && self.field(at, 4) < promised.field(at, 4)
            }) =>
            {
                "takes smaller discards than the tenant was told".into()
            }
            None => return Ok(()),
        }))
    }
}

/// An eventfd.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bell(pub Fd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Returns whether it had been rung.
    pub fn silence(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    pub fn wait(&self) {
        await_readable(&[std::os::fd::AsFd::as_fd(&self.0)], None);
        self.silence();
    }

    #[allow(unsafe_code)]
    fn for_vhost(&self) -> io::Result<EventFd> {
        // SAFETY: the descriptor is a new one, which nothing else owns.
        Ok(unsafe { EventFd::from_raw_fd(self.0.try_clone()?.into_raw_fd()) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Disk,
    Files,
}

pub struct Frontend {
    vhost: vhost_user::Frontend,
    /// Readable once the daemon has hung up.
    pub socket: UnixStream,
    pub offer: Offer,
    kind: Kind,
}

impl Frontend {
    /// Waits for the daemon's answers for as long as they take.
    pub fn greet(socket: UnixStream, kind: Kind) -> Result<Self, InitError> {
        let mut vhost = vhost_user::Frontend::from_stream(socket.try_clone()?, 2);
        let features = vhost.get_features()?;
        let has_protocol =
            features & PROTOCOL_FEATURES != 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        let protocol = has_protocol.then(|| vhost.get_protocol_features()).transpose()?;
        let wanted = VhostUserProtocolFeatures::CONFIG;
        let mut offer = Offer::default();
        match kind {
            Kind::Disk if protocol.is_some_and(|protocol| protocol.contains(wanted)) => {
                vhost.set_protocol_features(wanted)?;
                offer.features = DISK_FEATURES
                    .iter()
                    .fold(0, |known, (feature, _)| known | features & 1 << feature);
                offer.config = vhost
                    .get_config(
                        0,
                        CONFIG_BYTES as u32,
                        VhostUserConfigFlags::empty(),
                        &[0; CONFIG_BYTES],
                    )?
                    .1;
            }
            Kind::Files if has_protocol => {
                vhost.set_protocol_features(VhostUserProtocolFeatures::empty())?
            }
            _ => {
                return Err(InitError::Unfit(
                    "is not a vhost-user device of virtio 1.0 with a disk's config space".into(),
                ));
            }
        }
        Ok(Self { vhost, socket, offer, kind })
    }

    /// The area must be in the file, and new.
    pub fn start(
        &mut self,
        file: &Fd,
        area: &Area,
        kick: &Bell,
        call: &Bell,
    ) -> Result<(), InitError> {
        // Of virtio-fs, the first queue is for what is urgent.
        let (vhost, index, base) =
            (&mut self.vhost, usize::from(self.kind == Kind::Files), area.address());
        vhost.set_owner()?;
        vhost.set_features(self.offer.features | 1 << VIRTIO_F_VERSION_1 | PROTOCOL_FEATURES)?;
        vhost.set_mem_table(&[VhostUserMemoryRegionInfo {
            guest_phys_addr: 0,
            memory_size: area.bytes() as u64,
            userspace_addr: base,
            mmap_offset: area.offset() as u64,
            mmap_handle: file.as_raw_fd(),
        }])?;
        vhost.set_vring_num(index, queue::SIZE)?;
        vhost.set_vring_base(index, 0)?;
        vhost.set_vring_addr(
            index,
            &VringConfigData {
                queue_max_size: queue::SIZE,
                queue_size: queue::SIZE,
                desc_table_addr: base + queue::DESCRIPTORS as u64,
                avail_ring_addr: base + queue::AVAILABLE as u64,
                used_ring_addr: base + queue::USED as u64,
                ..VringConfigData::default()
            },
        )?;
        vhost.set_vring_call(index, &call.for_vhost()?)?;
        vhost.set_vring_kick(index, &kick.for_vhost()?)?;
        vhost.set_vring_enable(index, true)?;
        // Its answer shows that the daemon has dealt with all of the above.
        Ok(vhost.get_features().map(drop)?)
    }

    /// With a queue in memory of the init's own.
    pub fn start_private(mut self) -> Result<Session, InitError> {
        let bytes = Queue::Requests.place().len();
        let (file, kick, call) =
            (memory::anonymous_file("bulkhead-queue", bytes)?, Bell::new()?, Bell::new()?);
        let area = Area::map(&file, 0, bytes)?;
        self.start(&file, &area, &kick, &call)?;
        Ok(Session { queue: Driver::new(area), kick, call, frontend: self })
    }
}

pub struct Session {
    pub queue: Driver,
    pub kick: Bell,
    pub call: Bell,
    pub frontend: Frontend,
}

impl Session {
    /// Submits the only request in flight, and waits for it. Returns how much was written.
    pub fn perform(&mut self, slot: usize) -> Result<u32, InitError> {
        self.queue.submit(slot, 0);
        self.kick.ring();
        loop {
            match self.queue.reap()? {
                Some((_, written)) => return Ok(written),
                None => self.call.wait(),
            }
        }
    }
}
