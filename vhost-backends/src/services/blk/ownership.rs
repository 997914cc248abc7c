//! Which of the backends that share an image may write to it, so that a tenant can migrate between them.
//!
//! The owner is the backend that has the image's writer lock. The tender says when its tenant needs the image and
//! when it has left, and the supervisor makes the calls. No ring is served unless the word says [`Ownership::Active`].

use std::io;

use super::image::DiskHandle;
use super::state::DiskState;
use crate::shared::state::{SharedState, Word};
use crate::vhost_user::{Demand, PortError, SocketPort};

/// The value of [`DiskState::ownership`]. Only the tender changes `Active`, and only the supervisor any other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Ownership {
    /// The image may be written. One that is not handed over is always so.
    Active,
    /// What has been written is being made durable, and the lock is about to go.
    Releasing,
    /// Another backend may be writing.
    Inactive,
    /// The lock is held, and what another backend may have changed is being read again.
    Acquiring,
}

impl Ownership {
    pub fn of(state: &DiskState) -> Self {
        Self::from_repr(state.ownership.get() as u8).unwrap_or(Self::Inactive)
    }

    pub fn store(self, state: &DiskState) {
        state.ownership.set(self as u8);
    }
}

/// The tender's side.
#[derive(Default)]
pub struct OwnershipFollower {
    /// This tender's descriptions have the fence that every backend of the image waits for.
    is_serving: bool,
}

impl OwnershipFollower {
    /// Starts the port's rings once the image is this backend's, and gives the image up once the tenant has left.
    /// Returns whether the rings have just been let start.
    pub fn follow(
        &mut self,
        port: &mut SocketPort,
        (state, handle): (&DiskState, &DiskHandle),
        shared: &SharedState,
    ) -> Result<bool, PortError> {
        let demand = port.demand();
        if state.wants_image.is_set() != (demand == Demand::Serve) {
            state.wants_image.set(demand == Demand::Serve);
            shared.announce();
        }
        if Ownership::of(state) != Ownership::Active {
            return Ok(false);
        }
        // An image with lost writes stays here until that is acknowledged, since another host may not see its mark. One
        // that is not at its path stays so that it can still be saved.
        let stays = [&state.flush_failed, &state.displaced, &state.is_borrowed].map(Word::is_set);
        let releases = demand == Demand::Release && stays == [false; 3];
        let changes = self.is_serving == releases;
        if changes {
            self.set_serving(!releases, handle)?;
            port.set_active(!releases)?;
        }
        if releases {
            Ownership::Releasing.store(state);
            shared.announce();
        }
        Ok(changes && !releases)
    }

    fn set_serving(&mut self, is_serving: bool, handle: &DiskHandle) -> io::Result<()> {
        handle.set_common_fence(is_serving)?;
        self.is_serving = is_serving;
        Ok(())
    }
}
