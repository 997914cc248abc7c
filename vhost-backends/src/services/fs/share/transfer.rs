//! Saving a port's session for its frontend, and loading one in its place.
//!
//! The frontend's message is answered only at the end, so a successor starts a transfer again from the beginning. A load
//! first ends the port's session, which frees whatever an earlier try has opened.

use bulkhead_abi::fs::Handle;
use bulkhead_host::ipc::Fd;

use super::Share;
use crate::services::fs::saved::TransferError;
use crate::services::fs::worker::job::WorkerTask;
use crate::services::fs::worker::load::Loading;
use crate::services::fs::worker::transfer::{TransferProgress, TransferTask};
use crate::vhost_user::Transfer;

/// One port's transfer. A worker has a task of it, unless the load has yet to begin.
pub struct PortTransfer {
    file: Fd,
    /// A load that waits until the places of the port's last session are free.
    awaits_places: bool,
    /// The session that a load has begun.
    session: u64,
    /// The connection that asked for it.
    connection: u64,
}

/// A transfer that is over.
pub struct EndedTransfer {
    pub port: u16,
    pub file: Fd,
    pub outcome: Result<(), TransferError>,
}

impl Share {
    /// Whether the port still has a transfer under way, perhaps for a frontend that has gone.
    pub fn is_transferring(&self, port: u16) -> bool {
        self.transfers.contains_key(&port)
    }

    pub fn begin_transfer(&mut self, port: u16, transfer: Transfer) {
        let (Transfer::Save(file) | Transfer::Load(file)) = &transfer;
        let awaits_places = matches!(transfer, Transfer::Load(_));
        let connection = self.connection(port);
        self.transfers.insert(
            port,
            PortTransfer { file: file.clone(), awaits_places, session: 0, connection },
        );
        let session = self.session(port);
        match transfer {
            Transfer::Load(_) => self.begin_session(port, 0),
            // The outcome of a parked request's change is only in this journal.
            Transfer::Save(_) if self.intents.has_parked(session) => {
                self.end_transfer(port, Err(TransferError::Unanswered));
            }
            Transfer::Save(to) => {
                let handles = self.handles.held_by(session);
                self.submit(port, TransferTask::Save { to, options: self.options(port), handles });
            }
        }
    }

    /// Begins the loads that can begin, and returns a transfer that has ended, if any has.
    pub fn next_ended_transfer(&mut self) -> Option<EndedTransfer> {
        for (&port, transfer) in &mut self.transfers {
            if self.handles.is_settled() && std::mem::take(&mut transfer.awaits_places) {
                let task =
                    TransferTask::Read { from: transfer.file.clone(), read_only: self.read_only };
                self.workers.submit(WorkerTask::Transfer(port, Box::new(task)));
            }
        }
        self.ended_transfers.pop()
    }

    fn connection(&self, port: u16) -> u64 {
        self.journal.sessions[usize::from(port)].connection.get()
    }

    fn submit(&self, port: u16, task: TransferTask) {
        self.workers.submit(WorkerTask::Transfer(port, Box::new(task)));
    }

    pub(super) fn on_transfer_progress(
        &mut self,
        port: u16,
        progress: Result<TransferProgress, TransferError>,
    ) {
        if self.transfers[&port].connection != self.connection(port) {
            return self.end_transfer(port, Ok(()));
        }
        match progress.and_then(|progress| self.take_up(port, progress)) {
            Ok(Some(rest)) if !rest.is_done() => self.submit(port, TransferTask::Open(rest)),
            outcome => self.end_transfer(port, outcome.map(drop)),
        }
    }

    /// Takes up what a worker has done, and returns what is left of a load.
    fn take_up(
        &mut self,
        port: u16,
        progress: TransferProgress,
    ) -> Result<Option<Loading>, TransferError> {
        match progress {
            TransferProgress::Saved => Ok(None),
            TransferProgress::Read { options, last_serial, rest } => {
                // The tenant may still name a handle that was not saved, so no new one may have its number.
                self.journal.last_serial.set(self.journal.last_serial.get().max(last_serial));
                self.begin_session(port, options);
                self.journal.sessions[usize::from(port)].was_loaded.set(true);
                let session = self.session(port);
                self.transfers.entry(port).and_modify(|transfer| transfer.session = session);
                Ok(Some(rest))
            }
            TransferProgress::Opened { opened, rest } => {
                for (saved, file) in opened {
                    let handle = Handle(saved.handle);
                    self.handles.adopt(self.session(port), (handle, saved.count), file)?;
                    self.journal.flocks.set(handle, false);
                    self.journal.unreported_failures.set(handle, saved.has_failed);
                }
                Ok(Some(rest))
            }
        }
    }

    fn end_transfer(&mut self, port: u16, outcome: Result<(), TransferError>) {
        let transfer = self.transfers.remove(&port).expect("the port has a transfer");
        if outcome.is_err() && transfer.session != 0 {
            self.begin_session(port, 0);
        }
        self.ended_transfers.push(EndedTransfer { port, file: transfer.file, outcome });
    }
}
