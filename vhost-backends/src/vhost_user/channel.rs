//! The backend channel (`BACKEND_REQ`): the socket on which a frontend is told that its device's config
//! space has changed.

use std::io::IoSlice;

use bulkhead_host::ipc::Fd;
use rustix::net::sockopt::socket_type;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketAddrAny, SocketType,
    getpeername, recv, sendmsg, shutdown,
};
use vhost::vhost_user::message::BackendReq;
use zerocopy::IntoBytes;

/// Prepares a socket from the frontend for storing as the backend channel, and returns whether it is safe to
/// store.
///
/// The tender must never hold the frontend's end of the port's connection, or it would not see the frontend
/// hang up. So this refuses a socket whose peer has a name, as that end's peer does. That end could also be
/// queued in the socket as a passed descriptor, so the socket's reading side is shut down and must be empty.
pub fn make_safe_to_keep(socket: &Fd) -> bool {
    let is_unnamed = |peer: SocketAddrAny| peer.addr_len() as usize == size_of::<AddressFamily>();
    getpeername(socket).ok().flatten().is_some_and(is_unnamed)
        && socket_type(socket) == Ok(SocketType::STREAM)
        && shutdown(socket, Shutdown::Read).is_ok()
        && matches!(recv(socket, &mut [0], RecvFlags::DONTWAIT), Ok((0, _)))
}

/// Sends `CONFIG_CHANGE_MSG`. It asks for no reply, and does not wait for a frontend that is not reading.
pub fn announce_change(socket: &Fd) {
    let header = [BackendReq::CONFIG_CHANGE_MSG.into(), super::message::VERSION, 0];
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let _ = sendmsg(
        socket,
        &[IoSlice::new(header.as_bytes())],
        &mut SendAncillaryBuffer::default(),
        flags,
    );
}
