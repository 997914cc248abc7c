//! `bulkhead teardown`: stops every machine and backend that a daemon has left running. The objects and their data
//! stay, so the next daemon starts everything again, as after a reboot.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Client, Request, State};
use bulkhead_backends::supervisor::remove_if_dead;
use bulkhead_client::state_dir::{CONTROL, default_state_dir};
use bulkhead_host::process;
use bulkhead_vmms::machine::{Launch, Runner, jailed_processes};

use super::error::DaemonError;
use super::fetcher::Fetcher;
use super::kinds::backend::handle::find_tenders;
use super::kinds::network::uplink;
use super::layout::{StateLayout, run_dirs};
use super::pki;
use super::reserve::Reserve;
use super::run_dir::RunDir;
use crate::fleet::{self, Member};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_millis(20);

/// The flags of `bulkhead teardown`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// That of the daemon, which must have been stopped [default: as for serve]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Change nothing; fail if a machine runs, or a VMM is attached to any backend of yours on this host
    #[arg(long, conflicts_with = "force")]
    check: bool,
    /// Shut the machines down first, and stop backends even under other VMMs
    #[arg(long)]
    force: bool,
}

/// Why a teardown was refused, or left something behind.
#[derive(Debug, thiserror::Error)]
pub enum TeardownError {
    #[error("there are tenants, and nothing was changed:\n  {}", .0.join("\n  "))]
    Tenants(Vec<String>),
    #[error("{0} is not a daemon's state directory")]
    NoStateDir(PathBuf),
    #[error("not everything stopped well:\n  {}", .0.join("\n  "))]
    Unclean(Vec<String>),
    #[error(transparent)]
    Daemon(#[from] DaemonError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn run(Options { state_dir, check, force }: Options) -> Result<(), TeardownError> {
    if let Some(typed) = state_dir.as_ref().filter(|dir| !is_state_dir(dir)) {
        return Err(TeardownError::NoStateDir(typed.clone()));
    }
    let dir = path::absolute(state_dir.unwrap_or_else(default_state_dir))?;
    if check {
        let run_dirs = run_dirs(&dir)?;
        let expected =
            controls(&run_dirs).map(|control| (control.clone(), control.display().to_string()));
        let unknown = fleet::discover();
        let silent = expected.filter(|(control, _)| !unknown.contains(control));
        refuse_tenants(&run_dirs, &fleet::ask_all(silent.collect(), &Request::Ping))?;
        return Ok(writeln!(io::stdout(), "no tenant is attached")?);
    }
    if is_state_dir(&dir) {
        stop_all(&dir, force)?;
    }
    Ok(writeln!(io::stdout(), "nothing of {} is running", dir.display())?)
}

/// Whether `dir` looks like a state directory. Teardown kills processes and removes files, so it must refuse a mistyped
/// path.
fn is_state_dir(dir: &Path) -> bool {
    ["run", "lock", pki::AUTHORITY_FILE].iter().all(|name| dir.join(name).exists())
}

pub fn stop_all(dir: &Path, force: bool) -> Result<(), TeardownError> {
    let layout = StateLayout::claim(dir, &Reserve::new(dir))?;
    let run_dirs = run_dirs(&layout.root)?;
    if !force {
        let backends: BTreeMap<_, _> = controls(&run_dirs).map(|control| (control, None)).collect();
        refuse_tenants(&run_dirs, &fleet::ask(backends, &Request::Ping))?;
    }
    // Stop the machines first, since a guest needs its disks until it has shut down.
    let (machines, backends): (Vec<_>, Vec<_>) =
        run_dirs.iter().partition(|run_dir| Launch::read(&run_dir.dir).is_ok());
    let failures =
        [all_at_once(&machines, stop_machine), all_at_once(&backends, stop_backend)].concat();
    if failures.is_empty() { Ok(()) } else { Err(TeardownError::Unclean(failures)) }
}

fn has_backend(run_dir: &RunDir) -> bool {
    run_dir.has_processes() || !find_tenders(run_dir).is_empty()
}

fn has_machine(run_dir: &RunDir) -> bool {
    Launch::read(&run_dir.dir).is_ok()
        && (run_dir.has_processes() || !jailed_processes(&run_dir.dir).is_empty())
}

fn controls(run_dirs: &[RunDir]) -> impl Iterator<Item = PathBuf> {
    run_dirs
        .iter()
        .filter(|run_dir| has_backend(run_dir))
        .map(|run_dir| run_dir.path(CONTROL))
        .filter(|control| control.exists())
}

fn refuse_tenants(run_dirs: &[RunDir], backends: &[Member]) -> Result<(), TeardownError> {
    let machine = |run_dir: &RunDir| {
        let name = Runner::find(&run_dir.dir).and_then(|runner| runner.machine());
        format!(
            "the machine {} runs",
            name.unwrap_or_else(|| format!("in {}", run_dir.dir.display()))
        )
    };
    // A share's domain is attached to its volume, but is not a tenant.
    let statuses = backends.iter().filter_map(|member| member.status.as_ref().ok());
    let under_shares: Vec<_> =
        statuses.filter_map(|status| status.domain.as_ref()?.volume.as_ref()).collect();
    let attached = |Member { name, status, .. }: &Member| match status {
        Err(_) => {
            Some(format!("{} does not answer, and may be serving a VMM", name.escape_debug()))
        }
        Ok(status) if status.state == State::FileMissing => {
            Some(format!("{} serves a file that is no longer at its path", name.escape_debug()))
        }
        Ok(status) => (status.has_vmm() && !under_shares.contains(&&status.socket))
            .then(|| format!("a VMM is attached to {}", name.escape_debug())),
    };
    let machines = run_dirs.iter().filter(|run_dir| has_machine(run_dir)).map(machine);
    let tenants: Vec<_> = machines.chain(backends.iter().filter_map(attached)).collect();
    if tenants.is_empty() { Ok(()) } else { Err(TeardownError::Tenants(tenants)) }
}

/// Runs `stop` on all the run directories in parallel, and returns the failures.
fn all_at_once(run_dirs: &[&RunDir], stop: fn(&RunDir) -> io::Result<()>) -> Vec<String> {
    thread::scope(|scope| {
        let stops: Vec<_> =
            run_dirs.iter().map(|run_dir| (run_dir, scope.spawn(move || stop(run_dir)))).collect();
        let failure = |(run_dir, stop): (&&RunDir, thread::ScopedJoinHandle<_>)| {
            let error: io::Error = Result::err(stop.join().ok()?)?;
            Some(format!("{}: {error}", run_dir.dir.display()))
        };
        stops.into_iter().filter_map(failure).collect()
    })
}

fn ends_within(timeout: Duration, is_running: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while is_running() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(RECHECK);
    }
    true
}

