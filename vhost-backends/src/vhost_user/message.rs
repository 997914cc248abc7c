//! Decoding vhost-user messages.
//!
//! The `vhost` crate supplies the numbers and layouts. Its handler is not used: it consumes a
//! message before acting on it, and cannot adopt a connection.

use bulkhead_host::ipc::Fd;
use vhost::vhost_user::message::{
    FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserConfig, VhostUserHeaderFlag,
    VhostUserInflight, VhostUserLog, VhostUserMemory, VhostUserMemoryRegion,
    VhostUserSingleMemoryRegion, VhostUserVringAddr, VhostUserVringAddrFlags, VhostUserVringState,
};
use vm_memory::ByteValued;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::memory::RegionSpec;

pub const VERSION: u32 = 1;
const RING_INDEX_MASK: u64 = 0xff;

/// Why a frontend's message is refused.
#[derive(Debug, thiserror::Error)]
pub enum MessageError {
    #[error("not a vhost-user message")]
    BadHeader,
    #[error("message {0} is not supported")]
    Unsupported(u32),
    #[error("a message has the wrong length")]
    Length,
    #[error("a message has the wrong number of descriptors")]
    Descriptors,
    #[error("a message carries a socket")]
    Socket,
}

/// The header of a vhost-user message.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    request: u32,
    flags: u32,
    size: u32,
}

impl Header {
    pub fn wants_ack(self) -> bool {
        self.flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0
    }

    pub fn reply(self, body: &[u8]) -> Vec<u8> {
        let flags = VERSION | VhostUserHeaderFlag::REPLY.bits();
        [Self { flags, size: body.len() as u32, ..self }.as_bytes(), body].concat()
    }
}

/// A decoded request of a frontend.
#[derive(Debug)]
pub enum Message {
    /// A request that is accepted, and changes nothing here.
    Ignored,
    SetOwner,
    GetFeatures,
    SetFeatures(u64),
    GetProtocolFeatures,
    SetProtocolFeatures(u64),
    ResetOwner,
    ResetDevice,
    GetQueueCount,
    GetMemorySlots,
    GetConfig {
        offset: u32,
        size: u32,
    },
    SetConfig {
        offset: u32,
        bytes: Vec<u8>,
    },
    SetMemory(Vec<RegionSpec>),
    AddRegion(RegionSpec),
    RemoveRegion {
        guest_address: u64,
        len: u64,
    },
    GetLedger {
        queues: u16,
        queue_size: u16,
    },
    SetLedger(Fd),
    SetChannel(Fd),
    SetLog(RegionSpec),
    /// `SET_DEVICE_STATE_FD` in one direction, and then in the other.
    SaveState,
    LoadState,
    CheckState,
    Ring(usize, RingMessage),
}

/// A request about one ring. `Start` is `SET_VRING_KICK`, and `Stop` is `GET_VRING_BASE`.
#[derive(Debug)]
pub enum RingMessage {
    Size(u32),
    /// `logged_at` is the guest address at which writes to the used ring are to be marked.
    Addresses {
        descriptors: u64,
        available: u64,
        used: u64,
        logged_at: Option<u64>,
    },
    Base(u32),
    Start(Fd),
    Call(Option<Fd>),
    Enable(bool),
    Stop,
}

/// Whether these bytes begin a `SET_BACKEND_REQ_FD`, the only message that may carry a socket.
pub fn brings_channel(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(u32::from(FrontendReq::SET_BACKEND_REQ_FD).as_bytes())
}

/// Whether these bytes begin a `SET_DEVICE_STATE_FD`, whose descriptor is not used.
pub fn brings_state_pipe(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(u32::from(FrontendReq::SET_DEVICE_STATE_FD).as_bytes())
}

/// How many more bytes the message that begins with `bytes` has.
pub fn missing(bytes: &[u8], fds: usize) -> Result<usize, MessageError> {
    if fds > MAX_ATTACHED_FD_ENTRIES {
        return Err(MessageError::Descriptors);
    }
    let Ok((header, body)) = Header::read_from_prefix(bytes) else {
        return Ok(size_of::<Header>() - bytes.len());
    };
    if header.flags & !VhostUserHeaderFlag::NEED_REPLY.bits() != VERSION
        || header.size as usize > MAX_MSG_SIZE
    {
        return Err(MessageError::BadHeader);
    }
    (header.size as usize).checked_sub(body.len()).ok_or(MessageError::Length)
}

