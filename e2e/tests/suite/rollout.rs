//! Replacing the tender binary and the component image under load.

use std::fs;
use std::process::Command;

use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Backend, backend_program, bulkhead, kill, program};
use bulkhead_e2e::load::Load;
use bulkhead_e2e::tenant::Tenant;
use bulkhead_e2e::{TIMEOUT, run};
use bulkhead_images::faulty::{LEAKY, PICKY, STILLBORN, UNWRITABLE};
use bulkhead_recovery::Cause;

use crate::command_line::{assert_has, refusal};

crate::tests! {
    restart_upgrade_and_undo_go_unnoticed [Root],
    an_upgrade_to_a_bulkhead_runs_the_backend_beside_it [Root],
    a_release_that_cannot_start_changes_nothing,
    a_release_that_fails_under_load_is_rolled_back,
    a_tender_that_dies_on_probation_is_rolled_back [Root],
    a_rollout_is_undone_when_its_supervisor_dies [Root],
    undo_ends_a_probation [Root],
    a_request_that_the_new_image_fails_is_served_by_the_previous_one,
}

fn rollout(backend: &Backend, arguments: &[&str]) -> Command {
    let mut command = bulkhead();
    command.arg("rollout").args(arguments).arg(&backend.control_socket);
    command
}

/// The binaries that the tender and the standby run. Only root may look at a confined process.
fn binaries(backend: &Backend) -> [String; 2] {
    let status = backend.await_whole();
    [status.tender_pid, status.standby_pid].map(|pid| {
        let binary = fs::read_link(format!("/proc/{}/exe", pid.unwrap())).unwrap();
        binary.file_name().unwrap().to_str().unwrap().trim_end_matches(" (deleted)").to_owned()
    })
}

/// The name of the file that a backend's processes start from.
fn installed() -> &'static str {
    if backend_program().is_some() { "bulkhead-backend" } else { "bulkhead" }
}

fn copy_of_binary(backend: &Backend) -> String {
    run(Command::new("cp").arg(program()).arg(backend.path("next")));
    backend.path("next").to_str().unwrap().into()
}

fn restart_upgrade_and_undo_go_unnoticed() {
    let backend = Backend::start(&[]);
    let (load, first) = (Load::start(&backend.socket), backend.await_whole());
    assert_has(&refusal(&mut rollout(&backend, &["undo"])), "no earlier revision");
    run(&mut rollout(&backend, &["restart"]));
    assert_eq!(backend.status().tender_pid, first.standby_pid);

    let next = copy_of_binary(&backend);
    assert_has(
        &run(&mut rollout(&backend, &["upgrade", "--binary", &next, "--probation", "200ms"])),
        "revision 2",
    );
    run(Command::new("touch").arg(&next));
    fs::remove_file(next).unwrap();
    backend.inject(Fault::KillTender);
    assert_eq!(binaries(&backend), ["next", "next"]);

    let image = backend.write("leaky", LEAKY);
    run(&mut rollout(&backend, &["upgrade", "--image", &image, "--probation", "200ms"]));
    assert_ne!(backend.status().release.image_sha256, first.release.image_sha256);
    assert_eq!(binaries(&backend), ["next", "next"]);
    run(&mut rollout(&backend, &["undo", "--probation", "0"]));
    assert_eq!(backend.status().release.image_sha256, first.release.image_sha256);
    run(&mut rollout(&backend, &["upgrade", "--probation", "0"]));
    assert_eq!(binaries(&backend), [installed(); 2]);

    let last = backend.status();
    assert_eq!((last.release.revision, last.supervisor_pid), (5, backend.foreground.process.pid()));
    load.finish();
}

fn an_upgrade_to_a_bulkhead_runs_the_backend_beside_it() {
    let backend = Backend::start(&[]);
    let next = copy_of_binary(&backend);
    for (binary, runs) in [(&*next, "next"), (program().to_str().unwrap(), installed())] {
        run(&mut rollout(&backend, &["upgrade", "--binary", binary, "--probation", "0"]));
        assert_eq!(binaries(&backend), [runs; 2]);
    }
}

