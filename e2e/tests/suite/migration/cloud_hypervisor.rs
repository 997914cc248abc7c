//! What runs in the emulated host to snapshot and migrate a guest of Cloud Hypervisor's.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use bulkhead_chaos::test_bed::guest::{self, ECHO_PORT, serve_echo};
use bulkhead_e2e::backend::{Backend, Site};
use bulkhead_e2e::eventually;
use bulkhead_e2e::namespace::ip;
use bulkhead_e2e::qemu::Console;
use serde_json::{Value, json};

use super::shares::beside;
use super::with_faults;
use crate::disk::slow_down;
use crate::guests::await_progress;
use crate::nested::{EMULATED_TIMEOUT, note_progress};

/// A Cloud Hypervisor that is run by hand, since the daemon neither migrates nor snapshots a machine.
struct CloudHypervisor {
    console: Console,
    api: PathBuf,
}

impl CloudHypervisor {
    fn start(api: PathBuf, flags: &[&str]) -> Self {
        let mut command = Command::new("cloud-hypervisor");
        command.arg("--api-socket").arg(&api).args(["--log-file", "/dev/console"]);
        // A debug build of Cloud Hypervisor cannot finish a migration under its own seccomp filters.
        command.args(["--seccomp", "log"]).args(flags);
        Self { console: Console::spawn(command), api }
    }

    /// Boots the test bed's guest. `devices` is flags, which spaces separate.
    fn boot(api: PathBuf, devices: &str) -> Self {
        let cmdline = format!("--cmdline=console=ttyS0 quiet {}", guest::KERNEL_ARGUMENTS);
        let flags = "--kernel /guest/kernel --initramfs /guest/initramfs --memory size=256M,shared=on \
            --serial tty --console off";
        let flags = flags.split_whitespace().chain(devices.split(' ')).chain([&*cmdline]);
        let mut vmm = Self::start(api, &Vec::from_iter(flags));
        vmm.console.expect(guest::READY, EMULATED_TIMEOUT / 2);
        vmm
    }

    /// A local migration passes the memory's file on, and copies none of it.
    fn migrate_to(&self, next: &Self, socket: &Path, is_local: bool) {
        let url = format!("unix:{}", socket.display());
        let received = next.begin("receive-migration", &json!({"receiver_url": url}));
        eventually("the destination listens", || socket.exists().then_some(()));
        self.ask("send-migration", &json!({"destination_url": url, "local": is_local}));
        Self::finish(received);
    }

    /// Sends an API request, and returns the connection on which the answer will come.
    fn begin(&self, action: &str, body: &Value) -> UnixStream {
        let mut api = eventually("its API listens", || UnixStream::connect(&self.api).ok());
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let len = body.len();
        write!(api, "PUT /api/v1/vm.{action} HTTP/1.1\r\nContent-Length: {len}\r\n\r\n{body}")
            .unwrap();
        api
    }

    #[track_caller]
    fn finish(mut api: UnixStream) {
        let mut answer = [0; 4096];
        let len = api.read(&mut answer).unwrap();
        let answer = String::from_utf8_lossy(&answer[..len]);
        assert!(answer.starts_with("HTTP/1.1 20"), "{answer}");
    }

    #[track_caller]
    fn ask(&self, action: &str, body: &Value) {
        Self::finish(self.begin(action, body));
    }
}

pub fn migrate_locally_and_restore() {
    let backend = Backend::start(&["--hang-budget", "250ms"]);
    let disk = format!("--disk vhost_user=true,socket={}", backend.socket.display());
    let mut vmm = CloudHypervisor::boot(backend.path("api"), &disk);
    // Each call gets a different delay, so requests complete out of order.
    slow_down(&backend, Duration::from_millis(500));
    for round in 0..4 {
        await_progress(&backend.control, 100);
        let next = CloudHypervisor::start(backend.path(&format!("api{round}")), &[]);
        let place = backend.path(&format!("move{round}"));
        if round % 2 == 0 {
            vmm.migrate_to(&next, &place, true);
        } else {
            fs::create_dir(&place).unwrap();
            let url = format!("file://{}", place.display());
            vmm.ask("pause", &Value::Null);
            vmm.ask("snapshot", &json!({"destination_url": url}));
            vmm.console.kill();
            next.ask("restore", &json!({"source_url": url}));
            next.ask("resume", &Value::Null);
            fs::remove_dir_all(&place).unwrap();
        }
        vmm = next;
    }
    await_progress(&backend.control, 100);
    slow_down(&backend, Duration::ZERO);
    vmm.console.assert_clean();
}

/// Migrates over a socket, so that the memory is copied, and to other backends. It moves only once, since a
/// Cloud Hypervisor that has received a VM forgets that its backends can log.
pub fn migrate_between_backends() {
    const PATIENT: [&str; 2] = ["--hang-budget", "250ms"];
    let site = Site::default();
    let flags = [&["--migratable"], &PATIENT[..]].concat();
    let disks = [(); 2].map(|()| Site::with_image(&site.image).serve(&flags));
    let share = Backend::share(1, &flags);
    let shares = [beside(&share, &PATIENT), share];
    let switch = Backend::switch(2, &[&["--tap", "sw0"], &PATIENT[..]].concat());
    ip("address add 10.7.0.1/24 dev sw0\nlink set sw0 up\n");
    let listener = TcpListener::bind(("10.7.0.1", ECHO_PORT)).unwrap();
    std::thread::spawn(|| serve_echo(listener));
    // A destination connects to the paths that its source had, so those lead to the next side's sockets.
    let [disk, files, net] = ["disk", "files", "net"].map(|name| site.path(name));
    let link_to = |side: usize| {
        let sockets = [&disks[side].socket, &shares[side].socket, &switch.port(side)];
        for (socket, link) in sockets.into_iter().zip([&disk, &files, &net]) {
            let _ = fs::remove_file(link);
            symlink(socket, link).unwrap();
        }
    };
    link_to(0);
    let mut vmm = CloudHypervisor::boot(
        site.path("api"),
        &format!(
            "--disk vhost_user=true,socket={} --fs tag=work,socket={} --net vhost_user=true,socket={}",
            disk.display(),
            files.display(),
            net.display()
        ),
    );
    vmm.console.shell("ip address add 10.7.0.2/24 dev eth0");
    vmm.console.talk_to("10.7.0.1");
    vmm.console.churn("work");
    let await_guest = |side: usize| {
        [&disks[side], &shares[side], &switch].map(|backend| await_progress(&backend.control, 30))
    };
    await_guest(0);
    link_to(1);
    let mut next = CloudHypervisor::start(site.path("next"), &[]);
    let backends = [&disks[0], &disks[1], &shares[0], &shares[1], &switch];
    let faults = with_faults(
        || vmm.migrate_to(&next, &site.path("move"), false),
        |fault| backends.map(|backend| backend.control.inject(fault).unwrap()).len(),
    );
    note_progress(&format!("[moved through {faults} faults]"));
    await_guest(1);
    next.console.assert_clean_after_moving();
}
