//! The supervisor's part in freeing an image from its backing files.

use bulkhead_abi::blk::{FLATTEN_FAILED, FLATTENED};
use rustix::fs::{FlockOperation, flock};

use super::disk::SupervisedDisk;
use super::error::ChangeError;
use super::integrity::refuse_if_writes_lost;
use crate::services::blk::DiskError;
use crate::shared::control::{Flatten, FlattenPhase};

pub fn flatten(disk: &SupervisedDisk, step: Flatten) -> Result<(), ChangeError> {
    let SupervisedDisk { backend, image, config, state, .. } = disk;
    match step {
        Flatten::Start if config.read_only => return Err(DiskError::ReadOnly.into()),
        Flatten::Start if config.is_migratable => return Err(ChangeError::FlattenMigratable),
        Flatten::Start => {
            disk.refuse_while_restoring()?;
            refuse_if_writes_lost(disk)?;
            state.flattened.replace_if(FLATTEN_FAILED, 0);
            state.flatten_asked.set(!image.backing.is_empty());
            backend.handles.ring_bell();
        }
        Flatten::Cancel => state.flatten_asked.set(0u64),
        Flatten::Detach if state.flattened.get() != FLATTENED => return Err(ChangeError::NotFlat),
        Flatten::Detach => {
            // A snapshot that began earlier still needs the backing files, so none may be under way.
            let _change = disk.begin_change()?;
            state.is_flat.set(true);
            state.flatten_asked.set(0u64);
            // The files stay open until the backend ends. Without their locks, whoever deletes one can empty it.
            for file in &image.backing {
                let _ = flock(file, FlockOperation::Unlock);
            }
        }
    }
    Ok(())
}

/// How far a flattening that was asked for has come, and the offset that it has reached.
pub fn progress(disk: &SupervisedDisk) -> (Option<FlattenPhase>, u64) {
    match disk.state.flattened.get() {
        _ if !disk.state.flatten_asked.is_set() => (None, 0),
        FLATTENED => (Some(FlattenPhase::Copied), disk.state.bytes.get()),
        FLATTEN_FAILED => (Some(FlattenPhase::Failed), 0),
        offset => (Some(FlattenPhase::Copying), offset),
    }
}
