//! A tender's way from birth to election: prepare, confine, prove the component, stand by.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::Command;
use bulkhead_host::ipc;
use bulkhead_host::{address_space, clock, describe, memory, sched::affinity};
use bulkhead_recovery::detection::Detector;
use bulkhead_recovery::escalation::Escalation;
use bulkhead_vmms::{Image, Monitor};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::fs::{Access, AtFlags, accessat, fstat};
use rustix::process::geteuid;

use super::component::Component;
use super::linux::Linux;
use super::polling::Polling;
use super::sealed::{Briefing, Sealed};
use super::storage::Storage;
use super::switching::Switching;
use super::{Life, Tender, TenderError, syscalls};
use crate::domain::DomainHandles;
use crate::handles::{BackendHandles, Readiness, Role, TenderInit};
use crate::services::blk::{DiskCalls, DiskImage, SharedDisk, offered_device};
use crate::services::fs::{self, Share};
use crate::services::net;
use crate::shared::config::DomainConfig;
use crate::shared::control::State;
use crate::shared::state::SharedState;
use crate::tender::grant::{DiskGrant, Grant};
use crate::tender::ports::{Links, Tools};
use crate::tender::requests::Requests;
use crate::vhost_user::Device;
use crate::vhost_user::poller::{Poller, Source};

const FIRST_PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Gives the image of the service with this name.
pub type EmbeddedImage = fn(&str) -> &'static [u8];

/// Runs a tender for the supervisor on standard input. The process must have no other thread.
pub fn run(version: &str, embedded_image: EmbeddedImage) -> Result<(), TenderError> {
    let init: TenderInit = ipc::receive(io::stdin()).map_err(TenderError::from).or_else(refuse)?;
    match init.handles.domain.as_ref().zip(init.handles.config.domain.as_ref()) {
        Some(domains) => stand_by(&init, prepare_linux(&init, version, domains).or_else(refuse)?),
        None => stand_by(&init, prepare(&init, version, embedded_image).or_else(refuse)?),
    }
}

fn refuse<T>(error: TenderError) -> Result<T, TenderError> {
    ipc::send(io::stdin(), &Err::<Readiness, _>(describe(&error)))?;
    Err(error)
}

fn stand_by<C: Component>(
    TenderInit { handles, revision, .. }: &TenderInit,
    (mut tender, readiness): (Tender<C>, Readiness),
) -> Result<(), TenderError> {
    let supervisor = io::stdin();
    ipc::send(&supervisor, &Ok::<_, String>(readiness))?;
    if ipc::receive::<()>(&supervisor).is_err() {
        return Ok(());
    }
    handles.roles.assume(Role::Standby)?;
    let _ = ipc::send(&supervisor, &());
    memory::trim_heap();

    handles.roles.succeed(Role::Standby, Role::Tender)?;
    if tender.shared.state() != State::Stopped {
        tender.shared.revision.set(*revision);
        let served = tender.inherit().and_then(|()| tender.serve());
        served.inspect_err(|error| tender.shared.leave_last_words(&describe(error)))?;
        tender.links.iter().for_each(|link| _ = link.expect_requests());
        tender.disk.iter_mut().for_each(DiskCalls::flush_now);
        tender.component.flush_now();
        tender.shared.set_state(State::Stopped);
    }
    Ok(())
}

/// What every tender has.
struct Basics {
    shared: Rc<SharedState>,
    poller: Poller,
    termination: SignalFd,
    disk_state: Option<SharedDisk>,
}

impl Basics {
    fn new(handles: &BackendHandles) -> Result<Self, TenderError> {
        rustix::thread::set_name(c"bulkhead-tender").map_err(io::Error::from)?;
        let epitaph = SharedState::open(handles.shared.clone())?;
        std::panic::set_hook(Box::new(move |panic| epitaph.leave_last_words(&panic.to_string())));
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let termination =
            SignalFd::with_flags(&SigSet::from(Signal::SIGTERM), flags).map_err(io::Error::from)?;
        let poller = Poller::new()?;
        for source in [handles.bell.as_fd(), termination.as_fd()] {
            poller.watch_forever(source, Source::Orders)?;
        }
        let disk_state = handles.disk.as_ref().map(DiskImage::state).transpose()?;
        Ok(Self {
            shared: Rc::new(SharedState::open(handles.shared.clone())?),
            poller,
            termination,
            disk_state,
        })
    }

