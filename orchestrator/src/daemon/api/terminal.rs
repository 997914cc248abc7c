//! Logs and consoles.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::{ConsoleInput, Key, Kind, LogsRequest, Output, Reference};
use bulkhead_vmms::machine::{CONSOLE_LOG, CONSOLE_SOCKET};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::{Status, Streaming};

use super::caller::Caller;
use super::operate::subject;
use super::stream::ResponseSender;
use crate::daemon::context::Daemon;
use crate::daemon::run_dir::LOG;

const CHUNK_BYTES: usize = 32 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

/// Reads the log of a machine or a backend for one call.
pub struct Log {
    key: Key,
    path: PathBuf,
    request: LogsRequest,
    current: Option<OpenLog>,
}

struct OpenLog {
    file: File,
    inode: u64,
    bytes_read: u64,
}

impl Log {
    pub fn open(daemon: &Daemon, caller: &Caller, request: LogsRequest) -> Result<Self, Status> {
        let key = subject(daemon, caller, request.reference.as_ref())?;
        let name = match key.kind {
            Kind::Machine => CONSOLE_LOG,
            kind if kind.has_backend() => {
                caller.require_operator("read a backend's log").map(|()| LOG)?
            }
            _ => {
                return Err(Status::invalid_argument(format!(
                    "{key} has no log; name a machine, a volume, a network, a share or a component"
                )));
            }
        };
        Ok(Self { path: daemon.layout.run_dir(&key).path(name), key, request, current: None })
    }

    /// What has been written since the last call, across the log's rotation.
    fn news(&mut self) -> Vec<u8> {
        let mut news = Vec::new();
        let on_disk = self.path.metadata().ok();
        if let Some(OpenLog { file, bytes_read, .. }) = &mut self.current {
            *bytes_read += file.read_to_end(&mut news).unwrap_or(0) as u64;
        }
        let is_current = |on_disk: &fs::Metadata| {
            self.current.as_ref().is_some_and(|open| open.inode == on_disk.ino())
        };
        let has_shrunk = || {
            self.current.as_ref().is_some_and(|open| {
                open.file.metadata().is_ok_and(|file| file.len() < open.bytes_read)
            })
        };
        if on_disk.is_some_and(|on_disk| !is_current(&on_disk) || has_shrunk()) {
            self.current = File::open(&self.path).ok().and_then(|mut file| {
                let inode = file.metadata().ok()?.ino();
                let read = file.read_to_end(&mut news).ok()?;
                Some(OpenLog { file, inode, bytes_read: read as u64 })
            });
        }
        news
    }

    pub async fn run(
        mut self,
        daemon: Arc<Daemon>,
        responses: ResponseSender<Output>,
    ) -> Result<(), Status> {
        let mut text = fs::read(format!("{}.1", self.path.display())).unwrap_or_default();
        text.extend(self.news());
        if let Some(lines) = self.request.tail_lines {
            let kept: usize = text
                .split_inclusive(|&byte| byte == b'\n')
                .rev()
                .take(lines as usize)
                .map(<[u8]>::len)
                .sum();
            text.drain(..text.len() - kept);
        }
        loop {
            for chunk in text.chunks(CHUNK_BYTES) {
                responses.send(Output { data: chunk.into() }).await?;
            }
            if !self.request.follow
                || tokio::task::block_in_place(|| daemon.store.get(&self.key).is_none())
            {
                return Ok(());
            }
            tokio::time::sleep(FOLLOW_INTERVAL).await;
            text = self.news();
        }
    }
}

pub fn console_socket(
    daemon: &Daemon,
    caller: &Caller,
    machine: Option<&Reference>,
) -> Result<UnixStream, Status> {
    let key = subject(daemon, caller, machine)?;
    if key.kind != Kind::Machine {
        return Err(Status::invalid_argument(format!("{key} has no console; name a machine")));
    }
    let connect = |socket: std::os::unix::net::UnixStream| {
        socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket))
    };
    let socket =
        std::os::unix::net::UnixStream::connect(daemon.layout.run_dir(&key).path(CONSOLE_SOCKET))
            .and_then(connect);
    socket.map_err(|_| Status::failed_precondition(format!("{key} is not running")))
}

/// Relays between the caller and a machine's console, until the machine stops or the caller hangs up. Output goes on
/// after the caller's input has ended.
pub async fn relay(
    socket: UnixStream,
    first: Vec<u8>,
    mut input: Streaming<ConsoleInput>,
    responses: ResponseSender<Output>,
) -> Result<(), Status> {
    let (mut screen, mut keyboard) = socket.into_split();
    let typing = async {
        let mut data = first;
        while keyboard.write_all(&data).await.is_ok()
            && let Ok(Some(next)) = input.message().await
        {
            data = next.data;
        }
        std::future::pending().await
    };
    let showing = async {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(len @ 1..) = screen.read(&mut buffer).await {
            responses.send(Output { data: buffer[..len].into() }).await?;
        }
        Ok(())
    };
    tokio::select! { ended = typing => ended, ended = showing => ended }
}
