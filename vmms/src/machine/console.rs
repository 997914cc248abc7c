//! A machine's serial console: a log of bounded size, and a socket on which several clients can watch and type.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use bulkhead_host::locked;
use rustix::net::{SendFlags, send};

/// The console's socket, in the machine's directory.
pub const CONSOLE_SOCKET: &str = "console.sock";
/// The console's log, in the machine's directory. Older output is in the file of this name plus `.1`.
pub const CONSOLE_LOG: &str = "console.log";

const LOG_BYTES: u64 = 1 << 20;
const MAX_VIEWERS: usize = 32;

/// The connected viewers. Each socket belongs to the thread that reads its input, and closes when
/// that thread ends.
type Viewers = Mutex<Vec<Weak<UnixStream>>>;

/// Serves the console. The returned thread ends once the VMM has ended and its last output is in
/// the log.
pub fn serve(terminal: File) -> io::Result<JoinHandle<()>> {
    let _ = fs::remove_file(CONSOLE_SOCKET);
    let listener = UnixListener::bind(CONSOLE_SOCKET)?;
    let keyboard = terminal.try_clone()?;
    let viewers = Arc::<Viewers>::default();
    let for_relay = Arc::clone(&viewers);
    thread::Builder::new().spawn(move || {
        for viewer in listener.incoming().map_while(Result::ok).map(Arc::new) {
            let mut viewers = locked(&viewers);
            viewers.retain(|viewer| viewer.strong_count() > 0);
            if let Some(mut keyboard) =
                keyboard.try_clone().ok().filter(|_| viewers.len() < MAX_VIEWERS)
            {
                viewers.push(Arc::downgrade(&viewer));
                let _ =
                    thread::Builder::new().spawn(move || io::copy(&mut &*viewer, &mut keyboard));
            }
        }
    })?;
    thread::Builder::new().spawn(move || relay(terminal, &for_relay))
}

fn relay(mut terminal: File, viewers: &Viewers) {
    let mut log = None;
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = terminal.read(&mut buffer) {
        // Neither a full disk nor a slow viewer may hold up the guest.
        log = append(log, &buffer[..len]).ok();
        for viewer in locked(viewers).iter().filter_map(Weak::upgrade) {
            let _ = send(&*viewer, &buffer[..len], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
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
