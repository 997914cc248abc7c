//! All that a frontend has negotiated, as plain data that a successor can pick up.

use std::io;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::{Fd, IpcError};
use serde::{Deserialize, Serialize};
use vhost::vhost_user::message::{VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use zerocopy::IntoBytes;

use super::config_space::CachedConfig;
use super::device::{Device, MAX_QUEUE_SIZE, MAX_QUEUES, MAX_REGIONS, Migration};
use super::device_state;
use super::ledger_file::{LEDGER_BYTES, LedgerFile};
use super::memory::RegionSpec;
use super::memory_table::MemoryTable;
use super::message::{Message, RingMessage};

// Cloud Hypervisor reuses features unchecked when it reconnects, so none may ever be withdrawn.
const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();
const TRANSPORT_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1
    | 1 << VIRTIO_RING_F_INDIRECT_DESC
    | 1 << VIRTIO_RING_F_EVENT_IDX
    | PROTOCOL_FEATURES
    | LOG_ALL;
const PROTOCOL: Protocol = Protocol::MQ
    .union(Protocol::REPLY_ACK)
    .union(Protocol::CONFIG)
    .union(Protocol::INFLIGHT_SHMFD)
    .union(Protocol::CONFIGURE_MEM_SLOTS);

/// How long after a region's removal its replacement is still expected.
const MEMORY_CHANGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a well-formed message cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error("the frontend chose features that were not offered ({0:#x})")]
    Features(u64),
    #[error("queue {0} is beyond the limit of {MAX_QUEUES} queues")]
    QueueIndex(usize),
    #[error("a queue size must be a power of two up to {MAX_QUEUE_SIZE}, not {0}")]
    QueueSize(u32),
    #[error("the frontend has more than {MAX_REGIONS} memory regions")]
    TooManyRegions,
    #[error("the frontend removed a memory region that it never added")]
    NoSuchRegion,
    #[error("the frontend moved or resized a running queue, or replaced its ledger")]
    Running,
    #[error("the frontend asked for the device's state while a queue runs, or without the feature")]
    State,
    #[error("cannot make a memory file")]
    MemoryFile(#[from] io::Error),
    #[error("cannot keep the memory table")]
    MemoryTable(#[from] IpcError),
}

/// A ring's size, and the frontend's addresses of its three parts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// What a frontend has said about one ring.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RingSpec {
    pub geometry: Geometry,
    /// The ring's base, kept to answer `GET_VRING_BASE` and to notice a reset. The ledger knows the real position.
    pub base: u32,
    /// The kick eventfd. A ring runs from when this arrives until it is stopped.
    pub kick: Option<Fd>,
    pub call: Option<Fd>,
    /// The guest address at which writes to the used ring are marked in the dirty log.
    pub logged_at: Option<u64>,
    /// Whether it has been served on this connection.
    pub has_run: bool,
    enabled: bool,
}

/// The features, memory table and rings of one connection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Session {
    pub features: u64,
    protocol_features: u64,
    /// Whether the connection's first message was `SET_OWNER`. See [`Migration::StatefulUnderQemu`].
    began_with_owner: Option<bool>,
    pub config: CachedConfig,
    /// The [`Device::writable_byte`] is taken to have its default, since the device is new. That is wrong if its
    /// tenant turns out to have come from elsewhere.
    pub assumes_default_config: bool,
    pub memory: MemoryTable,
    /// QEMU changes a region by removing it and adding another. Until this time, a buffer outside
    /// the memory may be about to come back.
    pub memory_changing_until: Duration,
    pub rings: Vec<RingSpec>,
    pub ledger: Fd,
    pub channel: Option<Fd>,
    log: Option<RegionSpec>,
    /// The file to which the frontend writes a state that is to be loaded.
    pub incoming_state: Option<Fd>,
    /// How many times the device has been reset on this connection.
    pub resets: u64,
}

/// What to send the frontend for a message.
pub enum SessionReply {
    /// Nothing, or an acknowledgement if one was asked for.
    Done,
    Body(Vec<u8>),
    BodyAndFile(Vec<u8>, Fd),
}

impl SessionReply {
    pub fn word(value: u64) -> Self {
        Self::Body(value.as_bytes().to_vec())
    }

    /// The answer to `SET_DEVICE_STATE_FD` that has the frontend use this file.
    pub fn state_file(file: Fd) -> Self {
        Self::BodyAndFile(0u64.as_bytes().to_vec(), file)
    }
}

impl Session {
    pub fn new(device: &Device) -> io::Result<Self> {
        let ledger = LedgerFile::create(device.identity)?;
        Ok(Self {
            features: 0,
            protocol_features: 0,
            began_with_owner: None,
            config: CachedConfig::default(),
            assumes_default_config: false,
            memory: MemoryTable::default(),
            memory_changing_until: Duration::ZERO,
            rings: Vec::new(),
            ledger,
            channel: None,
            log: None,
            incoming_state: None,
            resets: 0,
        })
    }

