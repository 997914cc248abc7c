//! One vhost-user socket, which serves one device of one tenant.

use std::error::Error;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::ipc::signaller::Signaller;
use bulkhead_host::process::await_readable;
use bulkhead_recovery::takeover::Fenced;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};

use super::chain::Chain;
use super::channel;
use super::connection::{Connection, ConnectionStore};
use super::device::Device;
use super::device_state::{self, FAILED, NO_DESCRIPTOR, Transfer, TransferStep};
use super::error::PortError;
use super::message::{Message, RingMessage};
use super::poller::{Poller, Source, Watch};
use super::queue::Queue;
use super::queues::{Queues, Taken};
use super::session::{Session, SessionReply};
use crate::shared::state::PortStateRef;

/// The most messages handled in one turn of the loop, so that a talkative frontend does not starve its own
/// queues, or the detectors.
const MESSAGES_PER_TURN: usize = 8;

/// Which requests must finish before the port can go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    /// The frontend is stopping or disabling this queue, and waits for the answer.
    Queue(u16),
    /// The frontend has gone.
    All,
}

/// Whether a port needs the host resource behind it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    /// A ring is served, or waits to be.
    Serve,
    /// The tenant is paused or has no driver, and is still here.
    Keep,
    /// There is no tenant, or its rings have stopped for the end of a migration.
    Release,
}

/// A listening socket, with the connection and the queues of the frontend that it serves.
pub struct SocketPort {
    device: Rc<Device>,
    listener: Watch,
    fd_slot: FdSlot,
    state: PortStateRef,
    poller: Poller,
    connection: Option<(Connection, Watch)>,
    queues: Queues,
    fenced: Option<Fenced>,
    drain: Option<Drain>,
    transfer: TransferStep,
    /// A message or a new frontend may be waiting.
    may_be_readable: bool,
    /// The frontend has been told of the present config space, and has not stopped its device since.
    has_announced_config: bool,
}

impl SocketPort {
    /// Creates a port with no connection. Without a `signaller` it sends no interrupts, so its tenant has to
    /// poll.
    pub fn new(
        device: Rc<Device>,
        listener: &Fd,
        fd_slot: FdSlot,
        state: PortStateRef,
        poller: Poller,
        signaller: Option<Rc<Signaller>>,
    ) -> io::Result<Self> {
        Ok(Self {
            listener: poller.watch(listener, Source::Port(state.number))?,
            queues: Queues::new(Rc::clone(&device), state.clone(), poller.clone(), signaller),
            device,
            fd_slot,
            state,
            poller,
            connection: None,
            fenced: None,
            drain: None,
            transfer: TransferStep::None,
            may_be_readable: true,
            has_announced_config: false,
        })
    }

    /// Picks up the connection that an earlier tender had, if any. Only the elected tender may.
    pub fn adopt(&mut self) -> Result<(), PortError> {
        let store = ConnectionStore { fd_slot: &self.fd_slot, state: &self.state };
        let stored = store.load()?;
        self.state.connected.set(stored.is_some());
        let Some(mut connection) = stored else { return Ok(()) };
        let watch = self.poller.watch(&connection.socket, Source::Port(self.state.number))?;
        let adopted = connection
            .resume(store)
            .and_then(|()| self.queues.sync_with(&mut connection.session, None));
        self.connection = Some((connection, watch));
        adopted.or_else(|error| self.fail(error))
    }

    /// Starts the queues, now that no call of an earlier tender can land.
    pub fn pass_fence(&mut self, fenced: Fenced) -> Result<(), PortError> {
        self.fenced = Some(fenced);
        self.may_be_readable = true;
        if let Some((connection, _)) = &mut self.connection {
            self.queues
                .sync_with(&mut connection.session, self.fenced)
                .or_else(|error| self.fail(error))?;
        }
        self.announce_stale_config();
        Ok(())
    }

