//! The frontend's socket, read and written so that a tender may die at any instruction.
//!
//! Bytes and descriptors are peeked, stored in the descriptor slot, and only then consumed. An answer is
//! stored with the state that it reports, and only then sent.

use std::io;
use std::os::fd::AsFd;

use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::ipc::{self, Fd, IpcError};
use bulkhead_recovery::Failpoint;
use bulkhead_recovery::exchange::{self, Socket};
use rustix::fs::{FileType, fstat};
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};

use super::error::PortError;
use super::message::{self, Header, Message, MessageError};
use super::session::{Session, SessionReply};
use crate::shared::state::PortStateRef;

/// The socket call that is made once a step of the connection has been stored.
#[derive(Debug, Serialize, Deserialize)]
enum SocketCall {
    Nothing,
    /// Take the peeked bytes off the socket. The peeked descriptors are kept only if they come off with these
    /// bytes, since they may belong to later ones.
    Consume {
        len: usize,
        peeked: Vec<Fd>,
        /// A socket was among them, and was left out. That ends the connection if it comes off with these bytes.
        had_socket: bool,
    },
    Reply {
        bytes: Vec<u8>,
        file: Option<Fd>,
    },
}

/// A frontend's socket and session, in the form that is stored in the descriptor slot.
#[derive(Debug, Serialize, Deserialize)]
pub struct Connection {
    pub socket: Fd,
    pub session: Session,
    step: u64,
    socket_call: SocketCall,
    /// As much of the next message as has arrived.
    inbox: Vec<u8>,
    inbox_fds: Vec<Fd>,
}

/// The places where a connection outlives its tender: the port's descriptor slot, and the port's receipts in
/// the shared state, which show whether a socket call took effect.
#[derive(Clone, Copy)]
pub struct ConnectionStore<'a> {
    pub fd_slot: &'a FdSlot,
    pub state: &'a PortStateRef,
}

impl ConnectionStore<'_> {
    pub fn load(self) -> Result<Option<Connection>, IpcError> {
        let mut stored = self.fd_slot.load::<Option<Connection>>()?.flatten();
        if let Some(connection) = &mut stored {
            connection.session.memory.unpack()?;
        }
        Ok(stored)
    }

    pub fn forget(self) -> Result<(), IpcError> {
        self.fd_slot.store(&None::<Connection>)
    }
}

impl Connection {
    pub fn new(socket: Fd, session: Session) -> Self {
        Self {
            socket,
            session,
            step: 0,
            socket_call: SocketCall::Nothing,
            inbox: Vec::new(),
            inbox_fds: Vec::new(),
        }
    }

    /// Stores a newly accepted connection.
    pub fn begin(&mut self, store: ConnectionStore) -> Result<(), PortError> {
        self.advance(SocketCall::Nothing, store)
    }

    /// Finishes the step that an earlier tender stored.
    pub fn resume(&mut self, store: ConnectionStore) -> Result<(), PortError> {
        let step = self.step;
        exchange::resume(&mut StoredStep { connection: self, store }, step)?;
        self.finish_step(store)
    }

    /// Returns the next message once all of it has arrived. The same message is returned until it is answered.
    pub fn message(
        &mut self,
        store: ConnectionStore,
    ) -> Result<Option<(Header, Message)>, PortError> {
        loop {
            let mut bytes = vec![0; message::missing(&self.inbox, self.inbox_fds.len())?];
            if bytes.is_empty() {
                return Ok(Some(message::decode(&self.inbox, &self.inbox_fds)?));
            }
            let (len, mut fds) = match ipc::receive_bytes(
                self.socket.as_fd(),
                &mut bytes,
                RecvFlags::PEEK | RecvFlags::DONTWAIT,
            ) {
                Ok((0, _)) => return Err(PortError::Closed),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                other => other?,
            };
            // Drop the frontend's channel for a device's state, which may be a socket. The answer has another.
            if self.inbox.is_empty() && message::brings_state_pipe(&bytes) {
                fds.clear();
            }
            // Refuse sockets: a stored one could keep the frontend's own end of the port open for ever.
            let is_socket = |fd: &Fd| {
                fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_socket())
            };
            let is_channel = |fd: &Fd| {
                self.inbox.is_empty()
                    && message::brings_channel(&bytes)
                    && super::channel::make_safe_to_keep(fd)
            };
            let had_socket = fds.extract_if(.., |fd| is_socket(fd) && !is_channel(fd)).count() > 0;
            store.state.shared.pass(Failpoint::MessagePeeked);
            self.inbox.extend(&bytes[..len]);
            self.advance(SocketCall::Consume { len, peeked: fds, had_socket }, store)?;
        }
    }

    pub fn answer(
        &mut self,
        header: Header,
        answer: SessionReply,
        store: ConnectionStore,
    ) -> Result<(), PortError> {
        store.state.shared.pass(Failpoint::MessageApplied);
        self.inbox.clear();
        self.inbox_fds.clear();
        let reply = |body: &[u8], file| SocketCall::Reply { bytes: header.reply(body), file };
        let socket_call = match answer {
            SessionReply::Done if header.wants_ack() && self.session.acknowledges() => {
                reply(&[0; 8], None)
            }
            SessionReply::Done => SocketCall::Nothing,
            SessionReply::Body(body) => reply(&body, None),
            SessionReply::BodyAndFile(body, file) => reply(&body, Some(file)),
        };
        self.advance(socket_call, store)
    }

    fn advance(
        &mut self,
        socket_call: SocketCall,
        store: ConnectionStore,
    ) -> Result<(), PortError> {
        self.socket_call = socket_call;
        let previous = self.step;
        exchange::advance(&mut StoredStep { connection: self, store }, previous)?;
        self.finish_step(store)
    }

    fn finish_step(&mut self, store: ConnectionStore) -> Result<(), PortError> {
        if let SocketCall::Consume { peeked, had_socket, .. } =
            std::mem::replace(&mut self.socket_call, SocketCall::Nothing)
            && store.state.receipts[exchange::receipt(self.step)].discarded_descriptors()
        {
            if had_socket {
                return Err(MessageError::Socket.into());
            }
            self.inbox_fds.extend(peeked);
        }
        Ok(())
    }
}

struct StoredStep<'a> {
    connection: &'a mut Connection,
    store: ConnectionStore<'a>,
}

impl Socket for StoredStep<'_> {
    type Error = PortError;

    fn clear_receipt(&mut self, receipt: usize) {
        self.store.state.receipts[receipt].clear();
    }

    fn is_signed(&self, receipt: usize) -> bool {
        self.store.state.receipts[receipt].is_signed()
    }

    fn store(&mut self, step: u64) -> Result<(), PortError> {
        self.connection.step = step;
        Ok(self.store.fd_slot.store(&Some(&*self.connection))?)
    }

    fn make_call(&mut self, receipt: usize) -> Result<(), PortError> {
        let state = self.store.state;
        let Connection { socket, socket_call, .. } = &*self.connection;
        let shared = &state.shared;
        match socket_call {
            SocketCall::Nothing => {}
            SocketCall::Consume { len, .. } => {
                shared.pass(Failpoint::MessageStored);
                state.receipts[receipt].discard(socket.as_fd(), *len)?;
                shared.pass(Failpoint::MessageConsumed);
            }
            SocketCall::Reply { bytes, file } => {
                shared.pass(Failpoint::AnswerStored);
                state.receipts[receipt].send(
                    socket.as_fd(),
                    bytes,
                    file.as_ref().map(Fd::as_fd),
                )?;
                shared.pass(Failpoint::AnswerSent);
            }
        }
        Ok(())
    }
}
