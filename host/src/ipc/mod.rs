//! A value and the descriptors inside it, as one versioned message between Bulkhead's processes.

pub mod fd_slot;
pub mod receipt;
pub mod signaller;

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg,
    sendmsg, socketpair,
};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The version of everything that passes between two of Bulkhead's processes: each IPC message, and the shared
/// memory that IPC messages carry. Two releases can replace each other live only if they have the same version. The
/// test `layouts` fails when a message or a layout changes and this number does not.
pub const FORMAT: u32 = 9;

/// The kernel's limit on the descriptors in one message.
pub const MAX_FDS: usize = 253;

/// Why a message could not be sent or received.
#[derive(Debug, thiserror::Error)]
pub enum IpcError {
    #[error("the other process has gone")]
    Closed,
    #[error("format {0} cannot be mixed with format {FORMAT}")]
    Format(u32),
    #[error("unreadable message")]
    Content(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for IpcError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// A shared descriptor that can travel in an IPC message.
#[derive(Debug, Clone)]
pub struct Fd(Arc<File>);

impl Fd {
    pub fn shared(&self) -> Arc<File> {
        Arc::clone(&self.0)
    }

    /// Whether this is the last clone, so that dropping it closes the descriptor.
    pub fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// Equal to its clones only.
impl PartialEq for Fd {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: Into<OwnedFd>> From<T> for Fd {
    fn from(fd: T) -> Self {
        Self(Arc::new(File::from(fd.into())))
    }
}

impl Deref for Fd {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

thread_local! {
    /// The descriptors of the IPC message that is being packed or unpacked; serde has no context argument.
    static ATTACHED_FDS: RefCell<Vec<Fd>> = const { RefCell::new(Vec::new()) };
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ATTACHED_FDS.with_borrow_mut(|fds| {
            fds.push(self.clone());
            (fds.len() - 1).serialize(serializer)
        })
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        ATTACHED_FDS
            .with_borrow(|fds| fds.get(index).cloned())
            .ok_or_else(|| D::Error::custom("missing descriptor"))
    }
}

/// A connected pair of sockets for IPC messages.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, value: &impl Serialize) -> Result<(), IpcError> {
    let body = serde_json::to_vec(value);
    let fds = ATTACHED_FDS.take();
    let borrowed: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fds.len() > MAX_FDS || !control.push(SendAncillaryMessage::ScmRights(&borrowed)) {
        return Err(rustix::io::Errno::TOOMANYREFS.into());
    }
    let body = body?;
    let format = FORMAT.to_le_bytes();
    let parts = [IoSlice::new(&format), IoSlice::new(&body)];
    retry_on_intr(|| sendmsg(&socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// As [`send`], for a value that may be too large for one message. It travels in a file.
pub fn send_large(socket: impl AsFd, value: &impl Serialize) -> Result<(), IpcError> {
    let body = serde_json::to_vec(value);
    let fds = ATTACHED_FDS.take();
    send(socket, &(crate::memory::immutable_file("message", &body?)?, fds))
}

pub fn receive_large<T: DeserializeOwned>(socket: impl AsFd) -> Result<T, IpcError> {
    let (body, fds): (Fd, Vec<Fd>) = receive(socket)?;
    decode(&crate::memory::read_whole(&body)?, fds)
}

pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<T, IpcError> {
    receive_with(socket.as_fd(), RecvFlags::empty())
}

pub(crate) fn receive_with<T: DeserializeOwned>(
    socket: BorrowedFd,
    flags: RecvFlags,
) -> Result<T, IpcError> {
    let mut message = vec![0; next_len(socket, flags)?];
    let (len, fds) = receive_bytes(socket, &mut message, flags)?;
    let (format, body) = message[..len].split_first_chunk().ok_or(IpcError::Closed)?;
    match u32::from_le_bytes(*format) {
        FORMAT => {}
        other => return Err(IpcError::Format(other)),
    }
    decode(body, fds)
}

fn decode<T: DeserializeOwned>(body: &[u8], fds: Vec<Fd>) -> Result<T, IpcError> {
    ATTACHED_FDS.set(fds);
    let value = serde_json::from_slice(body);
    ATTACHED_FDS.take();
    Ok(value?)
}

pub(crate) fn next_len(socket: BorrowedFd, flags: RecvFlags) -> io::Result<usize> {
    let flags = flags | RecvFlags::PEEK | RecvFlags::TRUNC;
    Ok(retry_on_intr(|| recv(socket, &mut [0u8; 0], flags))?.1)
}

/// Receives bytes from a socket, with the descriptors attached to them.
pub fn receive_bytes(
    socket: BorrowedFd,
    bytes: &mut [u8],
    flags: RecvFlags,
) -> io::Result<(usize, Vec<Fd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags))?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(Fd::from));
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok((received.bytes, fds))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{immutable_file, read_whole};

    #[test]
    fn descriptors_arrive_in_their_places() {
        let (near, far) = pair().unwrap();
        let files = ["a", "b"].map(|text| immutable_file("test", text.as_bytes()).unwrap());
        send(&near, &(7, files)).unwrap();
        let (number, files): (u8, [Fd; 2]) = receive(&far).unwrap();
        assert_eq!(
            (number, files.map(|file| read_whole(&file).unwrap())),
            (7, [vec![b'a'], vec![b'b']])
        );
        drop(near);
        assert!(matches!(receive::<u8>(&far), Err(IpcError::Closed)));
    }

    #[test]
    fn another_format_is_refused_by_number() {
        let (near, far) = pair().unwrap();
        rustix::io::write(&near, b"\x63\0\0\x001").unwrap();
        assert!(matches!(receive::<u8>(&far), Err(IpcError::Format(99))));
    }
}
