//! The two processes: starting a worker and hearing its reports, and the `main` of a worker and of a fetcher.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use bulkhead_backends::Arrivals;
use bulkhead_host::ipc;
use bulkhead_host::process::await_readable;
use bulkhead_host::program::Child;

use crate::confine::confine;
use crate::error::{Failure, Reason, RepositoryError, Result};
use crate::fetch::{self, FetchJob, FetchStatus, RestoredFiles};
use crate::job::{Job, Report, Reporter};
use crate::location::Location;
use crate::store::Store;
use crate::{backup, catalog, collect, pace, verify};

/// When its command line starts with these words, the program must call [`run_worker`].
pub const WORKER_ARGS: [&str; 2] = ["internal", "repository"];
/// When its command line is these words and a path, the program must call [`run_fetcher`].
pub const FETCHER_ARGS: [&str; 2] = ["internal", "fetch"];

/// How often a request is repeated in a long job, and where a failure should be reported soon.
const PATIENT_RETRIES: usize = 15;
const QUICK_RETRIES: usize = 3;
/// Guests come first, so a long job gets only a small share of a processor that one of them wants.
const NICENESS: i32 = 15;
const RECHECK: Duration = Duration::from_millis(50);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REPORT_BYTES: u64 = 32 << 20;

/// Runs a job in a worker, and passes its reports to `hear`. That is also called every few milliseconds with none, and
/// the worker is killed once it returns false.
pub fn run_job(
    location: &Location,
    job: Job,
    mut hear: impl FnMut(Option<Report>) -> bool,
) -> Result<(), Failure> {
    let failure = |message: &str| Failure { reason: Reason::WorkerFailed, message: message.into() };
    let (_socket, _worker, mut reports) = start_worker(location, job)?;
    loop {
        let mut report = None;
        let pipe = reports.get_ref().as_fd();
        if !reports.buffer().is_empty() || await_readable(&[pipe], Some(RECHECK)) {
            let mut line = Vec::new();
            let _ = (&mut reports).take(MAX_REPORT_BYTES).read_until(b'\n', &mut line);
            let parsed = serde_json::from_slice(&line);
            report = Some(parsed.map_err(|_| failure("the repository's worker has died"))?);
        }
        if let Some(Report::Ended(outcome)) = report {
            return outcome;
        }
        if !hear(report) {
            return Err(failure("it was cancelled"));
        }
    }
}

fn start_worker(
    location: &Location,
    job: Job,
) -> Result<(impl AsFd + use<>, Child, BufReader<io::PipeReader>)> {
    let (socket, theirs) = ipc::pair()?;
    let (reports, output) = io::pipe()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("bulkhead").args(WORKER_ARGS).arg(job.name()).process_group(0).env_clear();
    command.stdin(theirs).stdout(output).current_dir("/");
    let worker = Child::spawn(command)?;
    ipc::send_large(&socket, &(location, job))?;
    Ok((socket, worker, BufReader::new(reports)))
}

impl Job {
    /// What `ps` shows.
    fn name(&self) -> &'static str {
        match self {
            Self::List { .. } => "list",
            Self::Read(_) => "read",
            Self::Back(_) => "backup",
            Self::Delete(..) => "delete",
            Self::Unpin(_) => "unpin",
            Self::Fetch(_) => "fetch",
            Self::Collect => "collect",
            Self::Verify(_) => "verify",
        }
    }

    fn is_long(&self) -> bool {
        matches!(self, Self::Back(_) | Self::Fetch(_) | Self::Collect | Self::Verify(_))
    }

    async fn run(
        self,
        store: &Store,
        files: Option<RestoredFiles>,
        report: Reporter<'_>,
    ) -> Result<()> {
        report(Report::Identified(store.identify(matches!(self, Self::List { .. })).await?));
        match self {
            Self::List { namespaces, known } => {
                catalog::list(store, &namespaces, known, report).await
            }
            Self::Read(name) => catalog::read(store, &name, report).await,
            Self::Back(job) => backup::back_up(store, &job, report).await,
            Self::Delete(name, id) => catalog::delete(store, &name, &id).await,
            Self::Unpin(pin) => catalog::unpin(store, &pin).await,
            Self::Fetch(job) => {
                fetch::fetch(store, &job, &files.expect("they were opened for it")).await
            }
            Self::Collect => collect::collect(store, report).await,
            Self::Verify(only) => verify::verify(store, only, report).await,
        }
    }
}

/// Runs `work`, and leaves behind any thread that is still blocked.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Does the job that arrives on standard input, and reports on standard output. It ends when that input is closed.
pub fn run_worker() -> io::Result<()> {
    rustix::thread::set_name(c"bulkhead-repo")?;
    let due = Cell::new(Instant::now());
    let last_progress = Cell::new(None);
    let write = |report: &Report| {
        let line = serde_json::to_string(report).unwrap_or_default() + "\n";
        let _ = io::stdout().write_all(line.as_bytes());
    };
    let report = |report: Report| {
        if !matches!(report, Report::Reading { .. } | Report::Checking { .. }) {
            last_progress.take().iter().chain([&report]).for_each(write);
        } else if Instant::now() < due.get() {
            last_progress.set(Some(report));
        } else {
            due.set(Instant::now() + PROGRESS_INTERVAL);
            last_progress.take();
            write(&report);
        }
    };
    let work = || {
        let (location, job): (Location, Job) = ipc::receive_large(io::stdin())?;
        let store = location.open(if job.is_long() { PATIENT_RETRIES } else { QUICK_RETRIES })?;
        if job.is_long() {
            let _ = rustix::process::nice(NICENESS);
            pace::prepare()?;
        }
        let files = match &job {
            Job::Fetch(job) => {
                let open = RestoredFiles::open(job, Arrivals::open(&job.dir, true)?);
                Some(open.map_err(RepositoryError::Local)?)
            }
            _ => None,
        };
        confine(&location)?;
        bulkhead_host::thread_builder().spawn(|| {
            await_readable(&[io::stdin().as_fd()], None);
            std::process::exit(1)
        })?;
        block_on(job.run(&store, files, &report))
    };
    report(Report::Ended(work().map_err(Failure::from)));
    Ok(())
}

/// Does the [`FetchJob`] in this file. Its failures go to the arrival map, where the daemon finds them.
pub fn run_fetcher(job: &Path) -> io::Result<()> {
    rustix::thread::set_name(c"bulkhead-fetch")?;
    let job: FetchJob = serde_json::from_slice(&std::fs::read(job)?)?;
    let arrivals = Arrivals::open(&job.dir, true)?;
    let work = || {
        let files = RestoredFiles::open(&job, arrivals.clone()).map_err(RepositoryError::Local)?;
        let store = job.location.open(QUICK_RETRIES)?;
        confine(&job.location)?;
        block_on(fetch::fetch(&store, &job, &files))
    };
    if let Err(error) = work() {
        FetchStatus::report(&arrivals, error);
    }
    Ok(())
}
