//! What frontends are told about a share, and how one of its requests is failed.

use std::mem::offset_of;

use zerocopy::IntoBytes;

use crate::shared::config::MAX_TAG_BYTES;
use crate::vhost_user::{Chain, Device, Direction, MAX_QUEUES, Migration};

/// The virtio-fs device. It has a config space only if it has a tag, since most VMMs serve that space
/// themselves.
pub fn device(tag: Option<&String>, migration: Migration) -> Device {
    let config_space = |tag: &String| {
        let mut bytes = tag.clone().into_bytes();
        bytes.resize(MAX_TAG_BYTES, 0);
        [&bytes, (MAX_QUEUES as u32 - 1).as_bytes()].concat()
    };
    Device {
        features: 0,
        config_space: tag.map(config_space).unwrap_or_default(),
        writable_byte: None,
        failure_status: None,
        max_descriptors: 1024,
        receives_on_even_queues: false,
        can_change: false,
        wants_resets: true,
        migration,
        starts_inactive: false,
        header_bytes: size_of::<Header>(),
        identity: 0,
    }
}

/// The first bytes of a FUSE request or reply. A reply that fails a request has nothing else.
#[derive(IntoBytes, zerocopy::Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: i32,
    number: [u8; 8],
}

/// Writes a FUSE reply with `EIO` into the chain, without asking the component. Returns the reply's length.
pub fn fail(chain: &Chain) -> u32 {
    let mut header = Header { len: size_of::<Header>() as u32, kind: -libc::EIO, number: [0; 8] };
    chain.read(offset_of!(Header, number) as u32, &mut header.number);
    chain.write(0, header.as_bytes());
    header.len.min(chain.len(Direction::Writable))
}
