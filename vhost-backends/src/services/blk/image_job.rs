//! An image job: a component of its own opens an image while none serves it, so that the host parses no
//! format at any time. Its *image job* is a tender with no port, which makes one call after the other.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command as Program, Stdio};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

pub use bulkhead_abi::blk::ImageJobKind;
use bulkhead_abi::blk::{
    DiskPage, DiskSettings, Layer, MAX_PASSPHRASE_BYTES, Op, SCRATCH_IN_WINDOW, SECTOR_BYTES,
};
use bulkhead_abi::{Call, Command, Event, HostError, Page, Request};
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::sandbox::confine::{ConfineError, Confinement, Reservation};
use bulkhead_host::sandbox::secret::Secret;
use bulkhead_host::{clock, describe, memory, staging};
use bulkhead_recovery::takeover::Fence;
use bulkhead_vmms::{Image, ImageError, Isolation, Monitor, VmmError};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use serde::{Deserialize, Serialize};
use vm_memory::{ReadVolatile, VolatileSlice};
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::grant::{BEYOND_DISK, DiskAction, DiskGrant, in_scratch};
use super::hold::Hold;
use super::host_call::{DiskOp, HostCall};
use super::image::DiskImage;
use super::page::{copy_journal, error_message};
use super::state::SharedDisk;
use super::syscalls;
use crate::shared::config::{DiskConfig, Format};
use crate::tender::grant::{Violation, require};
use crate::tender::sealed::Instance;
use crate::tender::start::EmbeddedImage;

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "image-job"];

