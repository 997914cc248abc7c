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

use super::component::Component;
use super::polling::Polling;
use super::{Life, Tender, TenderError, syscalls};
use crate::board::SharedBoard;
use crate::control::State;
use crate::disk::DiskCalls;
use crate::grant::Grant;
use crate::kit::{Brief, Readiness, Role};
use crate::poller::{Poller, Source};
use crate::port::Port;
use crate::requests::Requests;

const FIRST_PROBE_PATIENCE: Duration = Duration::from_secs(5);

/// Runs a tender for the supervisor on standard input. The process must have no other thread.
pub fn run(version: &str, embedded_image: &[u8]) -> Result<(), TenderError> {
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
        tender.port.expect_kicks();
        tender.disk.flush_now();
        tender.board.set_state(State::Stopped);
    }
    Ok(())
}

fn prepare(
    brief: &Brief,
    version: &str,
    embedded_image: &[u8],
) -> Result<(Tender, Readiness), TenderError> {
    let (kit, config) = (&brief.kit, &brief.kit.config);
    rustix::thread::set_name(c"bulkhead-tender").map_err(io::Error::from)?;
    let monitor = Monitor::new(config.isolation, config.confinement)?;
    let board = Rc::new(SharedBoard::open(kit.board.clone())?);
    let epitaph = SharedBoard::open(kit.board.clone())?;
    std::panic::set_hook(Box::new(move |panic| epitaph.leave_last_words(&panic.to_string())));
    let termination = SignalFd::with_flags(
        &SigSet::from(Signal::SIGTERM),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )
    .map_err(io::Error::from)?;
    let handle = kit.disk.reopen(&config.disk).map_err(TenderError::Reopen)?;
    let disk = DiskCalls::new(&kit.disk, handle, &config.disk, Rc::clone(&board))
        .map_err(TenderError::Uring)?;
    let poller = Poller::new()?;
    for source in [monitor.doorbell(), disk.completions(), kit.bell.as_fd()] {
        poller.watch_forever(source, Source::Ring)?;
    }
    poller.watch_forever(&termination, Source::Socket)?;

    config.confinement.apply()?;
    keeper::start()?;
    monitor.allow_syscalls(syscalls::allowed()?)?.enforce()?;

    let file = brief
        .image
        .clone()
        .map_or_else(|| memory::immutable_file("bulkhead-image", embedded_image), Ok)?;
    let image = read_image(&file)?;
    let image_digest = image.digest().iter().map(|byte| format!("{byte:02x}")).collect();
    // One from before a change of the window's version is of no use, and no obstacle.
    let previous = brief.previous_image.as_ref().and_then(|file| read_image(file).ok());
    let previous = previous.filter(|previous| previous.digest() != image.digest());
    let mut component = Component::new(monitor, image, previous, kit.disk.settings(&config.disk))?;
    prove(&mut component)?;

    let device = Rc::new(kit.disk.device(&config.disk));
    let now = clock::now();
    let tender = Tender {
        policy: config.policy,
        grant: Grant { disk_bytes: kit.disk.bytes, read_only: config.disk.read_only },
        port: Port::new(
            Rc::clone(&device),
            kit.listener.clone(),
            kit.conversation.clone(),
            Rc::clone(&board),
            poller.clone(),
        ),
        device,
        board,
        poller,
        disk,
        requests: Requests::default(),
        waiting: VecDeque::new(),
        life: Life::Inheriting { since: now },
        birth: (now, 0),
        post_mortem: None,
        down: false,
        detector: Detector::new(config.policy.hang_budget, now),
        escalation: Escalation::new(component.has_other_image()),
        component,
        throttled_until: Duration::ZERO,
        injection: None,
        polling: Polling::new(config.policy.poll_limit),
        stopping: false,
        termination,
        roles: kit.roles.clone(),
    };
    Ok((tender, Readiness { version: version.into(), image: file, image_digest }))
}

fn read_image(file: &Fd) -> Result<Image, TenderError> {
    Ok(Image::parse(&memory::read_whole(file)?, bulkhead_abi::disk::SERVICE)?)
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
