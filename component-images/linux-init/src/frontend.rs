//! The vhost-user frontend that drives an engine. The engine gets one queue, and no memory but that queue's.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory;
use bulkhead_linux_abi::bell::Bell;
use bulkhead_linux_abi::engine::DeviceKind;
use bulkhead_linux_abi::offer::{DISK_FEATURES, Offer};
use bulkhead_linux_abi::queue::{self, Driver};
use bulkhead_linux_abi::window::{Area, Queue};
use vhost::vhost_user::message::{
    VhostUserConfigFlags, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{self, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use vmm_sys_util::eventfd::EventFd;

use crate::InitError;

/// The length of the config space up to the limits of write-zeroes. An older engine refuses to give more.
pub const CONFIG_BYTES: usize = 60;
const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// Duplicates the bell's descriptor as the type that the `vhost` crate takes.
#[allow(unsafe_code)]
fn event_fd(bell: &Bell) -> io::Result<EventFd> {
    // SAFETY: the descriptor is a new one, which nothing else owns.
    Ok(unsafe { EventFd::from_raw_fd(bell.0.try_clone()?.into_raw_fd()) })
}

/// A vhost-user connection to a daemon.
pub struct Frontend {
    vhost: vhost_user::Frontend,
    /// Readable once the daemon has hung up.
    pub socket: UnixStream,
    pub offer: Offer,
    kind: DeviceKind,
}

impl Frontend {
    /// Negotiates features and reads the config space. There is no timeout.
    pub fn greet(socket: UnixStream, kind: DeviceKind) -> Result<Self, InitError> {
        let mut vhost = vhost_user::Frontend::from_stream(socket.try_clone()?, 2);
        let features = vhost.get_features()?;
        let has_protocol =
            features & PROTOCOL_FEATURES != 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        let protocol = has_protocol.then(|| vhost.get_protocol_features()).transpose()?;
        let wanted = VhostUserProtocolFeatures::CONFIG;
        let mut offer = Offer::default();
        match kind {
            DeviceKind::Blk if protocol.is_some_and(|protocol| protocol.contains(wanted)) => {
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
            DeviceKind::Fs if has_protocol => {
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

    /// Gives the daemon its queue. The area must lie in `file`, and must not have been used before.
    pub fn start(
        &mut self,
        file: &Fd,
        area: &Area,
        kick: &Bell,
        call: &Bell,
    ) -> Result<(), InitError> {
        // virtio-fs keeps its first queue for urgent requests, so use the second.
        let vhost = &mut self.vhost;
        let index = usize::from(self.kind == DeviceKind::Fs);
        let base = area.address();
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
        vhost.set_vring_call(index, &event_fd(call)?)?;
        vhost.set_vring_kick(index, &event_fd(kick)?)?;
        vhost.set_vring_enable(index, true)?;
        // Make one more round trip. Its answer shows that the engine has handled all the messages above.
        Ok(vhost.get_features().map(drop)?)
    }

    /// As [`Self::start`], with a queue in the init's own memory.
    pub fn start_private(mut self) -> Result<DaemonQueue, InitError> {
        let bytes = Queue::Requests.place().len();
        let file = memory::anonymous_file("bulkhead-queue", bytes)?;
        let kick = Bell::new()?;
        let call = Bell::new()?;
        let area = Area::map(&file, 0, bytes)?;
        self.start(&file, &area, &kick, &call)?;
        Ok(DaemonQueue { queue: Driver::new(area), kick, call, frontend: self })
    }
}

/// A daemon's running queue, in memory that the tender does not share.
pub struct DaemonQueue {
    pub queue: Driver,
    pub kick: Bell,
    pub call: Bell,
    pub frontend: Frontend,
}

impl DaemonQueue {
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
