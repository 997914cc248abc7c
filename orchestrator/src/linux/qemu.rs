use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::{Kernel, LinuxError};

pub const QEMU: &str = "qemu-system-x86_64";
const SHOWN_LINES: usize = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    /// A software KVM opens just the same, and cannot boot a stock kernel.
    pub fn best() -> Self {
        let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let is_hardware = cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"));
        if is_hardware && bulkhead_vmms::check_kvm().is_ok() { Self::Kvm } else { Self::Tcg }
    }
}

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
    // The kernel's timer check fails at random under emulation on a busy host.
    qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 no_timer_check {arguments}")]);
    qemu
}

pub fn vhost_user_disk(socket: &Path, queues: u16) -> [String; 4] {
    let path = socket.to_string_lossy().replace(',', ",,");
    [
        "-chardev".into(),
        format!("socket,id=disk,path={path},reconnect=1"),
        "-device".into(),
        format!("vhost-user-blk-pci,chardev=disk,num-queues={queues}"),
    ]
}

/// A running VMM, which is killed when this is dropped, and all that it prints.
pub struct Console {
    child: Child,
    keyboard: File,
    lines: Receiver<String>,
    pub transcript: Vec<String>,
}

impl Console {
    pub fn spawn(mut command: Command) -> Result<Self, LinuxError> {
        let ((reader, writer), (keyboard, terminal)) = (io::pipe()?, terminal()?);
        let child = command.stdin(terminal).stdout(writer.try_clone()?).stderr(writer).spawn();
        let child = child.map_err(|error| {
            LinuxError::Spawn(command.get_program().display().to_string(), error)
        })?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim_end().into()))
        });
        Ok(Self { child, keyboard, lines, transcript: Vec::new() })
    }

    /// Waits for a line with the marker, and returns the rest of it.
    pub fn expect(&mut self, marker: &str, patience: Duration) -> Result<String, LinuxError> {
        let deadline = Instant::now() + patience;
        while let Ok(line) =
            self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            let rest = line.split_once(marker).map(|(_, rest)| rest.trim().to_owned());
            self.transcript.push(line);
            if let Some(rest) = rest {
                return Ok(rest);
            }
        }
        Err(LinuxError::Silent(
            marker.into(),
            self.transcript[self.transcript.len().saturating_sub(SHOWN_LINES)..].join("\n"),
        ))
    }

    pub fn press_enter(&mut self) -> io::Result<()> {
        self.keyboard.write_all(b"\n")
    }
}

/// Both ends of a terminal. Cloud Hypervisor takes serial input from nothing else.
fn terminal() -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = openpt(flags)?;
    unlockpt(&keyboard)?;
    let terminal = ioctl_tiocgptpeer(&keyboard, flags)?;
    Ok((keyboard.into(), terminal))
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
