//! A disk's part of the status.

use std::sync::atomic::Ordering::SeqCst;

use bulkhead_host::locked;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_RO;

use super::disk::SupervisedDisk;
use crate::handles::BackendHandles;
use crate::services::blk::Ownership;
use crate::shared::config::{Cache, ServiceConfig};
use crate::shared::control::{DiskStatus, State};

/// The backend's state. The tender reports `DiskFull` whether it holds a request for lack of room, for a missing
/// file or for a chunk of a backup, so this function tells them apart.
pub fn state(disk: &SupervisedDisk) -> State {
    match disk.backend.shared.state() {
        State::Serving | State::DiskFull if disk.state.displaced.is_set() => State::FileMissing,
        State::Serving if awaits_image(disk) => State::AwaitingImage,
        State::DiskFull if disk.state.awaits_chunks.is_set() => State::Fetching,
        state => state,
    }
}

fn awaits_image(disk: &SupervisedDisk) -> bool {
    disk.state.wants_image.is_set() && locked(&disk.handover_trouble).is_some()
}

/// Whether a lost write is known already. This makes no call on the image, so it cannot stall.
pub fn flush_failed(disk: &SupervisedDisk) -> bool {
    disk.state.flush_failed.is_set()
}

pub fn status(disk: &SupervisedDisk) -> DiskStatus {
    let SupervisedDisk { image, config, state, .. } = disk;
    let (flatten, flattened_bytes) = super::flatten::progress(disk);
    DiskStatus {
        image: config.image.clone(),
        bytes: state.bytes.get(),
        block_bytes: image.block_bytes,
        read_only: config.read_only,
        cache: config.cache,
        full: self::state(disk) == State::DiskFull,
        flush_failed: state.flush_failed.is_set(),
        host_errors: state.host_errors.get(),
        format: Some(config.format()),
        backing: if state.is_flat.is_set() { Vec::new() } else { config.backing.clone() },
        encrypted: config.key_file.is_some(),
        limits: state.limits(),
        busy: disk.is_changing(),
        image_error: state.image_errors.last(),
        set_aside_bytes: disk.set_aside_bytes.load(SeqCst),
        flatten,
        flattened_bytes,
        active: config.is_handed_over().then(|| Ownership::of(state) != Ownership::Inactive),
        handover_error: locked(&disk.handover_trouble).clone(),
    }
}

/// The disk of a proxy, as its upstream daemon offers it.
pub fn upstream_status(handles: &BackendHandles) -> Option<DiskStatus> {
    let ServiceConfig::Proxy(proxy) = &handles.config.service else { return None };
    let offer = handles.domain.as_ref()?.offer.as_ref()?;
    Some(DiskStatus {
        image: proxy.upstream.clone(),
        bytes: offer.bytes(),
        block_bytes: offer.block_bytes(),
        read_only: offer.has(VIRTIO_BLK_F_RO),
        cache: if proxy.keeps_writes { Cache::Cached } else { Cache::Direct },
        full: false,
        flush_failed: false,
        host_errors: 0,
        format: None,
        backing: Vec::new(),
        encrypted: false,
        limits: Default::default(),
        busy: false,
        image_error: None,
        set_aside_bytes: 0,
        flatten: None,
        flattened_bytes: 0,
        active: None,
        handover_error: None,
    })
}
