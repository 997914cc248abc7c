//! The domain's block device. The kernel's NBD client provides it, and the init passes its requests to the window's
//! disk queue as virtio-blk.
//!
//! A virtio disk would save one copy, but it would have to be attached before the snapshot, which would then hold data.
//! Attaching it later is awkward, since each VMM hot-plugs disks in its own way. Firecracker also cannot snapshot a
//! vhost-user disk.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::process::await_readable;
use bulkhead_linux_abi::queue::{BlockHeader, BlockRange, Driver, SLOTS, Shape};
use bulkhead_linux_abi::window::Queue;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use vm_memory::{ReadVolatile, WriteVolatile};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::InitError;
use crate::link::Link;

pub const DEVICE: &str = "/dev/nbd0";
const SECTOR_BYTES: u64 = 512;

// From linux/nbd.h.
const SET_SOCK: u32 = 0xab00;
const SET_BLKSIZE: u32 = 0xab01;
const DO_IT: u32 = 0xab03;
const SET_SIZE_BLOCKS: u32 = 0xab07;
const SET_FLAGS: u32 = 0xab0a;
const HAS_FLAGS: u64 = 1;
const READ_ONLY: u64 = 2;
const SEND_FLUSH: u64 = 4;
const SEND_TRIM: u64 = 32;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const REPLY_MAGIC: u32 = 0x6744_6698;

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct NbdRequest {
    magic: U32,
    flags: U16,
    kind: U16,
    cookie: U64,
    offset: U64,
    len: U32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Reply {
    magic: U32,
    error: U32,
    cookie: U64,
}

/// The NBD device through which the domain reaches its data.
pub struct Disk {
    device: File,
    is_attached: Arc<AtomicBool>,
}

#[allow(unsafe_code)]
fn control(device: &File, request: u32, value: u64) -> io::Result<()> {
    // SAFETY: each of these takes its argument as a number.
    Ok(nix::Error::result(unsafe { libc::ioctl(device.as_raw_fd(), request.into(), value) })
        .map(drop)?)
}

impl Disk {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            device: File::options().read(true).write(true).open(DEVICE)?,
            is_attached: Arc::default(),
        })
    }

    /// Connects the device to its data. Before this, it reads as zeros and fails every change.
    pub fn attach(&self) {
        self.is_attached.store(true, SeqCst);
    }

    pub fn connect(
        &self,
        link: &Link,
        bytes: u64,
        block_bytes: u32,
        read_only: bool,
    ) -> io::Result<()> {
        let (ours, kernels) = UnixStream::pair()?;
        let flags = HAS_FLAGS | SEND_FLUSH | if read_only { READ_ONLY } else { SEND_TRIM };
        for (request, value) in [
            (SET_BLKSIZE, block_bytes.into()),
            (SET_SIZE_BLOCKS, bytes / u64::from(block_bytes)),
            (SET_FLAGS, flags),
            (SET_SOCK, kernels.as_raw_fd() as u64),
        ] {
            control(&self.device, request, value)?;
        }
        let device = self.device.try_clone()?;
        let is_attached = Arc::clone(&self.is_attached);
        link.spawn(move |link| serve(link, ours, &is_attached))?;
        link.spawn(move |_| {
            Err(control(&device, DO_IT, 0)
                .err()
                .unwrap_or(io::Error::other("the disk has gone"))
                .into())
        })?;
        while io::Seek::seek(&mut &self.device, io::SeekFrom::End(0))? == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

fn serve(link: &Link, mut kernel: UnixStream, is_attached: &AtomicBool) -> Result<(), InitError> {
    // Keeps this thread from waiting for writeback, since writeback itself waits for this thread.
    rustix::process::configure_io_flusher_behavior(true)?;
    let mut queue = Driver::new(link.window.area(Queue::Disk));
    let mut cookies = [U64::ZERO; SLOTS];
    let mut next = None;
    loop {
        link.disk.silence();
        while let Some((slot, _)) = queue.reap()? {
            let has_failed = queue.status(slot) != Some(0);
            reply(&mut kernel, cookies[slot], has_failed)?;
            if !has_failed {
                kernel
                    .write_all_volatile(&queue.area().slice(queue.parts(slot).writable))
                    .map_err(io::Error::other)?;
            }
            queue.free(slot);
        }
        while let Some(request) =
            next.take().map_or_else(|| receive(&mut kernel), |request| Ok(Some(request)))?
        {
            if !is_attached.load(SeqCst) {
                answer_unattached(&mut kernel, &request)?;
            } else if let Some(slot) = forward(&mut kernel, &mut queue, &request)? {
                cookies[slot] = request.cookie;
            } else {
                next = Some(request);
                break;
            }
        }
        if queue.needs_kick() {
            link.ring();
        }
        let sources = [link.disk.0.as_fd(), kernel.as_fd()];
        await_readable(&sources[..if next.is_some() { 1 } else { 2 }], None);
    }
}

fn receive(kernel: &mut UnixStream) -> io::Result<Option<NbdRequest>> {
    if rustix::io::ioctl_fionread(&*kernel)? == 0 {
        return Ok(None);
    }
    let mut request = NbdRequest::new_zeroed();
    kernel.read_exact(request.as_mut_bytes()).map(|()| Some(request))
}

fn reply(kernel: &mut UnixStream, cookie: U64, has_failed: bool) -> io::Result<()> {
    let error = if has_failed { libc::EIO as u32 } else { 0 };
    kernel.write_all(Reply { magic: REPLY_MAGIC.into(), error: error.into(), cookie }.as_bytes())
}

fn answer_unattached(kernel: &mut UnixStream, request: &NbdRequest) -> io::Result<()> {
    let len_of = |kind| if request.kind == kind { request.len.get().into() } else { 0 };
    io::copy(&mut Read::by_ref(kernel).take(len_of(WRITE)), &mut io::sink())?;
    reply(kernel, request.cookie, ![READ, FLUSH].contains(&request.kind.get()))?;
    io::copy(&mut io::repeat(0).take(len_of(READ)), kernel).map(drop)
}

/// Passes one NBD request to the disk queue. Returns its slot, or `None` if the queue has no room yet.
fn forward(
    kernel: &mut UnixStream,
    queue: &mut Driver,
    request: &NbdRequest,
) -> io::Result<Option<usize>> {
    let sector = request.offset.get() / SECTOR_BYTES;
    let len = request.len.get();
    let range = BlockRange { sector, sectors: len / SECTOR_BYTES as u32, flags: 0 };
    let (kind, shape) = match request.kind.get() {
        READ => (VIRTIO_BLK_T_IN, Shape::block(0, len)),
        WRITE => (VIRTIO_BLK_T_OUT, Shape::block(len, 0)),
        FLUSH => (VIRTIO_BLK_T_FLUSH, Shape::block(0, 0)),
        TRIM => (VIRTIO_BLK_T_DISCARD, Shape::block(size_of_val(&range) as u32, 0)),
        other => return Err(io::Error::other(format!("the kernel sent the NBD command {other}"))),
    };
    let Some(slot) = queue.reserve(shape) else { return Ok(None) };
    queue.set_header(slot, BlockHeader { kind, priority: 0, sector }.as_bytes());
    let mut data = queue.area().slice(queue.parts(slot).readable);
    match kind {
        VIRTIO_BLK_T_DISCARD => data.copy_from(range.as_bytes()),
        _ => kernel.read_exact_volatile(&mut data).map_err(io::Error::other)?,
    }
    queue.submit(slot, 0);
    Ok(Some(slot))
}
