//! A machine's serial console: a log of bounded size, and any number of people typing.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use rustix::net::{SendFlags, send};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use super::{CONSOLE_LOG, CONSOLE_SOCKET};

const LOG_BYTES: u64 = 1 << 20;

/// Our end of a raw terminal, and the VMM's. Cloud Hypervisor takes serial input from nothing else.
pub fn open_terminal() -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let mut settings = tcgetattr(&theirs)?;
    settings.make_raw();
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    Ok((ours.into(), theirs))
}

/// The thread ends once the VMM has, and its last output is in the log.
pub fn serve(terminal: File) -> io::Result<JoinHandle<()>> {
    let _ = fs::remove_file(CONSOLE_SOCKET);
    let (listener, keyboard) = (UnixListener::bind(CONSOLE_SOCKET)?, terminal.try_clone()?);
    let (arrivals, arrived) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        for viewer in listener.incoming().flatten() {
            let (Ok(mut input), Ok(mut keyboard)) = (viewer.try_clone(), keyboard.try_clone())
            else {
                continue;
            };
            let _ = arrivals.send(viewer);
            let _ = thread::Builder::new().spawn(move || io::copy(&mut input, &mut keyboard));
        }
    })?;
    thread::Builder::new().spawn(move || relay(terminal, &arrived))
}

fn relay(mut terminal: File, arrived: &Receiver<UnixStream>) {
    let (mut viewers, mut log, mut buffer) = (Vec::new(), None, [0; 4096]);
    while let Ok(len @ 1..) = terminal.read(&mut buffer) {
        // Neither a full disk nor a slow viewer may hold up the guest.
        log = append(log, &buffer[..len]).ok();
        viewers.extend(arrived.try_iter());
        viewers.retain(|viewer| {
            let sent = send(viewer, &buffer[..len], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            matches!(sent, Ok(_) | Err(rustix::io::Errno::AGAIN))
        });
    }
}

fn append(log: Option<File>, output: &[u8]) -> io::Result<File> {
    let open = || File::options().create(true).append(true).open(CONSOLE_LOG);
    let mut log = log.map_or_else(open, Ok)?;
    if log.metadata()?.len() >= LOG_BYTES {
        fs::rename(CONSOLE_LOG, format!("{CONSOLE_LOG}.1"))?;
        log = open()?;
    }
    log.write_all(output).map(|()| log)
}
