//! Sending a snapshot, or a volume at one instant, as a raw image.

use std::io::{self, BufReader, PipeReader, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_backends::config::DiskConfig;
use bulkhead_backends::image_job::ImageJobKind;
use bulkhead_host::process::await_readable;
use bulkhead_proto::{ExportRequest, Kind, Object, Piece, VolumeSnapshotSpec, VolumeSpec};
use tokio::task::{block_in_place, spawn_blocking};
use tonic::Status;

use super::caller::{AccessMode, Caller};
use super::error::failed;
use super::operation::{BusyGuard, Cancellation};
use super::read::find;
use super::snapshot;
use super::stream::ResponseSender;
use crate::daemon::context::Daemon;
use crate::daemon::disks::{self, DisksError};
use crate::daemon::origin;
use crate::pieces::{Checksum, Cutter};

const MAX_EMITTED_BYTES: u64 = 1 << 20;
const CANCEL_RECHECK: Duration = Duration::from_millis(100);

/// An export that has been authorised, and whose snapshot is ready.
pub struct SnapshotExport {
    snapshot: Arc<Object>,
    checksum: Checksum,
    /// Keeps the snapshot, and its place in the quota, for as long as its file is open.
    job: BusyGuard,
}

impl SnapshotExport {
    pub fn open(
        daemon: &Arc<Daemon>,
        caller: &Caller,
        request: ExportRequest,
        cancellation: &Cancellation,
    ) -> Result<Self, Status> {
        let check_encryption = |is_encrypted: bool| {
            if is_encrypted {
                caller.require_operator("export what is encrypted")?;
            }
            if is_encrypted && !request.decrypt {
                Err(Status::failed_precondition(
                    "it is encrypted, and its export is not; pass --decrypt",
                ))
            } else {
                Ok(())
            }
        };
        let (snapshot, job) = match (&request.volume, &request.snapshot) {
            (Some(_), Some(_)) => {
                return Err(Status::invalid_argument("name a volume or a snapshot, not both"));
            }
            (Some(volume), None) => {
                let key = caller.key_of_kind(Some(volume), Kind::Volume, AccessMode::Write)?;
                let volume = daemon.store.read(|state| find(state, caller, &key))?;
                check_encryption(volume.spec::<VolumeSpec>().encryption.is_some())?;
                snapshot::take(daemon, caller, &key, None, cancellation)?
            }
            (None, named) => {
                let key =
                    caller.key_of_kind(named.as_ref(), Kind::VolumeSnapshot, AccessMode::Read)?;
                let snapshot = snapshot::await_ready(daemon, caller, &key, cancellation)?;
                (snapshot, BusyGuard::begin(daemon, &key))
            }
        };
        check_encryption(snapshot.spec::<VolumeSnapshotSpec>().encryption.is_some())?;
        let checksum = if request.sparse { Checksum::Digest } else { Checksum::Sha256 };
        Ok(Self { snapshot, checksum, job })
    }

    pub async fn run(
        self,
        daemon: Arc<Daemon>,
        caller: Caller,
        responses: ResponseSender<Piece>,
    ) -> Result<(), Status> {
        // Dropping this future drops the guard, which cancels the thread that reads the snapshot.
        let (cancellation, _guard) = Cancellation::new();
        let (sender, mut pieces) = tokio::sync::mpsc::channel(4);
        let send =
            move |piece| sender.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe.into());
        let snapshot = Arc::clone(&self.snapshot);
        let cutting_daemon = Arc::clone(&daemon);
        let cutting = spawn_blocking(move || {
            let cut = self.cut(&cutting_daemon, Cutter::new(self.checksum, send), &cancellation);
            drop(self.job);
            cut
        });
        let sending = async {
            while let Some(piece) = pieces.recv().await {
                responses.send(piece).await?;
            }
            cutting.await.map_err(failed)?.map_err(|error| caller.censor(failed(error)))
        };
        let deletion = async {
            // Wait for a deletion that comes while the snapshot is still being read. A later deletion is no error: a
            // temporary snapshot is deleted as soon as its last piece has been read.
            while block_in_place(|| {
                daemon.still_has(&snapshot) || !daemon.busy.is_busy(&snapshot.key())
            }) {
                tokio::time::sleep(CANCEL_RECHECK).await;
            }
        };
        tokio::select! {
            sent = sending => sent,
            () = deletion => Err(Status::aborted(format!("{} was deleted", snapshot.key()))),
        }
    }

    fn cut(
        &self,
        daemon: &Daemon,
        mut cutter: Cutter<impl FnMut(Piece) -> io::Result<()>>,
        cancellation: &Cancellation,
    ) -> Result<(), DisksError> {
        let key = self.snapshot.key();
        let spec = self.snapshot.spec::<VolumeSnapshotSpec>();
        let backing = daemon.store.read(|state| {
            disks::backing(daemon, state, &key.namespace, spec.source.as_ref(), &spec.backing)
        });
        let format = disks::format_named(&spec.format);
        let config = DiskConfig {
            read_only: true,
            backing,
            key_file: spec.encryption.map(|key| key.key_file.into()),
            ..DiskConfig::new(daemon.layout.snapshot_file(&key), Some(format))
        };
        if origin::is_replaced(&config.image)
            || config.backing.iter().any(|layer| origin::is_replaced(&layer.path))
        {
            return Err(io::Error::other("its file, or one beneath it, has been replaced").into());
        }
        let mut image_job =
            disks::image_job(daemon, config, ImageJobKind::Export, &spec.isolation)?;
        // Check that the opened file is the right one: the snapshot may have been deleted, and its name reused.
        if !daemon.still_has(&self.snapshot) {
            return Err(io::Error::other("it was deleted").into());
        }
        let (pipe, output) = io::pipe()?;
        image_job.output = Some(output.into());
        let state = image_job.image.state()?;
        let job = image_job.start()?;
        let mut emitted = BufReader::new(Emitted { pipe, cancellation });
        let disordered = || io::Error::other("the component's pieces are out of order");
        let mut header = [[0; 8]; 2];
        while emitted.read_exact(header.as_flattened_mut()).is_ok() {
            let [offset, len] = header.map(u64::from_ne_bytes);
            let hole = offset.checked_sub(cutter.len()).filter(|_| len <= MAX_EMITTED_BYTES);
            cutter.skip(hole.ok_or_else(disordered)?);
            let mut data = vec![0; len as usize];
            emitted.read_exact(&mut data)?;
            cutter.push(&data)?;
        }
        job.finish_while(|| cancellation.is_wanted())?;
        cutter.skip(state.bytes.get().checked_sub(cutter.len()).ok_or_else(disordered)?);
        Ok(cutter.finish().map(drop)?)
    }
}

/// The image job's output. A read fails once the export is cancelled.
struct Emitted<'a> {
    pipe: PipeReader,
    cancellation: &'a Cancellation,
}

impl Read for Emitted<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.cancellation.is_wanted() {
            if await_readable(&[self.pipe.as_fd()], Some(CANCEL_RECHECK)) {
                return self.pipe.read(bytes);
            }
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }
}
