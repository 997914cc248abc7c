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

/// Returns whether the tender can store this socket without keeping the frontend's end of the port open. The
/// socket must not be that end, whose peer has a name. Nor may it carry that end in its receive queue, so
/// its reading side is shut down and must be empty.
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