fn a_release_that_cannot_start_changes_nothing() {
    let backend = Backend::start(&[]);
    let before = backend.await_whole();
    let [stillborn, text] =
        [backend.write("stillborn", STILLBORN), backend.write("text", b"hello")];
    for (flag, file, cause) in [
        ("--image", stillborn.as_str(), "stillborn"),
        ("--image", &text, "not a sealed image"),
        ("--image", "/bin/true", "not a sealed image"),
        ("--image", "/dev/zero", "not a regular file"),
        ("--binary", &text, "cannot run the binary"),
        ("--binary", "/bin/true", "not a Bulkhead"),
        ("--binary", "/no/such/file", "No such file"),
    ] {
        let message = refusal(&mut rollout(&backend, &["upgrade", flag, file]));
        assert_has(&message, "nothing has changed");
        assert_has(&message, cause);
    }
    let after = backend.status();
    assert_eq!(
        (after.tender_pid, after.standby_pid, after.generation),
        (before.tender_pid, before.standby_pid, 1)
    );
}

fn a_release_that_fails_under_load_is_rolled_back() {
    let backend = Backend::start(&[]);
    let (load, before) = (Load::start(&backend.socket), backend.status());
    let image = backend.write("unwritable", UNWRITABLE);
    let message =
        refusal(&mut rollout(&backend, &["upgrade", "--image", &image, "--probation", "1m"]));
    assert_has(&message, "(crash: regression");
    assert_has(&message, "rolled back");
    let rolled_back = backend.status();
    assert_eq!(rolled_back.recoveries.last().unwrap().cause, Cause::Rollback);
    assert_eq!(rolled_back.release.image_sha256, before.release.image_sha256);
    load.await_requests(10_000);
    assert_eq!(backend.status().generation, rolled_back.generation);
    load.finish();
}

/// Starts an upgrade with a long probation, and runs `disturb` during it. Returns the upgrade's error.
fn disturb_probation(disturb: impl FnOnce(&Backend)) -> String {
    let backend = Backend::start(&[]);
    let load = Load::start(&backend.socket);
    let mut upgrade =
        rollout(&backend, &["upgrade", "--binary", &copy_of_binary(&backend), "--probation", "5m"]);
    let upgrade = std::thread::spawn(move || refusal(&mut upgrade));
    backend.await_status("the new tender serves", |status| status.recovery_count == 1);
    assert_eq!(binaries(&backend), ["next", installed()]);
    assert_has(&refusal(&mut rollout(&backend, &["restart"])), "under way");
    disturb(&backend);
    let message = upgrade.join().unwrap();
    backend.await_status("the old release serves", |status| status.recovery_count == 2);
    assert_eq!(
        (binaries(&backend), backend.status().release.revision),
        ([installed(); 2].map(String::from), 1)
    );
    load.finish();
    message
}

fn a_tender_that_dies_on_probation_is_rolled_back() {
    assert_has(&disturb_probation(|backend| _ = kill(backend.status().tender_pid)), "rolled back");
}

fn undo_ends_a_probation() {
    let undo = |backend: &Backend| {
        assert!(backend.status().release.on_probation);
        assert_has(&run(&mut rollout(backend, &["undo"])), "revision 1");
    };
    assert_has(&disturb_probation(undo), "it was undone");
}

fn a_rollout_is_undone_when_its_supervisor_dies() {
    disturb_probation(|backend| {
        assert!(kill(Some(backend.status().supervisor_pid)).ends_within(TIMEOUT))
    });
}

fn a_request_that_the_new_image_fails_is_served_by_the_previous_one() {
    let backend = Backend::start(&[]);
    let mut tenant = Tenant::connect(&backend.socket);
    run(&mut rollout(
        &backend,
        &["upgrade", "--image", &backend.write("picky", PICKY), "--probation", "0"],
    ));
    tenant.write(bulkhead_faulty::CRASHING_OFFSET, &[1; 4096]);
    assert_eq!(tenant.read(bulkhead_faulty::CRASHING_OFFSET, 4096), [1; 4096]);
    let status = backend.status();
    assert!(status.release.on_previous_image && status.requests_poisoned == 0);
}