    /// How many chains are in the ledgers, and have yet to be taken again.
    pub fn inherited(&mut self) -> usize {
        self.queues.iter().map(|queue| queue.inherited()).sum()
    }

    pub fn has_inherited(&mut self, queue: u16, head: u16) -> bool {
        self.queues.get(queue.into()).is_some_and(|queue| queue.has_inherited(head))
    }

    pub fn used_index(&mut self, queue: u16) -> Option<u16> {
        self.queues.get(queue.into()).map(|queue| queue.next_used())
    }

    /// Tells the port that the poller has reported its socket.
    pub fn mark_readable(&mut self) {
        self.may_be_readable = true;
    }

    pub fn drain(&self) -> Option<Drain> {
        self.drain
    }

    /// Accepts a frontend and answers its messages. Returns whether there was anything to do. A frontend's
    /// error only ends its connection, so an error from here is the tender's own.
    pub fn handle_messages(&mut self) -> Result<bool, PortError> {
        if self.connection.is_some() && self.queues.memory_was_truncated() {
            return self.fail(PortError::Truncated).map(|()| true);
        }
        if !self.may_be_readable && self.drain.is_none() {
            return Ok(false);
        }
        for handled in 0..MESSAGES_PER_TURN {
            let step =
                if self.connection.is_some() { self.handle_message() } else { self.accept() };
            match step {
                Ok(true) => self.may_be_readable = true,
                Ok(false) => {
                    self.may_be_readable = false;
                    return Ok(handled > 0);
                }
                Err(error) => self.fail(error)?,
            }
        }
        Ok(true)
    }

