//! Making the host calls that an image job's component asks for, one after the other.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bulkhead_abi::blk::{Argon2Parameters, DiskPage, ImageJobKind, Op, SCRATCH_IN_WINDOW};
use bulkhead_abi::{Call, Command, Event, HostError};
use bulkhead_host::ipc::Fd;
use bulkhead_host::process::await_readable;
use bulkhead_host::{clock, staging};
use bulkhead_vmms::Monitor;
use rustix::fs::{FallocateFlags, fallocate};
use zerocopy::{FromZeros, IntoBytes};

use super::derivation::KeyDeriver;
use super::error::ImageJobError;
use super::job::{ImageJob, STEP_LIMIT};
use crate::services::blk::changes::chunks_of;
use crate::services::blk::grant::{DiskAction, DiskGrant, in_scratch};
use crate::services::blk::host_call::{DiskOp, HostCall};
use crate::services::blk::image::DiskImage;
use crate::services::blk::state::DiskState;
use crate::tender::grant::Violation;
use crate::tender::sealed::Instance;

/// The most processor time for a whole job that does not read the image's data, and the most wall time for
/// one step of any job.
const IMAGE_JOB_LIMIT: Duration = Duration::from_secs(600);

pub const POLLING: Duration = Duration::from_micros(100);
const ARRIVAL_RECHECK: Duration = Duration::from_millis(1);

/// The host's side of a running image job.
pub struct JobTender<'a> {
    pub monitor: Monitor,
    pub image_job: &'a ImageJob,
    /// The image, and then its backing files.
    pub files: Vec<Fd>,
    /// The image with `O_DSYNC`, so that a commit does not wait for all that a tenant has written.
    pub durable: File,
    pub has_written: Cell<bool>,
    pub state: &'a DiskState,
}

impl JobTender<'_> {
    /// Fails if the job has been cancelled. A job that grows the image goes on even without its supervisor,
    /// since the held requests are released only when that job ends.
    fn check_wanted(&self) -> Result<(), ImageJobError> {
        if self.image_job.kind == ImageJobKind::Grow {
            Ok(())
        } else {
            wait_unless_cancelled(Duration::ZERO)
        }
    }

    /// Makes the component's calls until it completes its request.
    pub fn serve(
        &self,
        component: &mut Instance<DiskPage>,
        grant: DiskGrant,
        deriver: Option<&KeyDeriver>,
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
            let result = self.make(grant, &mut call, component, deriver)?;
            component.post(Event::Outcome(call, result));
        }
    }

    /// Checks a call as a tender would, and makes the image ready for it.
    fn check(&self, grant: DiskGrant, call: Call) -> Result<DiskAction, ImageJobError> {
        let action = grant.check(&Command { call, ..Command::default() }, |_| 0)?;
        if let DiskAction::Call(call) | DiskAction::ScratchCall(call) = action
            && call.len > 0
        {
            self.prepare(call)?;
        }
        Ok(action)
    }

    /// Waits until the call's chunks have arrived, if the image is being restored, and records a change.
    fn prepare(&self, call: HostCall) -> Result<(), ImageJobError> {
        let DiskImage { arrivals, changes, .. } = &self.image_job.image;
        while let Some(map) = arrivals.as_ref().filter(|_| self.state.is_arriving.is_set())
            && !map.admits(call)?
        {
            wait_unless_cancelled(ARRIVAL_RECHECK)?;
        }
        if let Some(map) = changes.as_ref().filter(|_| call.op.changes_disk()) {
            map.record(self.state, chunks_of(call.offset, call.len.into()));
        }
        Ok(())
    }

    /// Sets the image's length. What is cut off counts as changed, since it is zeros if the image grows again.
    fn set_length(&self, bytes: u64) -> io::Result<()> {
        let cut = io::Seek::seek(&mut &*self.files[0], io::SeekFrom::End(0))?.saturating_sub(bytes);
        if let Some(map) = &self.image_job.image.changes {
            map.record(self.state, chunks_of(bytes, cut));
        }
        self.files[0].set_len(bytes)
    }

    /// Makes one call. Only a failure to punch a hole is passed to the component. Any other ends the job
    /// with the host's error.
    fn make(
        &self,
        grant: DiskGrant,
        call: &mut Call,
        component: &Instance<DiskPage>,
        deriver: Option<&KeyDeriver>,
    ) -> Result<Result<(), HostError>, ImageJobError> {
        let window = component.sandbox.window_bytes();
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
            (Op::SetLength, _) => self.set_length(grant.check_call(DiskOp::Write, call)?.offset)?,
            (Op::SkipHole, _) => {
                let HostCall { layer, offset, .. } = grant.check_call(DiskOp::Read, call)?;
                call.offset = staging::next_data(&self.files[usize::from(layer)], offset)?;
            }
            (Op::Argon2, _) => {
                let HostCall { layer, .. } = grant.check_call(DiskOp::Read, call)?;
                let mut parameters = Argon2Parameters::new_zeroed();
                scratch(call.start, size_of::<Argon2Parameters>() as u32)?
                    .copy_to(parameters.as_mut_bytes());
                let key = component.page().layers.key(layer.into());
                deriver.ok_or(Violation::NoSuchResource)?.derive(&parameters, key)?;
            }
            (Op::Export, Some(mut output)) => {
                let header = [call.offset, call.len.into()];
                output
                    .write_all(&[header.as_bytes(), &bytes_of(call.start, call.len)?].concat())?;
            }
            _ => match self.check(grant, *call)? {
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
                    let mut bytes = vec![0u8; len as usize];
                    let mut done = 0;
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

/// Waits for the component's next command. Also returns the processor time that the component had used
/// before the wait.
fn next_command(
    component: &mut Instance<DiskPage>,
    monitor: &Monitor,
    check_wanted: impl Fn() -> Result<(), ImageJobError>,
) -> Result<(Duration, Command), ImageJobError> {
    component.decline_doorbell();
    component.signal();
    let began = clock::now();
    let spent = component.sandbox.cpu_time();
    loop {
        component.run_inline();
        if let Some(command) = component.next_command()? {
            return Ok((spent, command));
        }
        if clock::now() < began + POLLING {
            std::thread::yield_now();
            continue;
        }
        component.expect_doorbell();
        if component.has_commands() {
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

/// Sleeps, and fails as soon as the process that started the job closes its socket.
pub fn wait_unless_cancelled(time: Duration) -> Result<(), ImageJobError> {
    if await_readable(&[io::stdin().as_fd()], Some(time)) {
        Err(ImageJobError::Cancelled)
    } else {
        Ok(())
    }
}
