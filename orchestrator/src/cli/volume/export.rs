//! `bulkhead volume export`.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::path::{self, Path, PathBuf};

use bulkhead_client::Api;
use bulkhead_host::staging;
use bulkhead_proto::{
    ExportRequest, Object, Reference, VolumeSnapshotSpec, VolumeStatus, quantity,
};
use clap::Args;

use super::import::cut;
use super::{PIPE, about, checksums};
use crate::cli::progress::progress;
use crate::cli::{CliError, Session};
use crate::pieces::{Checksum, Cutter, Ending, Joiner, Output, PieceError, Piped};
use crate::qcow2_writer::Qcow2Writer;

/// The arguments of `bulkhead volume export`.
#[derive(Args)]
pub struct Export {
    /// NAME, volume/NAME or snapshot/NAME
    object: String,
    /// A new file, which only you can read, or - for standard output
    file: PathBuf,
    /// A raw file is sparse. For standard output, qcow2 is first made in $TMPDIR or /var/tmp
    #[arg(long, value_parser = ["raw", "qcow2"], default_value = "raw")]
    format: String,
    /// Needed for what is encrypted, since the file is not
    #[arg(long)]
    decrypt: bool,
    /// Also print the SHA-256 of the whole file, which takes time for its holes too
    #[arg(long)]
    sha256: bool,
}

impl Export {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        if self.file == Path::new(PIPE) {
            let digest = self.to_standard_output(session).await?;
            return Ok(writeln!(io::stderr(), "wrote to standard output, digest {digest}")?);
        }
        let path = path::absolute(&self.file)?;
        if path.symlink_metadata().is_ok() {
            return Err(about(&self.file)(io::Error::other("it exists already")));
        }
        let (mut api, reference) = session.open_object(&self.object, "volume").await?;
        let file = staging::stage(&path.with_file_name("")).map_err(about(&self.file))?;
        let digest = self.receive_file(&mut api, reference, &file).await?;
        staging::publish(&file, &path).map_err(about(&self.file))?;
        let checksums = checksums(&digest, &file, self.sha256).map_err(about(&self.file))?;
        Ok(writeln!(io::stdout(), "wrote {}, {checksums}", self.file.display())?)
    }

    async fn to_standard_output(&self, session: &Session) -> Result<String, CliError> {
        if io::stdout().is_terminal() {
            return Err(CliError::Usage("standard output is a terminal; name a file, or pipe it"));
        }
        if self.sha256 {
            return Err(CliError::Usage(
                "--sha256 needs a file, since a pipe cannot be read again",
            ));
        }
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let (mut api, reference) = session.open_object(&self.object, "volume").await?;
        if self.format == "raw" {
            return self.receive(&mut api, reference, Piped(output, 0)).await;
        }
        // A qcow2 header says where the tables are, and that is known only at the end.
        let dir = PathBuf::from(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()));
        let file = staging::stage(&dir).map_err(about(&dir))?;
        let digest = self.receive_file(&mut api, reference, &file).await?;
        (&*file).rewind()?;
        io::copy(&mut &*file, &mut output)?;
        Ok(digest)
    }

    async fn receive_file(
        &self,
        api: &mut Api,
        reference: Reference,
        file: &File,
    ) -> Result<String, CliError> {
        match self.format.as_str() {
            "qcow2" => {
                self.receive(api, reference, Qcow2Writer::new(file)).await?;
                // The digest is that of the file, as an import of it prints.
                Ok(cut(file, Cutter::new(Checksum::Digest, |_| Ok(())))?)
            }
            _ => self.receive(api, reference, file).await,
        }
    }

    /// Downloads the export, and returns the digest of the disk's content.
    async fn receive(
        &self,
        api: &mut Api,
        reference: Reference,
        output: impl Output,
    ) -> Result<String, CliError> {
        let object = Object::from_resource(api.get(reference.clone()).await?.get_ref())?;
        let request = ExportRequest { decrypt: self.decrypt, sparse: true, ..Default::default() };
        let (request, size) = match object.kind.as_str() {
            "Volume" => (
                ExportRequest { volume: Some(reference), ..request },
                object.status::<VolumeStatus>().size,
            ),
            _ => (
                ExportRequest { snapshot: Some(reference), ..request },
                object.spec::<VolumeSnapshotSpec>().size,
            ),
        };
        let mut pieces = api.export(request).await?.into_inner();
        let (mut joiner, progress) =
            (Joiner::new(output, i64::MAX as u64), progress(quantity::bytes(&size)));
        loop {
            match joiner.push(pieces.message().await?.ok_or(PieceError::CutShort)?) {
                Ok(None) => progress.set_position(joiner.len()),
                Ok(Some(Ending::Digest(digest))) => return Ok(digest),
                Ok(Some(Ending::Sha256(_))) => {
                    return Err(CliError::Usage(
                        "the daemon is older than this command; upgrade it first",
                    ));
                }
                Err(PieceError::Io(error)) => return Err(about(&self.file)(error)),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
