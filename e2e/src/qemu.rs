//! Running a VMM by hand, beside a backend that has no daemon.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_chaos::test_bed::guest::{CHURNING, EXITED, LAP, Lap, REPORT, Report, TALKING};
use bulkhead_host::process::Process;
use bulkhead_linux_images::Kernel;
use bulkhead_vmms::machine::{Accelerator, Vmm, open_terminal};
use rustix::process::Signal;

pub const QEMU: &str = "qemu-system-x86_64";

/// A machine with shared memory, as vhost-user needs, and its serial console on standard I/O.
pub fn qemu_command(
    accelerator: Accelerator,
    kernel: &Kernel,
    initramfs: &Path,
    mebibytes: u32,
    arguments: &str,
) -> Command {
    let mut qemu = Command::new(QEMU);
    qemu.args([
        "-accel",
        &accelerator.to_string(),
        "-M",
        "q35,memory-backend=ram",
        "-m",
        &mebibytes.to_string(),
    ]);
    qemu.args(["-object", &format!("memory-backend-memfd,id=ram,size={mebibytes}M,share=on")]);
    qemu.args(["-nodefaults", "-display", "none", "-serial", "stdio"]);
    qemu.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(initramfs);
    qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 no_timer_check {arguments}")]);
    qemu
}

/// The option of a socket that makes the installed QEMU reconnect.
pub fn reconnect_option() -> &'static str {
    bulkhead_vmms::machine::reconnect_option(Vmm::Qemu.version().unwrap())
}

/// A running program, which is killed when this is dropped, and all that it prints.
pub struct Console {
    child: Child,
    keyboard: File,
    lines: Receiver<String>,
    pub transcript: Vec<String>,
}

impl Console {
    pub fn spawn(mut command: Command) -> Self {
        let ((reader, writer), (keyboard, terminal)) =
            (io::pipe().unwrap(), open_terminal().unwrap());
        let child = command
            .stdin(terminal)
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim_end().into()))
        });
        Self { child, keyboard, lines, transcript: Vec::new() }
    }

    /// Waits for a line with the marker, and returns the rest of it.
    #[track_caller]
    pub fn expect(&mut self, marker: &str, timeout: Duration) -> String {
        match self.await_line(marker, timeout) {
            Some(rest) => rest,
            None => panic!("no {marker:?} after:\n{}", self.transcript.join("\n")),
        }
    }

    /// As [`Self::expect`], but returns nothing if the time runs out or the program ends.
    pub fn await_line(&mut self, marker: &str, timeout: Duration) -> Option<String> {
        let deadline = Instant::now() + timeout;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let line = self.lines.recv_timeout(left).ok()?;
            let rest = line.split_once(marker).map(|(_, rest)| rest.trim().to_owned());
            self.transcript.extend(Some(line).filter(|line| !line.contains("TCG doesn't support")));
            if rest.is_some() {
                return rest;
            }
        }
    }

    pub fn type_in(&mut self, keys: &[u8]) {
        self.keyboard.write_all(keys).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        Process::open(self.child.id() as i32).unwrap().signal(signal);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn exits_cleanly(&mut self) -> bool {
        crate::eventually("it has exited", || self.child.try_wait().unwrap()).success()
    }

    /// Types a line for the test bed's guest, and returns what follows the marker of its answer.
    #[track_caller]
    fn ask(&mut self, line: &str, marker: &str) -> String {
        self.type_in(format!("{line}\n").as_bytes());
        self.expect(marker, crate::TIMEOUT)
    }

    /// Whether the shell command succeeds in the test bed's guest.
    #[track_caller]
    pub fn succeeds(&mut self, command: &str) -> bool {
        self.ask(command, EXITED) == "0"
    }

    #[track_caller]
    pub fn shell(&mut self, command: &str) {
        assert!(self.succeeds(command), "{}", self.transcript.join("\n"));
    }

    /// Waits until the guest has a DHCP lease, and asserts that its `/lease` file says exactly `lease`.
    #[track_caller]
    pub fn expect_lease(&mut self, lease: &str) {
        self.shell(&format!(
            "until [ -s /lease ]; do sleep 0.1; done; cat /lease; grep -qx '{lease} *' /lease"
        ));
    }

    /// Has the test bed's guest start network traffic to `peer`: an address, optionally followed by the time between
    /// pings.
    #[track_caller]
    pub fn talk_to(&mut self, peer: &str) {
        self.ask(&format!("talk {peer}"), TALKING);
    }

    #[track_caller]
    pub fn churn(&mut self, tag: &str) {
        self.ask(&format!("churn {tag}"), CHURNING);
    }

    #[track_caller]
    pub fn lap(&mut self) -> Lap {
        serde_json::from_str(&self.ask("lap", LAP)).unwrap()
    }

    /// Ends the load of the test bed's guest, and insists that it has noticed nothing.
    #[track_caller]
    pub fn assert_clean(&mut self) -> Report {
        self.assert_clean_but_for(&[])
    }

    /// As [`Self::assert_clean`], but ignores the kernel messages that contain any of the `expected` strings.
    #[track_caller]
    pub fn assert_clean_but_for(&mut self, expected: &[&str]) -> Report {
        self.assert_clean_once_excused(|report| {
            report.kernel_log.retain(|line| !expected.iter().any(|words| line.contains(words)));
        })
    }

    /// As [`Self::assert_clean`], for a guest that has been saved or migrated. Each time, the answers to some of its
    /// pings may have gone to where it no longer was.
    #[track_caller]
    pub fn assert_clean_after_moving(&mut self) -> Report {
        self.assert_clean_once_excused(|report| {
            let traffic = report.traffic.as_mut().unwrap();
            assert!(traffic.pings_answered > traffic.pings / 2, "{traffic:?}");
            print!("[{} pings lost] ", traffic.pings - traffic.pings_answered);
            traffic.pings_answered = traffic.pings;
        })
    }

    #[track_caller]
    fn assert_clean_once_excused(&mut self, excuse: impl FnOnce(&mut Report)) -> Report {
        self.type_in(b"\n");
        let mut report: Report =
            serde_json::from_str(&self.expect(REPORT, crate::TIMEOUT * 2)).unwrap();
        excuse(&mut report);
        assert!(report.is_clean(), "{report:?}");
        if let Some(tally) = &report.tally {
            print!("[{tally:?}] ");
        }
        if let Some(files) = &report.files {
            print!("[files: {files:?}] ");
        }
        if let Some(traffic) = &report.traffic {
            print!("[{traffic:?}] ");
        }
        report
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.kill();
    }
}
