//! `bulkhead volume import`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};

use bulkhead_backends::Content;
use bulkhead_client::Api;
use bulkhead_host::staging;
use bulkhead_proto::{ImportRequest, Key, Kind, Object, Piece, VolumeSpec, quantity, resource};
use clap::Args;
use indicatif::ProgressBar;
use tokio_stream::wrappers::ReceiverStream;

use super::{PIPE, about, checksums};
use crate::cli::progress::progress;
use crate::cli::{CliError, Session};
use crate::convert;
use crate::pieces::{self, Checksum, Cutter, DATA_BYTES};

/// The arguments of `bulkhead volume import`.
#[derive(Args)]
pub struct Import {
    /// The new volume
    name: String,
    /// A file, a block device, a pipe, or - for standard input
    file: PathBuf,
    /// raw takes the file's bytes as they are, and qcow2 refuses any other disk [default: by the file's signature]
    #[arg(long, value_parser = ["raw", "qcow2"])]
    format: Option<String>,
    /// [default: the image's]
    #[arg(long, value_parser = quantity::parse)]
    size: Option<u64>,
    /// For a file that is encrypted with LUKS: its passphrase, as a file on the daemon's host
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// For the operator [default: microvm]
    #[arg(long, value_parser = ["microvm", "process"])]
    isolation: Option<String>,
    /// Also print the SHA-256 of the whole file, which takes time for its holes too
    #[arg(long)]
    sha256: bool,
}

/// Sends the file, skipping its holes. Fails if the file changes meanwhile, since it would arrive
/// as a mix of two versions.
pub fn cut(
    file: &File,
    mut cutter: Cutter<impl FnMut(Piece) -> io::Result<()>>,
) -> io::Result<String> {
    let (len, modified) = (pieces::length(file)?, file.metadata()?.modified()?);
    let (progress, mut data) = (progress(len), vec![0; DATA_BYTES]);
    while cutter.len() < len {
        let start = staging::next_data(file, cutter.len())?.min(len);
        cutter.skip(start - cutter.len());
        let data = &mut data[..(len - start).min(DATA_BYTES as u64) as usize];
        file.read_exact_at(data, start)?;
        cutter.push(data)?;
        progress.set_position(cutter.len());
    }
    if (pieces::length(file)?, file.metadata()?.modified()?) != (len, modified) {
        return Err(io::Error::other("it was written to while it was being imported"));
    }
    cutter.finish()
}

/// Sends all that comes through a pipe.
fn cut_pipe(
    pipe: &File,
    mut cutter: Cutter<impl FnMut(Piece) -> io::Result<()>>,
) -> io::Result<String> {
    let (progress, mut data) = (progress(0), Vec::with_capacity(DATA_BYTES));
    while pipe.take(DATA_BYTES as u64).read_to_end(&mut data)? > 0 {
        cutter.push(&data)?;
        progress.set_length(cutter.len());
        progress.set_position(cutter.len());
        data.clear();
    }
    if cutter.len() == 0 {
        Err(io::Error::other("nothing has come through it"))
    } else {
        cutter.finish()
    }
}

impl Import {
    fn open(&self) -> io::Result<File> {
        let file = match self.file == Path::new(PIPE) {
            true => io::stdin().as_fd().try_clone_to_owned()?.into(),
            false => File::open(&self.file)?,
        };
        if file.is_terminal() { Err(io::Error::other("it is a terminal")) } else { Ok(file) }
    }

    /// The volume's size, if the file tells that before it is unpacked or converted. The daemon can then refuse one that
    /// is beyond the quota before the file is sent.
    fn own_size(&self, file: &File) -> io::Result<Option<u64>> {
        pieces::length(file)?;
        let is_verbatim = self.format.as_deref() == Some("raw");
        match if is_verbatim { Content::Raw } else { Content::of(file)? } {
            Content::Raw | Content::Luks => pieces::volume_bytes(file, false).map(Some),
            Content::Qcow2 => pieces::volume_bytes(file, true).map(Some),
            other => convert::check_readable(other).map(|()| None).map_err(io::Error::other),
        }
    }

    pub async fn run(self, session: &Session) -> Result<String, CliError> {
        let file = self.open().map_err(about(&self.file))?;
        let is_pipe =
            pieces::length(&file).is_err_and(|error| error.kind() == io::ErrorKind::NotSeekable);
        if is_pipe && self.sha256 {
            return Err(CliError::Usage(
                "--sha256 needs a file, since a pipe cannot be read again",
            ));
        }
        let own_size =
            if is_pipe { None } else { self.own_size(&file).map_err(about(&self.file))? };
        let key_file = self.key_file.as_deref().map(path::absolute).transpose()?;
        let spec = VolumeSpec {
            size: self.size.or(own_size).map(quantity::format).unwrap_or_default(),
            format: self.format.unwrap_or_default(),
            isolation: self.isolation.unwrap_or_default(),
            encryption: key_file
                .map(|path| bulkhead_proto::Encryption { key_file: path.display().to_string() }),
            ..VolumeSpec::default()
        };
        let (mut api, namespace) = session.open().await?;
        let key = Key::new(Kind::Volume, &namespace, self.name.trim_start_matches("volume/"));
        let Some(resource::Kind::Volume(volume)) = Object::new(&key, &spec).to_resource().kind
        else {
            unreachable!("the key is a volume's")
        };
        let ((sender, requests), mut volume) = (tokio::sync::mpsc::channel(16), Some(volume));
        let reading = tokio::task::spawn_blocking(move || {
            let cutter = Cutter::new(Checksum::Digest, move |piece| {
                let sent = sender
                    .blocking_send(ImportRequest { volume: volume.take(), piece: Some(piece) });
                sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
            });
            let digest = if is_pipe { cut_pipe(&file, cutter)? } else { cut(&file, cutter)? };
            checksums(&digest, &file, self.sha256)
        });
        let imported = send_import(&mut api, ReceiverStream::new(requests)).await;
        drop(api);
        let checksums = match reading.await.map_err(io::Error::from)? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                return Err(about(&self.file)(error));
            }
            read => read,
        };
        let steps = imported?;
        let after =
            if steps.is_empty() { "".into() } else { format!(" after {}", steps.join(", ")) };
        Ok(format!("{key} created{after}, {}", checksums?))
    }
}

/// Makes the call, and shows a progress bar for each step of the daemon's conversion. Returns those steps.
async fn send_import(
    api: &mut Api,
    requests: ReceiverStream<ImportRequest>,
) -> Result<Vec<String>, CliError> {
    let mut reports = match api.import_with_progress(requests).await {
        Err(error) if error.code() == tonic::Code::Unimplemented => {
            return Err(CliError::Usage("the daemon is older than this command; upgrade it first"));
        }
        answer => answer?.into_inner(),
    };
    let mut steps = Vec::new();
    let mut bar = ProgressBar::hidden();
    loop {
        let report =
            reports.message().await?.ok_or(CliError::Usage("the daemon has not answered"))?;
        if report.volume.is_some() {
            return Ok(steps);
        }
        if steps.last() != Some(&report.step) {
            bar.finish_and_clear();
            bar = progress(report.total_bytes).with_message(format!("{} ", report.step));
            steps.push(report.step);
        }
        bar.set_length(report.total_bytes);
        bar.set_position(report.done_bytes);
    }
}
