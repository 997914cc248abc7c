//! The steps in which a worker saves or loads a session.

use bulkhead_abi::fs::Owner;
use bulkhead_host::ipc::Fd;

use super::executor::Executor;
use super::load::Loading;
use crate::services::fs::file::HandleFile;
use crate::services::fs::handles::HeldHandle;
use crate::services::fs::saved::{SavedHandle, TransferError};

/// A session's files were opened by many users, and a tenant may act as any of them.
const ROOT_USER: Owner = Owner { uid: 0, gid: 0 };

/// One step of a transfer, for a worker.
pub enum TransferTask {
    Save {
        to: Fd,
        options: u64,
        handles: Vec<HeldHandle>,
    },
    Read {
        from: Fd,
        read_only: bool,
    },
    /// Opens some more of the files.
    Open(Loading),
}

/// A finished [`TransferTask`].
pub enum TransferProgress {
    Saved,
    Read { options: u64, last_serial: u64, rest: Loading },
    Opened { opened: Vec<(SavedHandle, HandleFile)>, rest: Loading },
}

impl Executor {
    pub(super) fn transfer(
        &mut self,
        task: TransferTask,
    ) -> Result<TransferProgress, TransferError> {
        self.act_as(ROOT_USER, false)?;
        match task {
            TransferTask::Save { to, options, handles } => {
                self.save(options, &handles)?.write(&to).map(|()| TransferProgress::Saved)
            }
            TransferTask::Read { from, read_only } => self.begin_load(&from, read_only),
            TransferTask::Open(rest) => self.open_some(rest),
        }
    }
}

/// A path from the share's root, for a message.
pub(super) fn shown(path: &[u8]) -> String {
    String::from_utf8_lossy(path.strip_prefix(b"./").unwrap_or(path)).into()
}
