//! A tender's way from birth to election: prepare, confine, prove the component, stand by.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::Command;
use bulkhead_host::parcel::{self, Fd};
use bulkhead_host::{clock, describe, keeper, memory};
use bulkhead_recovery::detection::Detector;
use bulkhead_recovery::escalation::Escalation;
use bulkhead_vmms::{Image, Monitor};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::fs::{Access, AtFlags, accessat, fstat};
use rustix::process::geteuid;

use super::component::{Briefing, Component};
use super::polling::Polling;
use super::switching::Switching;
use super::{Life, Tender, TenderError, syscalls};
use crate::board::SharedBoard;
use crate::control::State;
use crate::disk::DiskCalls;
use crate::grant::Grant;
use crate::kit::{Brief, Kit, Readiness, Role};
use crate::links::{Links, Tools};
use crate::net;
use crate::poller::{Poller, Source};
use crate::port::Device;
use crate::requests::Requests;
use crate::share::{self, Share};

const FIRST_PROBE_PATIENCE: Duration = Duration::from_secs(5);

/// Gives the image of the service with this name.
pub type EmbeddedImage = fn(&str) -> &'static [u8];

/// Runs a tender for the supervisor on standard input. The process must have no other thread.
pub fn run(version: &str, embedded_image: EmbeddedImage) -> Result<(), TenderError> {
    let supervisor = io::stdin();
    let prepared = parcel::receive(&supervisor).map_err(TenderError::from).and_then(|brief| {
        let (tender, readiness) = prepare(&brief, version, embedded_image)?;
        Ok((brief, tender, readiness))
    });
    let (Brief { kit, revision, .. }, mut tender, readiness) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => {
            return Ok(parcel::send(&supervisor, &Err::<Readiness, _>(describe(&error)))?);
        }
    };
    parcel::send(&supervisor, &Ok::<_, String>(readiness))?;
    if parcel::receive::<()>(&supervisor).is_err() {
        return Ok(());
    }
    kit.roles.assume(Role::Standby)?;
    let _ = parcel::send(&supervisor, &());

    kit.roles.succeed(Role::Standby, Role::Tender)?;
    if tender.board.state() != State::Stopped {
        tender.board.revision.set(revision);
        let served = tender.inherit().and_then(|()| tender.serve());
        served.inspect_err(|error| tender.board.leave_last_words(&describe(error)))?;
        tender.links.iter().for_each(|link| _ = link.expect_requests());
        tender.disk.iter_mut().for_each(DiskCalls::flush_now);
        tender.board.set_state(State::Stopped);
    }
    Ok(())
}