fn stop_machine(run_dir: &RunDir) -> io::Result<()> {
    let timeout = Launch::read(&run_dir.dir).map_err(io::Error::other)?.stop_timeout;
    // The runner kills its VMM when the timeout is over. Keep asking, since a runner that is
    // starting has no VMM yet.
    ends_within(timeout + KILL_TIMEOUT, || {
        if let Some(runner) = Runner::find(&run_dir.dir) {
            runner.request_stop();
        }
        run_dir.has_processes()
    });
    run_dir.kill_processes();
    process::kill_together(&jailed_processes(&run_dir.dir));
    ends_within(KILL_TIMEOUT, || has_machine(run_dir))
        .then_some(())
        .ok_or(io::Error::other("its VMM does not die"))
}

fn stop_backend(run_dir: &RunDir) -> io::Result<()> {
    let control = run_dir.path(CONTROL);
    // Wait for a backend that is starting to make its control socket.
    ends_within(KILL_TIMEOUT, || has_backend(run_dir) && !control.exists());
    let failure =
        match has_backend(run_dir).then(|| Client::new(&control).stop(false, DRAIN_TIMEOUT)) {
            Some(Err(error)) => Some(format!("killed, since {error}")),
            stopped => stopped.and_then(Result::ok).flatten(),
        };
    if has_backend(run_dir) {
        process::kill_together(&fleet::processes(&control));
        run_dir.kill_processes();
    }
    if !ends_within(KILL_TIMEOUT, || has_backend(run_dir)) {
        // Leave the firewall rules, since the backend's tap may still exist.
        return Err(io::Error::other("its processes do not die"));
    }
    Fetcher::of(run_dir).kill();
    remove_if_dead(&control);
    uplink::withdraw_rules(run_dir)?;
    failure.map_or(Ok(()), |failure| Err(io::Error::other(failure)))
}
