//! Keeping a FUSE session alive when its engine, the stock daemon, is replaced by one that knows nothing of it.
//!
//! The tenant sees only node ids and handles that the init assigns and journals. The init translates them to each
//! engine's own. Requests are served one at a time, so at most one change is ever in doubt.

mod bytes;
mod changes;
mod journal;
mod nodes;
mod replay;
mod server;
mod translate;

use std::fs::File;

use bulkhead_fuse::{InHeader, OutHeader};
use bulkhead_linux_abi::queue::{Device, QueuedRequest};
use bulkhead_linux_abi::window::{BootStage, Queue, Word};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use self::bytes::get;
use self::journal::SessionJournal;
use self::nodes::Nodes;
use self::replay::{Key, ReplayLog};
use self::server::Server;
use crate::InitError;
use crate::frontend::DaemonQueue;
use crate::link::Link;

/// How a share is served.
pub struct Options {
    /// A number for the name of the hidden directory of parked files, so that two backends that share one directory
    /// each have their own.
    pub parking: u32,
    /// Tenants may make set-id programs.
    pub allows_privilege: bool,
    /// An open file on the shared filesystem, if the domain's own kernel has mounted it.
    pub volume: Option<File>,
}

/// The body of a FUSE reply, or its error.
type Reply = Result<Vec<u8>, Errno>;

struct Files {
    nodes: Nodes,
    replay: ReplayLog,
    allows_privilege: bool,
    /// The [`Word::Connection`] of the frontend that has mounted, or zero.
    connection: u64,
}

struct FuseRequest {
    key: Key,
    header: InHeader,
    body: Vec<u8>,
    /// How many bytes the reply may have after its header.
    room: usize,
}

pub fn serve(link: &Link, session: DaemonQueue, options: Options) -> Result<(), InitError> {
    let mut server = Server { link: link.clone(), session };
    let mut journal = SessionJournal::open(link);
    server
        .begin()
        .map_err(|errno| InitError::Unfit(format!("cannot open the shared directory ({errno})")))?;
    let [mount, connection] = journal.read(journal::SESSION);
    let mut files = Files {
        nodes: Nodes::load(server, journal, options.parking, options.volume),
        replay: ReplayLog::new(mount),
        allows_privilege: options.allows_privilege,
        connection,
    };
    let mut tender = Device::new(link.window.area(Queue::Requests));
    link.reach(BootStage::Serving);
    loop {
        // The frontend has gone, so drop its nodes and open files.
        if files.connection != 0 && files.connection != link.window.get(Word::Connection) {
            files.nodes.server.begin()?;
            files.begin_mount(0);
        }
        match tender.pop()? {
            Some(job) => {
                let written = files.answer(&tender, &job);
                tender.push(&job, written as u32);
                if tender.needs_signal() {
                    link.ring();
                }
                files.nodes.sweep();
            }
            None => link.requests.wait(),
        }
    }
}

impl Files {
    /// Starts a new mount in the journal. Call [`Server::begin`] first.
    fn begin_mount(&mut self, connection: u64) {
        (self.connection, self.replay.mount) = (connection, self.replay.mount + 1);
        self.nodes.clear();
        self.nodes.journal.write(journal::SESSION, [self.replay.mount, connection].as_bytes());
        self.nodes.journal.commit();
    }

    /// Serves one request, and returns the length of its reply.
    fn answer(&mut self, tender: &Device, job: &QueuedRequest) -> usize {
        let area = tender.area();
        let parts = &job.parts;
        let mut bytes = vec![0; parts.header.len() + parts.readable.len()];
        let copied = area.slice(parts.header.clone()).copy_to(&mut bytes);
        area.slice(parts.readable.clone()).copy_to(&mut bytes[copied..]);
        let Ok(header) = get::<InHeader>(&bytes, 0) else { return 0 };
        let room = parts.writable.len().saturating_sub(size_of::<OutHeader>());
        let key = Key { ticket: job.tag, unique: header.unique };
        let body = bytes.split_off(size_of::<InHeader>());
        let (error, data) = match self.perform(FuseRequest { key, header, body, room }) {
            Ok(data) if data.len() <= room => (0, data),
            Ok(_) => (-Errno::IO.raw_os_error(), Vec::new()),
            Err(errno) => (-errno.raw_os_error(), Vec::new()),
        };
        let header = OutHeader {
            len: (size_of::<OutHeader>() + data.len()) as u32,
            error,
            unique: header.unique,
        };
        area.slice(parts.writable.clone()).copy_from(&[header.as_bytes(), &data].concat());
        parts.writable.len().min(header.len as usize)
    }
}