/// Room for an image's tables, and for the clusters that faults leave to their claims.
const SLACK_BYTES: u64 = 256 << 20;
/// Of processor time: to derive a key, and for the whole of an image job that does not read the data.
const STEP_LIMIT: Duration = Duration::from_secs(60);
const IMAGE_JOB_LIMIT: Duration = Duration::from_secs(600);
const POLLING: Duration = Duration::from_micros(100);
const FENCE_RECHECK: Duration = Duration::from_millis(5);
const CANCEL_RECHECK: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum ImageJobError {
    /// In the words of the component or of its image job.
    #[error("{0}")]
    Relayed(String),
    #[error("cannot read the key file")]
    KeyFile(#[source] io::Error),
    #[error("the key file must have from 1 to {MAX_PASSPHRASE_BYTES} bytes")]
    KeyLength,
    #[error("this binary has no image of the disk service")]
    NoImage,
    #[error("the component crashed as it examined the image: {0}")]
    Crashed(String),
    #[error("examining the image takes too long")]
    TooSlow,
    #[error("the image job is no longer wanted")]
    Cancelled,
    #[error("the image job has died")]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Vmm(#[from] VmmError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn read_passphrase(key_file: &std::path::Path) -> Result<Secret, ImageJobError> {
    let mut passphrase = Secret::with_capacity(MAX_PASSPHRASE_BYTES + 1)?;
    File::open(key_file)
        .and_then(|file| passphrase.fill_from(file))
        .map_err(ImageJobError::KeyFile)?;
    match passphrase.bytes().len() {
        1..=MAX_PASSPHRASE_BYTES => Ok(passphrase),
        _ => Err(ImageJobError::KeyLength),
    }
}

/// The file of a [`Secret`], which the image job reads straight into its window.
#[derive(Serialize, Deserialize)]
struct Passphrase {
    file: Fd,
    bytes: usize,
}

/// What it finds goes to the image's shared state.
#[derive(Serialize, Deserialize)]
pub struct ImageJob {
    pub image: DiskImage,
    /// Its `bytes` is the size to grow to.
    pub config: DiskConfig,
    pub kind: ImageJobKind,
    pub isolation: Isolation,
    pub confinement: Confinement,
    /// For an export: each piece's offset and length, as native 64-bit words, and then its bytes.
    pub output: Option<Fd>,
    /// For a growth: the eventfd that wakes the tender.
    pub bell: Option<Fd>,
    /// Keeps the image job's user from others. It is not sent, since a confined process must not hold it.
    #[serde(skip)]
    pub user: Option<Reservation>,
}

/// An image job that is under way. It ends when this is dropped.
pub struct RunningImageJob {
    socket: OwnedFd,
    process: Option<Process>,
    _user: Option<Reservation>,
    /// It stays locked in memory until the image job has gone.
    _passphrase: Option<Secret>,
}

impl ImageJob {
    pub fn start(self) -> Result<RunningImageJob, ImageJobError> {
        let key_file = self.config.key_file.as_deref().filter(|_| self.kind.unlocks());
        let secret = key_file.map(read_passphrase).transpose()?;
        let passphrase = secret
            .as_ref()
            .map(|secret| Passphrase { file: secret.file().clone(), bytes: secret.bytes().len() });
        let ((socket, theirs), mut program) = (ipc::pair()?, Program::new("/proc/self/exe"));
        program.arg0("bulkhead").args(ARGS).arg(&self.config.image).process_group(0).env_clear();
        let child = program.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let job = RunningImageJob {
            socket,
            process: Process::open(child.id() as i32).ok(),
            _user: self.user.clone(),
            _passphrase: secret,
        };
        ipc::send(&job.socket, &(self, passphrase))?;
        Ok(job)
    }

    pub fn run(self) -> Result<(), ImageJobError> {
        self.start()?.finish()
    }
}

impl RunningImageJob {
    /// Kills the image job as soon as the image job is no longer wanted.
    pub fn finish_while(self, is_wanted: impl Fn() -> bool) -> Result<(), ImageJobError> {
        while !await_readable(&[self.as_fd()], Some(CANCEL_RECHECK)) {
            if !is_wanted() {
                return Err(ImageJobError::Cancelled);
            }
        }
        self.finish()
    }

    pub fn finish(self) -> Result<(), ImageJobError> {
        ipc::receive::<Result<(), String>>(&self.socket)?.map_err(ImageJobError::Relayed)
    }
}

/// Readable once it has finished.
impl AsFd for RunningImageJob {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for RunningImageJob {
    /// It has the image's locks until it has gone.
    fn drop(&mut self) {
        self.process.iter().for_each(Process::kill);
        self.process.iter().for_each(|process| _ = process.ends_within(STEP_LIMIT));
    }
}

/// Runs the image job on standard input. The process must have no other thread.
pub fn run(embedded_image: EmbeddedImage) -> Result<(), ImageJobError> {
    rustix::thread::set_name(c"bulkhead-image").map_err(io::Error::from)?;
    let (image_job, passphrase): (ImageJob, Option<Passphrase>) = ipc::receive(io::stdin())?;
    let result = set_up_and_run(&image_job, passphrase, embedded_image);
    Ok(ipc::send(io::stdin(), &result.map_err(|error| describe(&error)))?)
}

fn wait_unless_cancelled(time: Duration) -> Result<(), ImageJobError> {
    if await_readable(&[io::stdin().as_fd()], Some(time)) {
        Err(ImageJobError::Cancelled)
    } else {
        Ok(())
    }
}

fn set_up_and_run(
    image_job: &ImageJob,
    passphrase: Option<Passphrase>,
    embedded_image: EmbeddedImage,
) -> Result<(), ImageJobError> {
    let ImageJob { image, config, kind, .. } = image_job;
    let state = image.state()?;
    image.await_image_jobs()?;
    state.most_bytes.set(state.most_bytes.get().max(config.bytes.unwrap_or(0)));
    while matches!(kind, ImageJobKind::Open | ImageJobKind::Check)
        && image.reopen_cached(false)?.is_held_by_another()?
    {
        wait_unless_cancelled(FENCE_RECHECK)?;
    }
    let files: Vec<_> = [image.reopen_cached(!config.read_only)?.file.into()]
        .into_iter()
        .chain(image.backing.clone())
        .collect();
    let durable = image.description(!config.read_only, libc::O_DSYNC)?;
    let monitor = Monitor::new(image_job.isolation, image_job.confinement, image.has_keys)?;
    image_job.confinement.apply()?;
    monitor.allow_syscalls(syscalls::for_image_job()?)?.enforce()?;

    let bytes = embedded_image(DiskPage::SERVICE).ok_or(ImageJobError::NoImage)?;
    let program =
        Image::open(&memory::immutable_file("bulkhead-image", bytes)?, DiskPage::SERVICE)?;
    let snapshot = monitor.boot::<DiskPage>(&program)?;
    let mut component = Instance::start(monitor.sandbox(&snapshot)?)?;
    let calls = JobTender { monitor, image_job, files, durable, has_written: Cell::new(false) };
    if *kind == ImageJobKind::Grow {
        return calls.grow(&mut component, &state);
    }
    calls.examine(&mut component, &state, *kind, passphrase)?;
    calls.publish(&component, &state)
}

struct JobTender<'a> {
    monitor: Monitor,
    image_job: &'a ImageJob,
    files: Vec<Fd>,
    /// The image with `O_DSYNC`, so that a commit does not wait for all that a tenant has written.
    durable: File,
    has_written: Cell<bool>,
}

impl JobTender<'_> {
    /// Returns with the size unchanged if the requests could not be held.
    fn grow(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<(), ImageJobError> {
        let ImageJob { config, bell, .. } = self.image_job;
        let hold = Hold { state, bell: bell.as_ref() };
        let was_cut_short = hold.inherit();
        if was_cut_short {
            // The pool may no longer be zeros.
            state.journal.iter().for_each(|record| record.set([0; 2]));
        } else if config.bytes.is_none() {
            return Ok(());
        } else if self.extend(component, state)? {
            // The disk has done its part, so this hold waits only for the requests under way.
            if hold.begin().is_some() {
                let Layer { bytes, cluster_limit, .. } = component.page().layers.get(0);
                self.publish_size(state, bytes, || {
                    state.layers.set(0, Layer { bytes, cluster_limit, ..state.layers.get(0) })
                })?;
                state.epoch.add(1);
                hold.end();
            }
            return Ok(());
        } else {
            if self.can_write_header(state) {
                self.await_disk()?;
            }
            if !hold.begin().is_some_and(|held| hold.pin(held)) {
                return Ok(());
            }
        }
        let examined = self
            .drop_stale_pages()
            .and_then(|()| self.examine(component, state, ImageJobKind::Grow, None));
        if examined.is_err() && !was_cut_short && !self.has_written.get() {
            hold.end();
        }
        examined?;
        self.publish(component, state)?;
        state.epoch.add(1);
        hold.end();
        Ok(())
    }

    /// Grows the image while it is served. Returns false if qcow2 tables have to move for that.
    fn extend(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<bool, ImageJobError> {
        if !self.can_write_header(state) {
            return Ok(false);
        }
        self.examine(component, state, ImageJobKind::Extend, None)?;
        Ok(component.page().layers.get(0).bytes != 0)
    }

    /// Whether that is safe beside the tender's requests. A cached write to the header would undo
    /// a direct write to another cluster in the same page.
    fn can_write_header(&self, state: &SharedDisk) -> bool {
        let ImageJob { image, config, .. } = self.image_job;
        image.alignment == 1
            || config.format() != Format::Qcow2
            || u32::from(state.layers.get(0).cluster_bits) >= memory::PAGE_BYTES.ilog2()
    }

    /// A read that raced with a direct write may have left one.
    fn drop_stale_pages(&self) -> Result<(), ImageJobError> {
        if self.image_job.image.alignment > 1 {
            fadvise(&self.files[0], 0, None, Advice::DontNeed).map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// Briefs the component, and makes its calls until it has found the layers sound.
    fn examine(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
        kind: ImageJobKind,
        passphrase: Option<Passphrase>,
    ) -> Result<(), ImageJobError> {
        let ImageJob { image, config, .. } = self.image_job;
        let lengths = image.lengths()?;
        let page = component.page();
        let formats =
            [config.format()].into_iter().chain(config.backing.iter().map(|file| file.format));
        for (index, (format, &file_bytes)) in formats.zip(&lengths).enumerate() {
            let known = if kind.unlocks() { Layer::new_zeroed() } else { state.layers.get(index) };
            page.layers.set(index, Layer { format: format as u8, file_bytes, ..known });
        }
        if kind == ImageJobKind::Grow {
            copy_journal(state, page);
        }
        if let Some(Passphrase { file, bytes }) = &passphrase {
            let window = component.sandbox.window_bytes();
            window
                .subslice(SCRATCH_IN_WINDOW, *bytes)
                .and_then(|mut scratch| file.as_fd().read_exact_volatile(&mut scratch))
                .map_err(io::Error::other)?;
        }
        let (layers, wanted) = (self.files.len() as u8, config.bytes.unwrap_or(0));
        component.set_polling(POLLING);
        component.post(Event::Configure(transmute!(DiskSettings {
            layers,
            kind: kind as u8,
            passphrase_bytes: passphrase.map_or(0, |passphrase| passphrase.bytes as u32),
            ..image.settings(config, wanted)
        })));
        component.post(Event::Request(Request::default()));
        let bytes = lengths[0].saturating_add(wanted).saturating_add(SLACK_BYTES);
        self.serve(component, DiskGrant { bytes, read_only: config.read_only, layers })?;
        let page = component.page();
        match page.error_count.load(Acquire) {
            0 => Ok(()),
            _ => Err(ImageJobError::Relayed(error_message(page))),
        }
    }

    /// Puts what the component has found where each generation gets it from.
    fn publish(
        &self,
        component: &Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<(), ImageJobError> {
        let page = component.page();
        self.publish_size(state, page.layers.get(0).bytes, || {
            (0..self.files.len()).for_each(|index| state.layers.set(index, page.layers.get(index)));
            if self.image_job.kind.unlocks() {
                state.layers.copy_keys_from(&page.layers);
            }
            state.journal.iter().for_each(|record| record.set([0; 2]));
        })
    }

    /// The layers come first, so that a tender never has a size that they do not reach.
    fn publish_size(
        &self,
        state: &SharedDisk,
        bytes: u64,
        publish_layers: impl FnOnce(),
    ) -> Result<(), ImageJobError> {
        // Its grant follows from this, so where the size is known it has no say.
        let most = state.most_bytes.get();
        require(most == 0 || bytes <= most, BEYOND_DISK)?;
        state.most_bytes.set(most.max(bytes));
        publish_layers();
        let parts = [self.image_job.image.lengths()?[0], bytes, bytes / 8, SLACK_BYTES];
        state.reach.set(parts.into_iter().fold(0, u64::saturating_add).min(i64::MAX as u64));
        state.bytes.set(bytes);
        Ok(())
    }

    /// Writes the first sector again as it is, so that a stalled disk is met before any request is
    /// held. Only an image job changes that sector.
    fn await_disk(&self) -> io::Result<()> {
        let mut sector = [0; SECTOR_BYTES as usize];
        self.durable.read_exact_at(&mut sector, 0)?;
        self.durable.write_all_at(&sector, 0)
    }

    /// A growth goes on without its supervisor, since only its end lets the held requests go.
    fn check_wanted(&self) -> Result<(), ImageJobError> {
        if self.image_job.kind == ImageJobKind::Grow {
            Ok(())
        } else {
            wait_unless_cancelled(Duration::ZERO)
        }
    }

    /// Until the component completes its request.
    fn serve(
        &self,
        component: &mut Instance<DiskPage>,
        grant: DiskGrant,
    ) -> Result<(), ImageJobError> {
        let reads_data = matches!(self.image_job.kind, ImageJobKind::Verify | ImageJobKind::Export);
        loop {
            let (spent, Command { mut call, .. }) =
                next_command(component, &self.monitor, || self.check_wanted())?;
            self.check_wanted()?;
            if call.completes != 0 {
                return Ok(());
            }
            if spent > IMAGE_JOB_LIMIT && !reads_data {
                return Err(ImageJobError::TooSlow);
            }
            let result = self.make(grant, &mut call, component.sandbox.window_bytes())?;
            component.post(Event::Outcome(call, result));
        }
    }

    /// Any failure but a hole that cannot be punched ends the image job, in the host's own words.
    fn make(
        &self,
        grant: DiskGrant,
        call: &mut Call,
        window: VolatileSlice,
    ) -> Result<Result<(), HostError>, ImageJobError> {
        let scratch = |start: u32, len: u32| {
            in_scratch(start.into(), len)?;
            window
                .subslice(SCRATCH_IN_WINDOW + start as usize, len as usize)
                .map_err(|_| Violation::BeyondScratch)
        };
        let bytes_of = |start, len| {
            let mut bytes = vec![0u8; scratch(start, len)?.len()];
            scratch(start, len).map(|slice| slice.copy_to(&mut bytes)).map(|_| bytes)
        };
        let op = Op::from_repr(call.op).ok_or(Violation::UnknownOp(call.op))?;
        if !matches!(op, Op::ReadToScratch | Op::Reply) {
            self.has_written.set(true);
        }
        match (op, self.image_job.output.as_deref()) {
            (Op::SetLength, _) => {
                self.files[0].set_len(grant.check_call(DiskOp::Write, call)?.offset)?
            }
            (Op::SkipHole, _) => {
                let HostCall { layer, offset, .. } = grant.check_call(DiskOp::Read, call)?;
                call.offset = staging::next_data(&self.files[usize::from(layer)], offset)?;
            }
            (Op::Export, Some(mut output)) => {
                let header = [call.offset, call.len.into()];
                output
                    .write_all(&[header.as_bytes(), &bytes_of(call.start, call.len)?].concat())?;
            }
            _ => match grant.check(&Command { call: *call, ..Command::default() }, |_| 0)? {
                DiskAction::Reply => {}
                DiskAction::Call(HostCall { op: DiskOp::Flush, .. }) => {
                    self.files[0].sync_data()?
                }
                DiskAction::Call(HostCall { op: DiskOp::Punch, offset, len, .. }) => {
                    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    return Ok(fallocate(&self.files[0], flags, offset, len.into())
                        .map_err(|_| HostError::Unsupported));
                }
                DiskAction::ScratchCall(HostCall {
                    op: DiskOp::Read,
                    layer,
                    offset,
                    start,
                    len,
                }) => {
                    let (mut bytes, mut done) = (vec![0u8; len as usize], 0);
                    while let read @ 1.. = self.files[usize::from(layer)]
                        .read_at(&mut bytes[done..], offset + done as u64)?
                    {
                        done += read;
                    }
                    scratch(start, len)?.copy_from(&bytes);
                }
                DiskAction::ScratchCall(HostCall { op, offset, start, len, .. }) => {
                    let file = if op == DiskOp::Commit { &self.durable } else { &*self.files[0] };
                    file.write_all_at(&bytes_of(start, len)?, offset)?;
                }
                _ => return Err(Violation::NoSuchResource.into()),
            },
        }
        Ok(Ok(()))
    }
}

/// With the processor time that the component had used before it.
fn next_command(
    component: &mut Instance<DiskPage>,
    monitor: &Monitor,
    check_wanted: impl Fn() -> Result<(), ImageJobError>,
) -> Result<(Duration, Command), ImageJobError> {
    component.decline_doorbell();
    component.signal();
    let (began, spent) = (clock::now(), component.sandbox.cpu_time());
    loop {
        if let Some(command) = component.next_command()? {
            return Ok((spent, command));
        }
        if clock::now() < began + POLLING || component.expect_doorbell() {
            std::thread::yield_now();
            continue;
        }
        if component.sandbox.exit().is_some() {
            return Err(ImageJobError::Crashed(component.sandbox.panic_message()));
        }
        if component.sandbox.cpu_time() > spent + STEP_LIMIT
            || clock::now() > began + IMAGE_JOB_LIMIT
        {
            return Err(ImageJobError::TooSlow);
        }
        check_wanted()?;
        monitor.await_doorbell();
    }
}