    pub fn acknowledges(&self) -> bool {
        self.protocol_features & Protocol::REPLY_ACK.bits() != 0
    }

    pub fn has_event_index(&self) -> bool {
        self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0
    }

    pub fn is_enabled(&self, ring: &RingSpec) -> bool {
        ring.enabled || self.features & PROTOCOL_FEATURES == 0
    }

    fn logs_all(&self) -> bool {
        self.features & LOG_ALL != 0
    }

    /// Whether the tenant is being saved or migrated. The feature alone does not show that, since a simple frontend
    /// accepts every feature that it is offered.
    pub fn is_migrating(&self) -> bool {
        self.logs_all() && self.rings.iter().any(|ring| ring.logged_at.is_some())
    }

    pub fn dirty_log(&self) -> Option<&RegionSpec> {
        self.log.as_ref().filter(|_| self.logs_all())
    }

    /// Whether the frontend wants a ring served.
    pub fn has_enabled_ring(&self) -> bool {
        self.rings.iter().any(|ring| ring.kick.is_some() && self.is_enabled(ring))
    }

    /// Fails unless the device's state may be saved or loaded now.
    pub fn check_transfer(&self) -> Result<(), SessionError> {
        let is_negotiated = self.protocol_features & Protocol::DEVICE_STATE.bits() != 0;
        if is_negotiated && !self.is_running() { Ok(()) } else { Err(SessionError::State) }
    }

    pub fn apply(
        &mut self,
        message: Message,
        device: &Device,
    ) -> Result<SessionReply, SessionError> {
        let word = |value| Ok(SessionReply::word(value));
        let began_with_owner =
            *self.began_with_owner.get_or_insert(matches!(message, Message::SetOwner));
        let features = device.features | TRANSPORT_FEATURES;
        let is_network = device.receives_on_even_queues;
        // Offer `CONFIG` only for a device with a config space, since QEMU warns of one that it has no use for.
        let unused =
            if device.config_space.is_empty() { Protocol::CONFIG } else { Protocol::empty() };
        let channel = if device.can_change { Protocol::BACKEND_REQ } else { Protocol::empty() };
        let resets = if device.wants_resets { Protocol::RESET_DEVICE } else { Protocol::empty() };
        let migration = match device.migration {
            Migration::Refused => Protocol::empty(),
            Migration::StatefulUnderQemu if began_with_owner => Protocol::empty(),
            Migration::Stateless => Protocol::LOG_SHMFD,
            Migration::Stateful | Migration::StatefulUnderQemu => {
                Protocol::LOG_SHMFD | Protocol::DEVICE_STATE
            }
        };
        let protocol = (PROTOCOL.difference(unused) | channel | resets | migration).bits();
        match message {
            Message::Ignored => {}
            Message::SetOwner => self.begin_device(device)?,
            Message::GetFeatures => return word(features),
            Message::GetProtocolFeatures => return word(protocol),
            Message::GetQueueCount => return word(MAX_QUEUES as u64),
            Message::GetMemorySlots => return word(MAX_REGIONS as u64),
            Message::GetConfig { offset, size } => {
                let is_new_device = self.memory.regions().is_empty();
                self.assumes_default_config |= is_new_device && self.config.writable_byte.is_none();
                let body = self.config.read(device, offset, size, is_new_device);
                return Ok(SessionReply::Body(body));
            }
            Message::SetConfig { offset, bytes } => {
                self.assumes_default_config &= !self.config.write(device, offset, &bytes);
            }
            Message::SetFeatures(chosen) => {
                if self.logs_all() && chosen & LOG_ALL == 0 {
                    self.log = None;
                }
                self.features = subset(chosen, features)?;
            }
            Message::SetProtocolFeatures(chosen) => {
                self.protocol_features = subset(chosen, protocol)?
            }
            Message::ResetOwner => self.rings.iter_mut().for_each(|ring| ring.enabled = false),
            Message::SetMemory(regions) => self.memory = MemoryTable::new(regions)?,
            // QEMU 7.2 tells a network device of each change once for every pair of queues, so ignore the
            // repeats.
            Message::AddRegion(region)
                if is_network
                    && self.memory.regions().iter().any(|known| known.is_alike(&region)) => {}
            Message::AddRegion(_) if self.memory.regions().len() == MAX_REGIONS => {
                return Err(SessionError::TooManyRegions);
            }
            Message::AddRegion(region) => {
                self.memory = MemoryTable::new([self.memory.regions(), &[region]].concat())?;
            }
            Message::RemoveRegion { guest_address, len } => {
                let mut regions = self.memory.regions().to_vec();
                let is_it = |region: &RegionSpec| {
                    (region.guest_address, region.len) == (guest_address, len)
                };
                match regions.iter().position(is_it) {
                    Some(place) => _ = regions.remove(place),
                    None if is_network => {}
                    None => return Err(SessionError::NoSuchRegion),
                }
                self.memory = MemoryTable::new(regions)?;
                self.memory_changing_until = clock::now() + MEMORY_CHANGE_TIMEOUT;
            }
            Message::GetLedger { queues, queue_size } => {
                self.replace_ledger(LedgerFile::create(device.identity)?)?;
                let shape = u64::from(queues) | u64::from(queue_size) << 16;
                return Ok(SessionReply::BodyAndFile(
                    [LEDGER_BYTES, 0, shape].as_bytes().to_vec(),
                    self.ledger.clone(),
                ));
            }
            Message::SetLedger(file) => self.replace_ledger(file)?,
            Message::SetChannel(socket) => {
                self.channel = Some(socket).filter(|_| device.can_change)
            }
            Message::SetLog(log) => {
                let echo = [log.len, log.offset].as_bytes().to_vec();
                // QEMU sends an empty log for a tenant that has no memory.
                self.log = Some(log).filter(|log| log.len > 0);
                return Ok(SessionReply::Body(echo));
            }
            Message::LoadState => {
                self.check_transfer()?;
                let file = self.incoming_state.insert(device_state::new_file()?);
                return Ok(SessionReply::state_file(file.clone()));
            }
            // The port answers these itself wherever the service has work to do. A save has reported its result already.
            Message::SaveState | Message::CheckState => return word(0),
            Message::ResetDevice => self.count_reset(),
            Message::Ring(index, message) => return self.apply_to_ring(index, message),
        }
        Ok(SessionReply::Done)
    }

