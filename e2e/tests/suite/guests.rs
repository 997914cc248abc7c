//! Real Linux under QEMU.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bulkhead::demo::await_progress;
use bulkhead::demo::guest::{self, Report};
use bulkhead::linux::{Accelerator, Console, Kernel, QEMU, qemu_command, vhost_user_disk};
use bulkhead_backends::control::Fault;
use bulkhead_e2e::backend::{Backend, bulkhead, program};
use bulkhead_e2e::{PATIENCE, run};

use crate::disk::slow_down;

crate::tests! {
    the_demo_passes [Program(QEMU)],
    a_guest_survives_pauses_and_reboots [Program(QEMU)],
    a_guest_survives_total_loss [Program(QEMU)],
}

fn the_demo_passes() {
    let output = run(bulkhead().arg("demo"));
    let totals = output.lines().find_map(|line| line.strip_prefix("all ")).unwrap();
    let [faults, with_replay] =
        [0, 1].map(|column| totals.split_whitespace().nth(column).unwrap().parse::<u32>().unwrap());
    assert!(
        faults >= 50 && with_replay > faults / 2 && output.contains("noticed nothing"),
        "{output}"
    );
}

fn boot(backend: &Backend) -> Console {
    let (kernel, initramfs) = (Kernel::get(|_| {}).unwrap(), backend.path("initramfs"));
    guest::write_initramfs(&initramfs, &kernel, &program()).unwrap();
    let mut qemu =
        qemu_command(Accelerator::best(), &kernel, &initramfs, 256, guest::KERNEL_ARGUMENTS);
    qemu.args([
        "-smp",
        "2",
        "-qmp",
        &format!("unix:{},server=on,wait=off", backend.path("qmp").display()),
    ]);
    qemu.args(vhost_user_disk(&backend.socket, 2));
    let mut console = Console::spawn(qemu).unwrap();
    console.expect(guest::READY, PATIENCE).unwrap();
    console
}

pub fn assert_clean(console: &mut Console) -> Report {
    let report = Report::collect(console).unwrap();
    assert!(report.is_clean(), "{report:?}");
    print!("[{:?}] ", report.tally);
    report
}

fn a_guest_survives_pauses_and_reboots() {
    let backend = Backend::start(&["--serial", "volume-7", "--cache", "direct"]);
    let mut console = boot(&backend);
    let monitor = UnixStream::connect(backend.path("qmp")).unwrap();
    let mut answers = BufReader::new(&monitor).lines().map(Result::unwrap);
    let mut tell_qemu = |command: &str| {
        writeln!(&monitor, r#"{{"execute": "{command}"}}"#).unwrap();
        assert!(
            answers
                .find(|line| line.contains("\"return\"") || line.contains("\"error\""))
                .unwrap()
                .contains("return")
        );
    };
    tell_qemu("qmp_capabilities");
    slow_down(&backend, Duration::from_millis(5));
    for _ in 0..5 {
        await_progress(&backend.control, 100).unwrap();
        tell_qemu("stop");
        backend.inject(Fault::KillTender);
        tell_qemu("cont");
    }
    assert_eq!(assert_clean(&mut console).serial, "volume-7");

    // Firmware and kernel negotiate anew on the same connection, the second time under load.
    for _ in 0..2 {
        tell_qemu("system_reset");
        console.expect(guest::READY, PATIENCE).unwrap();
        await_progress(&backend.control, 500).unwrap();
    }
    assert_clean(&mut console);
    assert_eq!(backend.status().last_port_error, None);
}

/// Kills every process of the backend while completions are out of order, and runs it again.
pub fn lose_everything(backend: &mut Backend, times: u32) {
    let mut replayed = 0;
    for _ in 0..times {
        slow_down(backend, Duration::from_millis(100));
        await_progress(&backend.control, 50).unwrap();
        backend.kill_all();
        backend.run_again();
        await_progress(&backend.control, 100).unwrap();
        replayed += backend.status().requests_replayed;
    }
    print!("[{replayed} replayed] ");
    assert!(replayed >= times.into());
}

fn a_guest_survives_total_loss() {
    let mut backend = Backend::start(&[]);
    let mut console = boot(&backend);
    lose_everything(&mut backend, 5);
    assert_clean(&mut console);
}