pub fn decode(bytes: &[u8], fds: &[Fd]) -> Result<(Header, Message), MessageError> {
    let (header, body) = Header::read_from_prefix(bytes).map_err(|_| MessageError::BadHeader)?;
    let unsupported = MessageError::Unsupported(header.request);
    let Ok(request) = FrontendReq::try_from(header.request) else { return Err(unsupported) };
    let one_fd = || match fds {
        [fd] => Ok(fd.clone()),
        _ => Err(MessageError::Descriptors),
    };
    let by_state = |message: fn(u32) -> RingMessage| {
        whole::<VhostUserVringState>(body)
            .map(|state| Message::Ring(state.index as usize, message(state.num)))
    };
    let by_word = |message| {
        whole::<u64>(body).map(|word| Message::Ring((word & RING_INDEX_MASK) as usize, message))
    };
    let message = match request {
        FrontendReq::SET_VRING_ERR => Message::Ignored,
        FrontendReq::SET_OWNER => Message::SetOwner,
        FrontendReq::GET_FEATURES => Message::GetFeatures,
        FrontendReq::SET_FEATURES => Message::SetFeatures(whole(body)?),
        FrontendReq::GET_PROTOCOL_FEATURES => Message::GetProtocolFeatures,
        FrontendReq::SET_PROTOCOL_FEATURES => Message::SetProtocolFeatures(whole(body)?),
        FrontendReq::RESET_OWNER => Message::ResetOwner,
        FrontendReq::RESET_DEVICE => Message::ResetDevice,
        FrontendReq::GET_QUEUE_NUM => Message::GetQueueCount,
        FrontendReq::GET_MAX_MEM_SLOTS => Message::GetMemorySlots,
        FrontendReq::GET_CONFIG => {
            let (offset, room) = config_range(body)?;
            Message::GetConfig { offset, size: room.len() as u32 }
        }
        FrontendReq::SET_CONFIG => {
            let (offset, bytes) = config_range(body)?;
            Message::SetConfig { offset, bytes: bytes.into() }
        }
        FrontendReq::SET_MEM_TABLE => Message::SetMemory(memory_table(body, fds)?),
        FrontendReq::ADD_MEM_REG => {
            Message::AddRegion(region(*whole::<VhostUserSingleMemoryRegion>(body)?, one_fd()?))
        }
        FrontendReq::REM_MEM_REG => {
            let region = *whole::<VhostUserSingleMemoryRegion>(body)?;
            Message::RemoveRegion { guest_address: region.guest_phys_addr, len: region.memory_size }
        }
        FrontendReq::GET_INFLIGHT_FD => {
            let asked = whole::<VhostUserInflight>(body)?;
            Message::GetLedger { queues: asked.num_queues, queue_size: asked.queue_size }
        }
        FrontendReq::SET_INFLIGHT_FD => Message::SetLedger(one_fd()?),
        FrontendReq::SET_BACKEND_REQ_FD => Message::SetChannel(one_fd()?),
        FrontendReq::SET_LOG_BASE => {
            let log = whole::<VhostUserLog>(body)?;
            Message::SetLog(RegionSpec::of_file(one_fd()?, log.mmap_offset, log.mmap_size))
        }
        // The words are the direction, and the phase, of which there is only one.
        FrontendReq::SET_DEVICE_STATE_FD => match whole::<[u32; 2]>(body)? {
            [0, 0] => Message::SaveState,
            [1, 0] => Message::LoadState,
            _ => return Err(unsupported),
        },
        FrontendReq::CHECK_DEVICE_STATE => Message::CheckState,
        FrontendReq::SET_VRING_NUM => by_state(RingMessage::Size)?,
        FrontendReq::SET_VRING_BASE => by_state(RingMessage::Base)?,
        FrontendReq::GET_VRING_BASE => by_state(|_| RingMessage::Stop)?,
        FrontendReq::SET_VRING_ENABLE => by_state(|enable| RingMessage::Enable(enable != 0))?,
        FrontendReq::SET_VRING_KICK => by_word(RingMessage::Start(one_fd()?))?,
        FrontendReq::SET_VRING_CALL => by_word(RingMessage::Call(fds.first().cloned()))?,
        FrontendReq::SET_VRING_ADDR => {
            let ring = whole::<VhostUserVringAddr>(body)?;
            let is_logged = ring.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits() != 0;
            let addresses = RingMessage::Addresses {
                logged_at: is_logged.then_some(ring.log),
                descriptors: ring.descriptor,
                available: ring.available,
                used: ring.used,
            };
            Message::Ring(ring.index as usize, addresses)
        }
        _ => return Err(unsupported),
    };
    Ok((header, message))
}

/// The offset and the bytes of a message about the config space.
fn config_range(body: &[u8]) -> Result<(u32, &[u8]), MessageError> {
    match prefix::<VhostUserConfig>(body)? {
        (config, bytes) if bytes.len() == config.size as usize => Ok((config.offset, bytes)),
        _ => Err(MessageError::Length),
    }
}

fn memory_table(body: &[u8], fds: &[Fd]) -> Result<Vec<RegionSpec>, MessageError> {
    let (table, mut rest) = prefix::<VhostUserMemory>(body)?;
    if table.num_regions as usize != fds.len() {
        return Err(MessageError::Descriptors);
    }
    let mut regions = Vec::new();
    for fd in fds {
        let (next, after) = prefix(rest)?;
        regions.push(region(next, fd.clone()));
        rest = after;
    }
    Ok(regions)
}

fn region(region: VhostUserMemoryRegion, file: Fd) -> RegionSpec {
    RegionSpec {
        guest_address: region.guest_phys_addr,
        len: region.memory_size,
        frontend_address: region.user_addr,
        offset: region.mmap_offset,
        file,
    }
}

fn prefix<T: ByteValued + Default>(body: &[u8]) -> Result<(T, &[u8]), MessageError> {
    let (bytes, rest) = body.split_at_checked(size_of::<T>()).ok_or(MessageError::Length)?;
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(bytes);
    Ok((value, rest))
}

fn whole<T: ByteValued + Default>(body: &[u8]) -> Result<T, MessageError> {
    match prefix(body)? {
        (value, []) => Ok(value),
        _ => Err(MessageError::Length),
    }
}