    /// Forgets the device that had this connection before. QEMU keeps a chardev connected when its device is
    /// unplugged, and the next device starts afresh on it with `SET_OWNER`. By then that device has chosen its
    /// protocol features and its channel.
    fn begin_device(&mut self, device: &Device) -> io::Result<()> {
        let was_used = !self.rings.is_empty() || !self.memory.regions().is_empty();
        if was_used && !self.is_running() {
            *self = Self {
                protocol_features: self.protocol_features,
                began_with_owner: self.began_with_owner,
                channel: self.channel.take(),
                resets: self.resets + 1,
                ..Self::new(device)?
            };
        }
        Ok(())
    }

    fn is_running(&self) -> bool {
        self.rings.iter().any(|ring| ring.kick.is_some())
    }

    /// Counts a reset. The frontend has already stopped the rings, and sets them up again by itself.
    fn count_reset(&mut self) {
        self.resets += 1;
        self.rings.iter_mut().for_each(|ring| ring.base = 0);
    }

    fn replace_ledger(&mut self, file: Fd) -> Result<(), SessionError> {
        if self.is_running() {
            return Err(SessionError::Running);
        }
        self.ledger = file;
        Ok(())
    }

    fn apply_to_ring(
        &mut self,
        index: usize,
        message: RingMessage,
    ) -> Result<SessionReply, SessionError> {
        if index >= MAX_QUEUES {
            return Err(SessionError::QueueIndex(index));
        }
        self.rings.resize_with(self.rings.len().max(index + 1), RingSpec::default);
        // A frontend without `RESET_DEVICE` stops a device for a reset just as for a pause. After a pause, a ring
        // starts again where it stopped.
        if let (RingMessage::Base(0), RingSpec { base: 1.., kick: None, .. }) =
            (&message, &self.rings[index])
        {
            self.count_reset();
        }
        let ring = &mut self.rings[index];
        let mut geometry = ring.geometry;
        match message {
            RingMessage::Size(size) if size.is_power_of_two() && size <= MAX_QUEUE_SIZE.into() => {
                geometry.size = size as u16
            }
            RingMessage::Size(size) => return Err(SessionError::QueueSize(size)),
            RingMessage::Addresses { descriptors, available, used, logged_at } => {
                ring.logged_at = logged_at;
                geometry = Geometry { descriptors, available, used, ..geometry };
            }
            RingMessage::Base(base) => ring.base = base,
            RingMessage::Start(_) if geometry.size == 0 => return Err(SessionError::QueueSize(0)),
            RingMessage::Start(kick) => ring.kick = Some(kick),
            RingMessage::Call(call) => ring.call = call,
            RingMessage::Enable(enabled) => ring.enabled = enabled,
            RingMessage::Stop => {
                ring.kick = None;
                let answer = [index as u32, ring.base].as_bytes().to_vec();
                // QEMU stops reading the log of a device that has stopped, and sends one again at its next start.
                if !self.is_running() {
                    self.log = None;
                }
                return Ok(SessionReply::Body(answer));
            }
        }
        if ring.kick.is_some() && geometry != ring.geometry {
            return Err(SessionError::Running);
        }
        ring.geometry = geometry;
        Ok(SessionReply::Done)
    }
}

fn subset(chosen: u64, offered: u64) -> Result<u64, SessionError> {
    if chosen & !offered == 0 { Ok(chosen) } else { Err(SessionError::Features(chosen & !offered)) }
}
