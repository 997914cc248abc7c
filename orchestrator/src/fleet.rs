//! Every backend that this user runs on the host, under a daemon or not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bulkhead_backends::control::{Client, ControlError, Request, Status};
use bulkhead_backends::supervisor::DEPUTY_ARGS;
use bulkhead_host::locked;

/// So many backends that do not answer cost one wait together.
const ASKERS: usize = 32;

pub struct Member {
    /// No two have the same.
    pub name: String,
    pub control: PathBuf,
    pub status: Result<Status, ControlError>,
}

/// A backend's deputy has its control socket for an argument, so none has to register anywhere.
pub fn discover() -> BTreeSet<PathBuf> {
    let prefix = format!("bulkhead\0{}\0", DEPUTY_ARGS.join("\0"));
    let user = rustix::process::geteuid().as_raw();
    let owner = format!("\nUid:\t{user}\t{user}\t");
    let control = |proc: &Path| {
        // First, since a process can keep the reader of its arguments waiting.
        fs::read_to_string(proc.join("status")).ok().filter(|status| status.contains(&owner))?;
        let command = fs::read_to_string(proc.join("cmdline")).ok()?;
        let path = Path::new(command.strip_prefix(&prefix)?.strip_suffix('\0')?);
        // One in a container has its socket where this process cannot see it.
        (path.symlink_metadata().ok()?.uid() == user).then(|| path.into())
    };
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| control(&entry.path()))
        .collect()
}

/// Asks those that are discovered and those that are expected. The latter have names even if they are silent.
pub fn survey(expected: BTreeMap<PathBuf, String>, request: &Request) -> Vec<Member> {
    let mut all: BTreeMap<_, _> = discover().into_iter().map(|control| (control, None)).collect();
    all.extend(expected.into_iter().map(|(control, name)| (control, Some(name))));
    ask(all, request)
}

pub fn ask(backends: BTreeMap<PathBuf, Option<String>>, request: &Request) -> Vec<Member> {
    let (askers, left, members) =
        (ASKERS.min(backends.len()), Mutex::new(backends.into_iter()), Mutex::new(Vec::new()));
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
        (1..askers).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, ask_next));
        ask_next();
    });
    let mut members = std::mem::take(&mut *locked(&members));
    members.sort_by(|a, b| (&a.name, &a.control).cmp(&(&b.name, &b.control)));
    for namesakes in
        members.chunk_by_mut(|a, b| a.name == b.name).filter(|namesakes| namesakes.len() > 1)
    {
        namesakes
            .iter_mut()
            .for_each(|member| member.name += &format!(" at {}", member.control.display()));
    }
    members
}