    fn assemble<C>(
        self,
        handles: &BackendHandles,
        Resources { grant, device, disk, tools, .. }: Resources,
        component: C,
    ) -> Tender<C> {
        let (Self { shared, poller, termination, disk_state }, policy) =
            (self, handles.config.policy);
        let (device, now) = (Rc::new(device), clock::now());
        // On one processor, a side that polls only keeps the other from running.
        let poll_limit = if affinity::is_cramped() { Duration::ZERO } else { policy.poll_limit };
        Tender {
            policy,
            grant,
            links: Links::new(
                Rc::clone(&device),
                tools,
                handles.port_table.clone(),
                Rc::clone(&shared),
                poller.clone(),
            ),
            next_port: 0,
            next_housekeeping: now,
            last_look: now,
            switching: Switching::default(),
            device,
            shared,
            poller,
            disk,
            disk_state,
            limits: Default::default(),
            share: None,
            storage: None,
            requests: Requests::default(),
            waiting: VecDeque::new(),
            life: Life::Inheriting { since: now },
            birth: (now, 0),
            post_mortem: None,
            outage: None,
            down: false,
            detector: Detector::new(policy.hang_budget, now),
            escalation: Escalation::new(false),
            component,
            injection: None,
            polling: Polling::new(poll_limit),
            stopping: false,
            termination,
            roles: handles.roles.clone(),
        }
    }
}

/// A domain is claimed only after the election, so there is nothing to prove yet.
fn prepare_linux(
    init: &TenderInit,
    version: &str,
    domains: (&DomainHandles, &DomainConfig),
) -> Result<(Tender<Linux>, Readiness), TenderError> {
    let (handles, basics) = (&init.handles, Basics::new(&init.handles)?);
    if init.image.as_ref().is_some_and(|image| fstat(image).is_ok_and(|image| image.st_size > 0)) {
        return Err(TenderError::NotSealed);
    }
    let (grant, device) = match handles.config.service.files() {
        Some(files) => (Grant::Share { read_only: true }, fs::device(files.tag.as_ref())),
        None => (
            Grant::Disk(DiskGrant { bytes: 0, read_only: true, layers: 0 }),
            offered_device(&domains.0.offer.clone().unwrap_or_default()),
        ),
    };
    let linux = Linux::new(handles, domains, &basics.shared, &basics.poller)?;
    let tools = Tools::for_one_tenant().map_err(TenderError::Aio)?;
    handles.config.confinement.apply()?;
    address_space::start()?;
    syscalls::for_domains_tender()?.enforce()?;
    let resources = Resources { grant, device, settings: Briefing::default(), disk: None, tools };
    let (image, image_digest) = (memory::immutable_file("bulkhead-image", &[])?, "none".into());
    Ok((
        basics.assemble(handles, resources, linux),
        Readiness { version: version.into(), image, image_digest },
    ))
}