    /// Accepts a waiting frontend, and returns whether it did. A new frontend stays in the listen backlog until
    /// the last one has gone and its requests are no longer in flight.
    fn accept(&mut self) -> Result<bool, PortError> {
        if self.queues.iter().any(|queue| queue.in_flight > 0) {
            return Ok(false);
        }
        self.queues.clear();
        self.drain = None;
        if !await_readable(&[self.listener.fd().as_fd()], Some(Duration::ZERO)) {
            return Ok(false);
        }
        // Make the session before accepting. A connection dies with the tender until it is in the descriptor
        // slot, so as little as possible is done between accepting and storing it.
        let session = Session::new(&self.device)?;
        let Ok(socket) =
            accept_with(self.listener.fd(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        else {
            return Ok(false);
        };
        self.state.accepted.add(1);
        let mut connection = Connection::new(socket.into(), session);
        connection.begin(ConnectionStore { fd_slot: &self.fd_slot, state: &self.state })?;
        let watch = self.poller.watch(&connection.socket, Source::Port(self.state.number))?;
        self.connection = Some((connection, watch));
        self.state.connected.set(true);
        self.state.shared.announce();
        Ok(true)
    }

    fn handle_message(&mut self) -> Result<bool, PortError> {
        let Some((connection, _)) = &mut self.connection else { return Ok(false) };
        let store = ConnectionStore { fd_slot: &self.fd_slot, state: &self.state };
        let Some((header, message)) = connection.message(store)? else { return Ok(false) };
        // Disabling a ring drains it as stopping does, since Cloud Hypervisor disables rings without stopping
        // them before it takes a snapshot or migrates.
        if let Message::Ring(index, RingMessage::Stop | RingMessage::Enable(false)) = message
            && let Some(ring) =
                connection.session.rings.get_mut(index).filter(|ring| ring.kick.is_some())
        {
            self.drain = Some(Drain::Queue(index as u16));
            if let Some(queue) = self.queues.get(index) {
                queue.open = false;
                ring.base = queue.next_available().into();
                if queue.in_flight + queue.inherited() > 0 {
                    return Ok(false);
                }
            } else if self.fenced.is_none() {
                return Ok(false);
            }
            self.queues.stop(index);
            self.drain = None;
        }
        let session = &mut connection.session;
        let is_load = matches!(message, Message::CheckState) && session.incoming_state.is_some();
        let answer = if is_load || matches!(message, Message::SaveState) {
            session.check_transfer()?;
            let answer = match std::mem::take(&mut self.transfer) {
                TransferStep::None => {
                    self.transfer = TransferStep::Asked(match &session.incoming_state {
                        Some(file) if is_load => Transfer::Load(file.clone()),
                        _ => Transfer::Save(device_state::new_file()?),
                    });
                    return Ok(true);
                }
                step @ (TransferStep::Asked(_) | TransferStep::Begun(_)) => {
                    self.transfer = step;
                    return Ok(false);
                }
                TransferStep::Succeeded(_) if is_load => SessionReply::word(0),
                TransferStep::Succeeded(file) => SessionReply::state_file(file),
                TransferStep::Failed if is_load => SessionReply::word(FAILED),
                TransferStep::Failed => SessionReply::word(FAILED | NO_DESCRIPTOR),
            };
            session.incoming_state = None;
            answer
        } else {
            session.apply(message, &self.device)?
        };
        self.queues.sync_with(&mut connection.session, self.fenced)?;
        connection.answer(header, answer, store)?;
        self.announce_stale_config();
        Ok(true)
    }

    /// Takes the transfer that the frontend has asked for. It gets no answer until [`Self::end_transfer`].
    pub fn begin_transfer(&mut self) -> Option<Transfer> {
        match std::mem::take(&mut self.transfer) {
            TransferStep::Asked(transfer) => {
                let (Transfer::Save(file) | Transfer::Load(file)) = &transfer;
                self.transfer = TransferStep::Begun(file.clone());
                Some(transfer)
            }
            step => {
                self.transfer = step;
                None
            }
        }
    }

    /// Lets the frontend have its answer, if it still waits for the transfer of this file. The protocol has no place
    /// for the reason of a failure, so that goes to the status.
    pub fn end_transfer(&mut self, file: &Fd, outcome: Result<(), &(dyn Error + 'static)>) {
        if matches!(&self.transfer, TransferStep::Begun(awaited) if awaited == file) {
            self.may_be_readable = true;
            self.transfer = match outcome {
                Ok(()) => TransferStep::Succeeded(file.clone()),
                Err(error) => {
                    self.state.report_error(error);
                    TransferStep::Failed
                }
            };
        }
    }

    pub fn demand(&self) -> Demand {
        match self.connection.as_ref().map(|(connection, _)| &connection.session) {
            Some(session) if session.has_enabled_ring() => Demand::Serve,
            _ if self.queues.is_any_started() => Demand::Keep,
            Some(session) if !session.is_migrating() => Demand::Keep,
            _ => Demand::Release,
        }
    }

    /// Says whether rings may start. Those that run already go on.
    pub fn set_active(&mut self, is_active: bool) -> Result<(), PortError> {
        let was_active = std::mem::replace(&mut self.queues.is_active, is_active);
        if let Some((connection, _)) = self.connection.as_mut().filter(|_| is_active && !was_active)
        {
            self.queues
                .sync_with(&mut connection.session, self.fenced)
                .or_else(|error| self.fail(error))?;
            self.announce_stale_config();
        }
        Ok(())
    }

    pub fn change_config(&mut self, config_space: &[u8]) {
        if self.device.config_space != config_space {
            Rc::make_mut(&mut self.device).config_space = config_space.into();
            self.has_announced_config = false;
            self.announce_stale_config();
        }
    }

    /// Tells a frontend whose copy of the config space is out of date. QEMU ignores that while its device is
    /// stopped, as in a paused machine, so it is told each time that the device starts, until it has read the
    /// space again.
    fn announce_stale_config(&mut self) {
        if !self.queues.is_driven() {
            self.has_announced_config = false;
        } else if let Some((Connection { session, .. }, _)) = &self.connection
            && let Some(socket) = &session.channel
            && !self.has_announced_config
            && session.config.is_stale(&self.device)
        {
            self.has_announced_config = true;
            channel::announce_change(socket);
        }
    }

    /// The tenant's value of the [`Device::writable_byte`]. None if it was given that by an earlier backend.
    #[inline]
    pub fn writable_byte(&self) -> Option<u8> {
        self.connection.as_ref()?.0.session.config.writable_byte
    }

    /// Records a value of the [`Device::writable_byte`] that the tenant's behaviour has shown.
    pub fn set_writable_byte(&mut self, value: u8) {
        if let Some((connection, _)) = &mut self.connection
            && let Some(ledger_file) = self.queues.ledger_file()
        {
            connection.session.config.writable_byte = Some(value);
            ledger_file.set_config(connection.session.config);
        }
    }

    pub fn hang_up(&mut self) -> Result<(), PortError> {
        self.fail(PortError::Closed)
    }

    /// Ends the connection. What is in flight stays in the ledger, for the frontend's return.
    fn fail(&mut self, error: PortError) -> Result<(), PortError> {
        let hung_up = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        };
        match &error {
            PortError::Closed => {}
            PortError::Io(cause) if hung_up(cause) => {}
            _ => self.state.report_error(&error),
        }
        ConnectionStore { fd_slot: &self.fd_slot, state: &self.state }.forget()?;
        if let Some((connection, _)) = self.connection.take() {
            let _ = shutdown(&connection.socket, Shutdown::Both);
        }
        for queue in self.queues.iter() {
            queue.notify();
            queue.open = false;
            queue.disown_inherited();
        }
        self.drain = Some(Drain::All);
        self.transfer = TransferStep::None;
        self.may_be_readable = true;
        self.state.connected.set(false);
        self.state.shared.announce();
        Ok(())
    }

    pub fn features(&self) -> u64 {
        self.connection.as_ref().map_or(0, |(connection, _)| connection.session.features)
    }

    /// See [`Session::resets`].
    pub fn resets(&self) -> u64 {
        self.connection.as_ref().map_or(0, |(connection, _)| connection.session.resets)
    }

    /// See [`Queues::pop`].
    pub fn pop(&mut self, limit: usize, new: usize, accept: impl FnMut(Taken)) -> usize {
        self.queues.pop(limit, new, accept)
    }

    /// Ends the tender's work on a chain, and completes it with `written` bytes. If `written` is none, the
    /// chain is not completed and stays in the ledger.
    pub fn release(&mut self, queue: u16, head: u16, written: Option<u32>) {
        let queue =
            self.queues.get(queue.into()).expect("a queue runs while it has chains in flight");
        queue.in_flight -= 1;
        if let Some(written) = written {
            queue.complete(head, written);
        }
    }

    /// Marks a request's buffers in the dirty log, if there is one. It must precede [`Self::release`].
    #[inline]
    pub fn mark_written(&mut self, queue: u16, chain: &Chain) {
        if let Some(queue) = self.queues.get(queue.into()) {
            queue.vring.mark_written(chain);
        }
    }

    /// Forgets a queue's inherited chains, which stay in the ledger. Returns whether there were any.
    pub fn disown_inherited(&mut self, queue: u16) -> bool {
        self.queues.get(queue.into()).is_some_and(|queue| queue.disown_inherited())
    }

    pub fn notify(&mut self) {
        self.queues.iter().for_each(|queue| queue.notify());
    }

    /// Asks for kicks, before sleeping. Returns whether a chain has arrived already.
    pub fn expect_kicks(&mut self) -> bool {
        self.queues.open(false).fold(false, |found, queue| queue.expect_kick() | found)
    }

    /// The running queues that hold buffers for the backend to fill, and no requests.
    pub fn receive_queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.open(true)
    }

    pub fn decline_kicks(&mut self) {
        self.queues.iter().for_each(|queue| queue.decline_kicks());
    }
}
