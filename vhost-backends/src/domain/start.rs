//! Starting the tender of a Linux component.

use bulkhead_host::{address_space, memory};
use rustix::fs::fstat;

use super::component::LinuxComponent;
use super::handles::DomainHandles;
use super::service::DomainService;
use crate::services::blk::{self, DiskImage};
use crate::shared::handles::Readiness;
use crate::tender::start::{Setup, refuse};
use crate::tender::{Tender, TenderError};

/// Runs the tender until the backend stops.
pub fn run_tender(
    setup: Setup,
    domains: &DomainHandles,
    disk: Option<&DiskImage>,
) -> Result<(), TenderError> {
    let revision = setup.init.revision;
    let (tender, readiness) = prepare(setup, domains, disk).or_else(refuse)?;
    tender.stand_by(readiness, revision)
}

/// Opens the tender's resources and confines it. Unlike a sealed component, a domain is not probed here, since it
/// is claimed only after the election.
fn prepare(
    setup: Setup,
    domains: &DomainHandles,
    disk: Option<&DiskImage>,
) -> Result<(Tender<LinuxComponent>, Readiness), TenderError> {
    if setup
        .init
        .image
        .as_ref()
        .is_some_and(|image| fstat(image).is_ok_and(|image| image.st_size > 0))
    {
        return Err(TenderError::NotSealed);
    }
    let service = DomainService::open(&setup, domains, disk)?;
    let component = LinuxComponent::new(&setup, domains, disk)?;
    setup.handles.config.confinement.apply()?;
    address_space::start()?;
    // The domain does the service's work, so even a share's tender needs only a disk's calls.
    blk::syscalls::for_tender()?.enforce()?;
    let readiness = setup.readiness(memory::immutable_file("bulkhead-image", &[])?, "none".into());
    Ok((setup.into_tender(service, component, false), readiness))
}