fn prepare(
    init: &TenderInit,
    version: &str,
    embedded_image: EmbeddedImage,
) -> Result<(Tender<Sealed>, Readiness), TenderError> {
    let (handles, config, basics) =
        (&init.handles, &init.handles.config, Basics::new(&init.handles)?);
    // First, while the process has one thread.
    let share = handles.share.as_ref().zip(config.service.share());
    let open_share = |(directory, config)| {
        Share::new(directory, config, SharedState::open(handles.shared.clone())?)
    };
    let opened = share.map(open_share).transpose()?;
    let holds_keys = handles.disk.as_ref().is_some_and(|image| image.has_keys);
    let monitor = Monitor::new(config.isolation, config.confinement, holds_keys)?;
    let (Basics { shared, poller, .. }, mut resources) =
        (&basics, Resources::open(handles, &basics.shared)?);
    let completions = resources
        .disk
        .as_ref()
        .map(DiskCalls::completions)
        .or(opened.as_ref().map(Share::doorbell));
    for source in [monitor.doorbell()].into_iter().chain(completions) {
        poller.watch_forever(source, Source::Ring)?;
    }

    match share {
        Some((directory, share)) => {
            share.sandbox().apply(config.confinement, &directory.root)?;
            // One that acts for others may have no rights of its own on a network filesystem, and a
            // tenant may take away those of the directory's owner.
            let is_foreign =
                fstat(&directory.root).is_ok_and(|root| root.st_uid != geteuid().as_raw());
            if !share.impersonates && is_foreign && !shared.generation.is_set() {
                accessat(&directory.root, ".", Access::EXEC_OK, AtFlags::EACCESS)
                    .map_err(|errno| TenderError::Closed(errno.into()))?;
            }
        }
        None => config.confinement.apply()?,
    }
    address_space::start()?;
    monitor.allow_syscalls(syscalls::allowed(resources.grant)?)?.enforce()?;
    opened.iter().try_for_each(Share::start_workers)?;

    let service = config.service.name();
    let file = init
        .image
        .clone()
        .map_or_else(|| memory::immutable_file("bulkhead-image", embedded_image(service)), Ok)?;
    let image = Image::open(&file, service)?;
    let image_digest = image.digest().iter().map(|byte| format!("{byte:02x}")).collect();
    // One from before a change of the window's version is of no use, and no obstacle.
    let previous = init.previous_image.as_ref().and_then(|file| Image::open(file, service).ok());
    let previous = previous.filter(|previous| previous.digest() != image.digest());
    let mut component =
        Sealed::new(monitor, image, previous, std::mem::take(&mut resources.settings))?;
    prove(&mut component)?;
    let escalation = Escalation::new(component.has_other_image());
    let storage = handles.disk.clone().zip(config.service.disk().cloned()).map(Storage::new);
    let tender = Tender {
        share: opened,
        storage,
        escalation,
        ..basics.assemble(handles, resources, component)
    };
    Ok((tender, Readiness { version: version.into(), image: file, image_digest }))
}

/// All that depends on the service.
struct Resources {
    grant: Grant,
    device: Device,
    settings: Briefing,
    disk: Option<DiskCalls>,
    tools: Tools,
}

impl Resources {
    fn open(handles: &BackendHandles, shared: &Rc<SharedState>) -> Result<Self, TenderError> {
        let Some((image, config)) = handles.disk.as_ref().zip(handles.config.service.disk()) else {
            let share = handles.config.service.share();
            let (grant, device, tools) = match share {
                Some(share) => (
                    Grant::Share { read_only: share.settings.read_only },
                    fs::device(share.tag.as_ref()),
                    Tools::for_several_tenants(),
                ),
                None => (Grant::Switch, net::device(), Tools::for_switch()),
            };
            let settings = Briefing { share: share.map(|share| share.settings.clone()) };
            return Ok(Self {
                grant,
                device,
                settings,
                disk: None,
                tools: tools.map_err(TenderError::Aio)?,
            });
        };
        let handle = image.reopen(config).map_err(TenderError::Reopen)?;
        let calls = DiskCalls::new(image, handle, config, Rc::clone(shared));
        // Each generation is told its size as it begins.
        Ok(Self {
            grant: Grant::Disk(DiskGrant { bytes: 0, read_only: true, layers: 0 }),
            device: image.device(config, image.state()?.bytes.get()),
            settings: Briefing::default(),
            disk: Some(calls.map_err(TenderError::Uring)?),
            tools: Tools::for_one_tenant().map_err(TenderError::Aio)?,
        })
    }
}

/// Waits for the answer to a probe, which also leaves the sandbox warm.
fn prove(component: &mut Sealed) -> Result<(), TenderError> {
    let (start, expected) = (clock::now(), Command::alive(component.next_event()));
    component.send_probe(start);
    component.signal();
    component.probe = None;
    while !component.expect_doorbell() {
        if component.sandbox.exit().is_some() {
            return Err(TenderError::Unfit("crashed"));
        }
        if clock::now() > start + FIRST_PROBE_TIMEOUT {
            return Err(TenderError::Unfit("hung"));
        }
        component.monitor.await_doorbell();
    }
    if component.next_command() == Ok(Some(expected)) {
        Ok(())
    } else {
        Err(TenderError::Unfit("sent a bad command"))
    }
}
