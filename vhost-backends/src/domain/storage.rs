//! Carries out a domain's I/O on its journal and its disk image. These are the only host calls that a
//! domain is granted. If the domain's disk is a volume, that volume's backend serves the disk instead.

use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::HostError;
use bulkhead_abi::blk::SECTOR_BYTES;
use bulkhead_host::ipc::Fd;
use bulkhead_linux_abi::queue::{BlockRange, Device, ProtocolViolation, QueuedRequest, SLOTS};
use bulkhead_linux_abi::window::{JOURNAL_BYTES, Queue, WINDOW_BYTES, Window};
use bulkhead_recovery::Failpoint;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use zerocopy::IntoBytes;

use crate::services::blk::{CallStatus, DiskCalls, DiskOp, HostCall};
use crate::shared::state::SharedState;
use crate::vhost_user::{Chain, Direction, TenantMemory};

/// The most journal calls in one round, so that a domain cannot keep the tender from its ports.
const BATCH: usize = 32;

/// The image and the journal, which outlive each domain.
pub struct DomainStorage {
    pub disk: Option<DiskCalls>,
    pub disk_bytes: u64,
    pub read_only: bool,
    pub journal: Option<Fd>,
    pub shared: Rc<SharedState>,
}

/// The queues on which one domain sends its calls, and the calls in flight.
pub struct StorageQueues {
    memory: Rc<TenantMemory>,
    disk: Device,
    jobs: Vec<Option<(QueuedRequest, DiskOp)>>,
    journal: Device,
}

impl StorageQueues {
    pub fn new(file: &Fd, window: &Window) -> io::Result<Self> {
        Ok(Self {
            memory: Rc::new(
                TenantMemory::of_file(file.clone(), WINDOW_BYTES as u64)
                    .map_err(io::Error::other)?,
            ),
            disk: Device::new(window.area(Queue::Disk)),
            jobs: vec![None; SLOTS],
            journal: Device::new(window.area(Queue::Journal)),
        })
    }

    pub fn needs_signal(&mut self) -> bool {
        self.disk.needs_signal() | self.journal.needs_signal()
    }
}

impl DomainStorage {
    /// Checks and carries out the domain's calls on its journal and its disk. Returns whether anything moved.
    pub fn serve(
        &mut self,
        calls: &mut StorageQueues,
        now: Duration,
    ) -> Result<bool, ProtocolViolation> {
        let mut moved = false;
        for _ in 0..BATCH {
            let Some(journal) = &self.journal else { break };
            let Some(job) = calls.journal.pop()? else { break };
            if job.parts.writable.is_empty() {
                self.shared.pass(Failpoint::JournalTaken);
            }
            let result = access(journal, &calls.journal, &job)?;
            calls.journal.push_status(&job, result.map_or(VIRTIO_BLK_S_IOERR as u8, |()| 0));
            moved = true;
        }
        let Some(disk) = &mut self.disk else { return Ok(moved) };
        while let Some(job) = calls.disk.pop()? {
            let (call, chain) = check(calls, &job).ok_or(ProtocolViolation::Request)?;
            let is_inside =
                call.offset.checked_add(call.len.into()).is_some_and(|end| end <= self.disk_bytes);
            if !is_inside || self.read_only && call.op.changes_disk() {
                return Err(ProtocolViolation::Request);
            }
            disk.start(job.slot, call, Rc::new(chain), now);
            calls.jobs[job.slot] = Some((job.clone(), call.op));
        }
        moved |= disk.submit(now);
        while let Some((slot, progress)) = disk.next_report(now) {
            if let (CallStatus::Finished(result), Some((job, op))) = (progress, &calls.jobs[slot]) {
                // A discard is only advice, so it succeeds where the host does not support it.
                let has_failed = result.is_err()
                    && (*op, result) != (DiskOp::Punch, Err(HostError::Unsupported));
                calls.disk.push_status(job, if has_failed { VIRTIO_BLK_S_IOERR as u8 } else { 0 });
            }
            moved = true;
        }
        Ok(moved || disk.has_unsubmitted())
    }

    /// Withdraws the calls of a domain that has gone. Returns whether none can reach the disk any more.
    pub fn withdraw_calls(&mut self, now: Duration) -> bool {
        self.disk.as_mut().is_none_or(|disk| {
            disk.withdraw(|_| true);
            while disk.next_report(now).is_some() {}
            disk.withdraw(|_| true);
            disk.submit(now);
            disk.is_quiet()
        })
    }
}

fn check(calls: &StorageQueues, job: &QueuedRequest) -> Option<(HostCall, Chain)> {
    let header = calls.disk.block_header(job);
    let area = calls.disk.area();
    let mut range = BlockRange::default();
    area.slice(job.parts.readable.clone()).copy_to(range.as_mut_bytes());
    let (op, sector, data) = match header.kind {
        VIRTIO_BLK_T_IN => (DiskOp::Read, header.sector, &job.parts.writable),
        VIRTIO_BLK_T_OUT => (DiskOp::Write, header.sector, &job.parts.readable),
        VIRTIO_BLK_T_FLUSH => (DiskOp::Flush, 0, &(0..0)),
        VIRTIO_BLK_T_DISCARD => (DiskOp::Punch, range.sector, &(0..0)),
        _ => return None,
    };
    let len = if op == DiskOp::Punch {
        range.sectors.checked_mul(SECTOR_BYTES as u32)?
    } else {
        data.len() as u32
    };
    let span = calls.memory.guest_span((area.offset() + data.start) as u64, data.len() as u32)?;
    let chain = Chain::of(&calls.memory, op.payload().unwrap_or(Direction::Readable), span);
    Some((
        HostCall { op, layer: 0, offset: sector.checked_mul(SECTOR_BYTES)?, start: 0, len },
        chain,
    ))
}

/// Carries out one read or write of the journal. The journal is in memory, so this does not wait.
fn access(
    journal: &Fd,
    queue: &Device,
    job: &QueuedRequest,
) -> Result<io::Result<()>, ProtocolViolation> {
    let header = queue.block_header(job);
    let data = queue.area().slice(
        if header.kind == VIRTIO_BLK_T_IN { &job.parts.writable } else { &job.parts.readable }
            .clone(),
    );
    let mut bytes = vec![0; data.len()];
    match header.kind {
        _ if header.sector.saturating_add(data.len() as u64) > JOURNAL_BYTES => {
            Err(ProtocolViolation::Request)
        }
        VIRTIO_BLK_T_IN => {
            Ok(journal.read_exact_at(&mut bytes, header.sector).map(|()| data.copy_from(&bytes)))
        }
        VIRTIO_BLK_T_OUT => {
            data.copy_to(&mut bytes);
            Ok(journal.write_all_at(&bytes, header.sector))
        }
        _ => Err(ProtocolViolation::Request),
    }
}
