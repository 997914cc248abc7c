//! Finding and querying every backend that this user runs on the host, under a daemon or not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use bulkhead_backends::TENDER_ARGS;
use bulkhead_backends::control::{Client, ControlError, Request, Status};
use bulkhead_backends::domain::runner;
use bulkhead_backends::supervisor::{DEPUTY_ARGS, FD_STORE_ARGS};
use bulkhead_host::locked;
use bulkhead_host::process::{self, Process};

/// How many threads ask backends at first. They suffice for any number of backends that answer promptly.
const FIRST_ASKERS: usize = 32;
/// After this time each remaining backend gets its own thread, so silent backends time out
/// together.
const HEAD_START: Duration = Duration::from_millis(200);

/// One backend of the host, and its answer to a request.
pub struct Member {
    /// The backend's name, made unique among the results of one call.
    pub name: String,
    pub control: PathBuf,
    pub status: Result<Status, ControlError>,
}

/// Whether the process runs as this user. Check it before reading `cmdline`, which a process can
/// make block.
fn is_own(proc: &Path) -> bool {
    let owner = format!("\nUid:\t{0}\t{0}\t", rustix::process::geteuid().as_raw());
    fs::read_to_string(proc.join("status")).is_ok_and(|status| status.contains(&owner))
}

/// Returns the control sockets of this user's backends. Each deputy has its control socket as an
/// argument, so no registry is needed.
pub fn discover() -> BTreeSet<PathBuf> {
    let prefix = format!("bulkhead\0{}\0", DEPUTY_ARGS.join("\0"));
    let user = rustix::process::geteuid().as_raw();
    let control = |proc: &Path| {
        is_own(proc).then_some(())?;
        let command = fs::read_to_string(proc.join("cmdline")).ok()?;
        let path = Path::new(command.strip_prefix(&prefix)?.strip_suffix('\0')?);
        // Skip a socket that is missing or another user's. A backend in a container has its socket where this
        // process cannot see it.
        (path.symlink_metadata().ok()?.uid() == user).then(|| path.into())
    };
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| control(&entry.path()))
        .collect()
}

fn command(proc: &Path) -> String {
    fs::read_to_string(proc.join("cmdline")).unwrap_or_default()
}

/// The processes with these roles whose last argument is `control`.
fn children(control: &Path, roles: &[[&str; 2]]) -> Vec<Process> {
    let commands: Vec<_> = roles
        .iter()
        .map(|args| format!("bulkhead\0{}\0{}\0", args.join("\0"), control.display()))
        .collect();
    // Do not filter by user, since a confined process has its own. Skip processes in containers,
    // where the same path is another file.
    let own_depth = status_line(Path::new("/proc/self"), "NSpid:").len();
    process::find(|proc| {
        status_line(proc, "Name:").first().is_some_and(|name| name.starts_with("bulkhead"))
            && status_line(proc, "NSpid:").len() == own_depth
            && commands.contains(&command(proc))
    })
}

fn status_line(proc: &Path, name: &str) -> Vec<String> {
    let status = fs::read_to_string(proc.join("status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    line.split_whitespace().map(Into::into).collect()
}

pub fn store_processes(control: &Path) -> Vec<Process> {
    children(control, &[FD_STORE_ARGS])
}

/// All the processes of one backend, for when its supervisor cannot be asked.
pub fn processes(control: &Path) -> Vec<Process> {
    let mut found = children(control, &[TENDER_ARGS, runner::ARGS, DEPUTY_ARGS, FD_STORE_ARGS]);
    // The first supervisor's arguments vary, so it is found as the parent of the others.
    let parents: BTreeSet<_> =
        found.iter().filter_map(|child| child.status_field("PPid")).collect();
    found.extend(process::find(|proc| {
        parents.iter().any(|pid| proc.ends_with(pid.to_string()))
            && is_own(proc)
            && command(proc)
                .split('\0')
                .any(|word| word == "backend" || word.ends_with("virtiofsd"))
    }));
    found
}

/// Sends the request to the backends that [`discover`] finds, and to those in `expected`. That map gives each
/// control socket a name, which is used even if the backend does not answer.
pub fn ask_all(expected: BTreeMap<PathBuf, String>, request: &Request) -> Vec<Member> {
    let mut all: BTreeMap<_, _> = discover().into_iter().map(|control| (control, None)).collect();
    all.extend(expected.into_iter().map(|(control, name)| (control, Some(name))));
    ask(all, request)
}

pub fn ask(backends: BTreeMap<PathBuf, Option<String>>, request: &Request) -> Vec<Member> {
    let count = backends.len();
    let left = Mutex::new(backends.into_iter());
    let members = Mutex::new(Vec::new());
    let next = || locked(&left).next();
    let ask_next = || {
        while let Some((control, expected)) = next() {
            let status = Client::own(&control).ask(request);
            let named = status
                .as_ref()
                .ok()
                .map(|status| status.name.clone())
                .filter(|name| !name.is_empty());
            let name = expected.or(named).unwrap_or_else(|| control.display().to_string());
            locked(&members).push(Member { name, control, status });
        }
    };
    std::thread::scope(|scope| {
        // Nothing is sent. The channel closes when the first askers have all finished.
        let (working, finished) = mpsc::channel::<()>();
        for working in std::iter::repeat_n(working, count.min(FIRST_ASKERS)) {
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                ask_next();
                drop(working);
            });
        }
        let _ = finished.recv_timeout(HEAD_START);
        let unasked = locked(&left).len();
        if unasked > 0 {
            // Each thread has a connection open, so raise the limit on descriptors.
            let _ = process::allow_all_descriptors();
        }
        for _ in 1..unasked {
            let _ = std::thread::Builder::new().spawn_scoped(scope, ask_next);
        }
        ask_next();
    });
    let mut members = std::mem::take(&mut *locked(&members));
    members.sort_by(|a, b| (&a.name, &a.control).cmp(&(&b.name, &b.control)));
    for namesakes in
        members.chunk_by_mut(|a, b| a.name == b.name).filter(|namesakes| namesakes.len() > 1)
    {
        for member in namesakes {
            member.name += &format!(" at {}", member.control.display());
        }
    }
    members
}
