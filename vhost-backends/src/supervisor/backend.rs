//! What every part of the supervisor may use: the backend's descriptors and its shared state.

use std::io;
use std::time::Duration;

use bulkhead_host::clock;

use crate::handles::BackendHandles;
use crate::shared::state::SharedState;

/// The supervised backend. Nothing here needs a lock.
pub struct SupervisedBackend {
    pub handles: BackendHandles,
    pub shared: SharedState,
}

impl SupervisedBackend {
    pub fn open(handles: BackendHandles) -> io::Result<Self> {
        Ok(Self { shared: SharedState::open(handles.shared.clone())?, handles })
    }

    /// Returns whether the condition came true in time. Unlike `shared.await_that`, this also
    /// polls, since nobody announces that a role has changed hands.
    pub fn poll_until(&self, timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
        const RECHECK: Duration = Duration::from_millis(20);
        let deadline = clock::now() + timeout;
        while !self.shared.await_that(RECHECK, &mut condition) {
            if clock::now() > deadline {
                return false;
            }
        }
        true
    }
}
