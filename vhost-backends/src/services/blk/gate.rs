//! Decides whether a write must wait: for the image to be back at its path, for a snapshot's copy, or for
//! disk space.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::space::{Allowance, Space};
use rustix::fs::{SeekFrom, seek};

use super::host_call::HostCall;
use super::image::DiskImage;
use super::state::{DiskState, SharedDisk};
use crate::shared::config::{DiskConfig, OnFull};
use crate::shared::state::SharedState;

/// The least time between two reads of the image's name from `/proc`. At this rate the reads cost next to
/// nothing.
const NAME_RECHECK: Duration = Duration::from_millis(1);
/// A snapshot is given up once a write has waited for it this long.
const COPY_TIMEOUT: Duration = Duration::from_millis(750);

/// Why a write cannot be made now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// The image's path may no longer lead to it, so the next start would not find the write.
    Displaced,
    /// A snapshot or a backup has yet to copy what the write would replace.
    Uncopied,
    /// The write would use the headroom: the free space that is kept for the daemon.
    NoRoom,
}

/// The checks that each write to the image must pass first.
pub struct WriteGate {
    /// How much the image may grow without using the headroom. None if the image may fill its filesystem.
    allowance: Option<Allowance>,
    name_checked_until: Duration,
    /// Since when each slot's call has waited for a snapshot.
    awaiting_copy: BTreeMap<usize, Duration>,
}

impl WriteGate {
    /// Must be called before the process is confined.
    pub fn new(image: &DiskImage, config: &DiskConfig) -> Self {
        let keeps_headroom = config.keeps_headroom && Space::of(&image.locked).is_ok();
        Self {
            allowance: keeps_headroom.then(Allowance::default),
            name_checked_until: Duration::ZERO,
            awaiting_copy: BTreeMap::new(),
        }
    }

    /// Whether the image is still where the supervisor last found it.
    pub fn is_in_place(&mut self, image: &DiskImage, state: &DiskState, now: Duration) -> bool {
        if now >= self.name_checked_until {
            let known = state.name.get();
            if known != 0 && image.name_digest().is_some_and(|name| name != known) {
                return false;
            }
            self.name_checked_until = now + NAME_RECHECK;
        }
        !state.displaced.is_set()
    }

    /// Returns why the call must wait, or none if it may go ahead. The call must change the image and not be
    /// empty. `unfinished` counts the bytes of the writes that are in the kernel.
    pub fn obstacle(
        &mut self,
        (image, state): (&DiskImage, &DiskState),
        (slot, call): (usize, HostCall),
        unfinished: u64,
        now: Duration,
    ) -> Option<Obstacle> {
        let waiting_since = self.awaiting_copy.remove(&slot).unwrap_or(now);
        if !self.is_in_place(image, state, now) {
            return Some(Obstacle::Displaced);
        }
        if !state
            .copy
            .allows_change(call.offset..=call.offset + u64::from(call.len - 1), &image.copy_bell)
        {
            if now < waiting_since + COPY_TIMEOUT {
                self.awaiting_copy.insert(slot, waiting_since);
                return Some(Obstacle::Uncopied);
            }
            // Give the snapshot up. The supervisor checks this word before it keeps the copy.
            state.copy.asked.set(0u64);
        }
        let allowance = self.allowance.as_mut().filter(|_| call.growth() > 0)?;
        let fits = allowance.take(&image.locked, call.growth(), unfinished, now)
            || is_harmless_overwrite(&image.locked, call);
        (!fits).then_some(Obstacle::NoRoom)
    }

    pub fn forget(&mut self, slot: usize) {
        self.awaiting_copy.remove(&slot);
    }
}

/// A [`WriteGate`] in front of a domain's engine that runs on the host and makes its own calls on the image.
pub struct EngineGate {
    gate: WriteGate,
    image: DiskImage,
    state: SharedDisk,
    shared: Rc<SharedState>,
    pub holds_when_full: bool,
}

impl EngineGate {
    pub fn new(
        image: &DiskImage,
        config: &DiskConfig,
        shared: Rc<SharedState>,
    ) -> io::Result<Self> {
        Ok(Self {
            gate: WriteGate::new(image, config),
            state: image.state()?,
            image: image.clone(),
            shared,
            holds_when_full: config.on_full == OnFull::Hold,
        })
    }

    pub fn file(&self) -> &File {
        &self.image.locked
    }

    /// Returns why a write or a flush must wait, or none if it may be passed to the engine.
    pub fn obstacle(&mut self, call: HostCall, now: Duration) -> Option<Obstacle> {
        if !self.gate.is_in_place(&self.image, &self.state, now) {
            if !self.state.displaced.is_set() {
                self.shared.announce();
            }
            return Some(Obstacle::Displaced);
        }
        let disk = (&self.image, &*self.state);
        (call.growth() > 0).then(|| self.gate.obstacle(disk, (0, call), 0, now))?
    }
}

/// Whether the write only replaces existing data, and may go ahead within the headroom. Where files can
/// share blocks an overwrite may take room too, so it may use only half of the headroom.
fn is_harmless_overwrite(file: &File, call: HostCall) -> bool {
    let end = call.offset + u64::from(call.len);
    Space::of(file).is_ok_and(|space| {
        space.overwrites_in_place
            || space.free_bytes > space.headroom_bytes() / 2 + u64::from(call.len)
    }) && seek(file, SeekFrom::Hole(call.offset)).is_ok_and(|hole| hole >= end)
}
