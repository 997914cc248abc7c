//! The shared memory through which a tender asks its supervisor for domains.

use bulkhead_host::memory::{AllAtomic, Shared};
use zerocopy::FromBytes;

use crate::shared::state::{Messages, Word};

/// A mapping of a [`DomainState`].
pub type SharedDomain = Shared<DomainState>;

/// The shared state that only a backend with a Linux component has.
#[derive(FromBytes)]
#[repr(C)]
pub struct DomainState {
    /// The tender needs a domain, and none is ready.
    pub wants_domain: Word,
    /// The supervisor's last attempt to start a domain failed.
    pub lacks_domain: Word,
    /// What the domain that is starting waits for. The message is empty once the wait is over.
    pub domain_waits: Messages,
}

#[allow(unsafe_code)]
// SAFETY: words and messages hold only atomic integers.
unsafe impl AllAtomic for DomainState {}