fn prepare(
    brief: &Brief,
    version: &str,
    embedded_image: EmbeddedImage,
) -> Result<(Tender, Readiness), TenderError> {
    let (kit, config) = (&brief.kit, &brief.kit.config);
    rustix::thread::set_name(c"bulkhead-tender").map_err(io::Error::from)?;
    let board = Rc::new(SharedBoard::open(kit.board.clone())?);
    // First, while the process has one thread.
    let share = kit.share.as_ref().zip(config.service.share());
    let open_share =
        |(directory, config)| Share::new(directory, config, SharedBoard::open(kit.board.clone())?);
    let shared = share.map(open_share).transpose()?;
    let monitor = Monitor::new(config.isolation, config.confinement)?;
    let epitaph = SharedBoard::open(kit.board.clone())?;
    std::panic::set_hook(Box::new(move |panic| epitaph.leave_last_words(&panic.to_string())));
    let termination = SignalFd::with_flags(
        &SigSet::from(Signal::SIGTERM),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )
    .map_err(io::Error::from)?;
    let poller = Poller::new()?;
    let Resources { grant, device, settings, disk, tools } = Resources::open(kit, &board)?;
    let completions =
        disk.as_ref().map(DiskCalls::completions).or(shared.as_ref().map(Share::doorbell));
    for source in [monitor.doorbell()].into_iter().chain(completions) {
        poller.watch_forever(source, Source::Ring)?;
    }
    for source in [kit.bell.as_fd(), termination.as_fd()] {
        poller.watch_forever(source, Source::Orders)?;
    }

    match share {
        Some((directory, share)) => {
            share.enclosure().apply(config.confinement, &directory.root)?;
            // One that acts for others may have no rights of its own on a network filesystem, and a
            // tenant may take away those of the directory's owner.
            let is_foreign =
                fstat(&directory.root).is_ok_and(|root| root.st_uid != geteuid().as_raw());
            if !share.impersonates && is_foreign && !board.generation.is_set() {
                accessat(&directory.root, ".", Access::EXEC_OK, AtFlags::EACCESS)
                    .map_err(|errno| TenderError::Closed(errno.into()))?;
            }
        }
        None => config.confinement.apply()?,
    }
    keeper::start()?;
    monitor.allow_syscalls(syscalls::allowed(grant)?)?.enforce()?;
    shared.iter().try_for_each(Share::start_workers)?;

    let service = config.service.name();
    let read_image =
        |file: &Fd| Ok::<_, TenderError>(Image::parse(&memory::read_whole(file)?, service)?);
    let file = brief
        .image
        .clone()
        .map_or_else(|| memory::immutable_file("bulkhead-image", embedded_image(service)), Ok)?;
    let image = read_image(&file)?;
    let image_digest = image.digest().iter().map(|byte| format!("{byte:02x}")).collect();
    // One from before a change of the window's version is of no use, and no obstacle.
    let previous = brief.previous_image.as_ref().and_then(|file| read_image(file).ok());
    let previous = previous.filter(|previous| previous.digest() != image.digest());
    let mut component = Component::new(monitor, image, previous, settings)?;
    prove(&mut component)?;

    let (device, now) = (Rc::new(device), clock::now());
    let tender = Tender {
        policy: config.policy,
        grant,
        links: Links::new(
            Rc::clone(&device),
            tools,
            kit.roster.clone(),
            Rc::clone(&board),
            poller.clone(),
        ),
        next_port: 0,
        next_chores: now,
        last_look: now,
        switching: Switching::default(),
        device,
        board,
        poller,
        disk,
        share: shared,
        requests: Requests::default(),
        waiting: VecDeque::new(),
        life: Life::Inheriting { since: now },
        birth: (now, 0),
        post_mortem: None,
        down: false,
        detector: Detector::new(config.policy.hang_budget, now),
        escalation: Escalation::new(component.has_other_image()),
        component,
        injection: None,
        polling: Polling::new(config.policy.poll_limit),
        stopping: false,
        termination,
        roles: kit.roles.clone(),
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
    fn open(kit: &Kit, board: &Rc<SharedBoard>) -> Result<Self, TenderError> {
        let Some((image, config)) = kit.disk.as_ref().zip(kit.config.service.disk()) else {
            let share = kit.config.service.share();
            let (grant, device, tools) = match share {
                Some(share) => (
                    Grant::Share { read_only: share.settings.read_only },
                    share::device(share),
                    Tools::for_several_tenants(),
                ),
                None => (Grant::Switch, net::device(), Tools::for_switch()),
            };
            let settings = Briefing {
                share: share.map(|share| share.settings.clone()),
                ..Briefing::default()
            };
            return Ok(Self {
                grant,
                device,
                settings,
                disk: None,
                tools: tools.map_err(TenderError::Aio)?,
            });
        };
        let handle = image.reopen(config).map_err(TenderError::Reopen)?;
        let calls = DiskCalls::new(image, handle, config, Rc::clone(board));
        Ok(Self {
            grant: Grant::Disk { bytes: image.bytes, read_only: config.read_only },
            device: image.device(config),
            settings: Briefing { settings: Some(image.settings(config)), share: None },
            disk: Some(calls.map_err(TenderError::Uring)?),
            tools: Tools::default(),
        })
    }
}

/// Waits for the answer to a probe, which also leaves the sandbox warm.
fn prove(component: &mut Component) -> Result<(), TenderError> {
    let (start, expected) = (clock::now(), Command::alive(component.next_event()));
    component.send_probe(start);
    component.signal();
    component.probe = None;
    while !component.expect_doorbell() {
        if component.sandbox.exit().is_some() {
            return Err(TenderError::Unfit("crashed"));
        }
        if clock::now() > start + FIRST_PROBE_PATIENCE {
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
