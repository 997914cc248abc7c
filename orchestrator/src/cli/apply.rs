//! `bulkhead apply`, and the reading of manifests.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bulkhead_proto::manifest::{self, MAX_FILE_BYTES};
use bulkhead_proto::{ApplyRequest, INDEX_METADATA, Object};
use clap::Args;

use super::{CliError, Session};

/// The arguments of `bulkhead apply`.
#[derive(Args)]
pub struct Options {
    /// A YAML or JSON file, a folder of them, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Have the daemon check everything, and change nothing
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "server", value_parser = ["server", "client", "none"])]
    dry_run: Option<String>,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let manifests = read_manifests(&self.files, session)?;
        let dry_run = self.dry_run.is_some_and(|mode| mode != "none");
        let resources = manifests.iter().map(|(_, object)| object.to_resource()).collect();
        let applied =
            session.open().await?.0.apply(ApplyRequest { resources, dry_run }).await.map_err(
                |refusal| {
                    let index = refusal
                        .metadata()
                        .get(INDEX_METADATA)
                        .and_then(|index| index.to_str().ok()?.parse::<usize>().ok());
                    match index.and_then(|index| manifests.get(index)) {
                        Some((file, _)) => CliError::File(file.clone(), refusal.message().into()),
                        None => refusal.into(),
                    }
                },
            )?;
        for ((_, object), result) in manifests.iter().zip(&applied.get_ref().results) {
            let change = result.change().as_str_name().to_lowercase();
            writeln!(
                io::stdout(),
                "{} {change}{}",
                object.key(),
                if dry_run { " (dry run)" } else { "" }
            )?;
        }
        Ok(())
    }
}

/// Returns each object with the name of its file. An object with no namespace gets the context's.
pub fn read_manifests(
    paths: &[PathBuf],
    session: &Session,
) -> Result<Vec<(String, Object)>, CliError> {
    let (mut manifests, namespace) = (Vec::new(), session.context()?.namespace);
    for path in paths {
        for file in files_of(path)
            .map_err(|error| CliError::File(path.display().to_string(), error.to_string()))?
        {
            let name = if file == Path::new("-") {
                "standard input".into()
            } else {
                file.display().to_string()
            };
            let refuse = |problem: String| CliError::File(name.clone(), problem);
            let bytes = read(&file).map_err(|error| refuse(error.to_string()))?;
            for mut object in manifest::parse(&bytes).map_err(|error| refuse(error.to_string()))? {
                let key = object.key();
                match (key.namespace.as_str(), session.named_namespace()) {
                    ("", _) if !key.kind.rule().host_wide => {
                        object.meta_mut().namespace.clone_from(&namespace)
                    }
                    (own, Some(named)) if !own.is_empty() && own != named => {
                        return Err(refuse(format!(
                            "{key}: metadata.namespace: is {own:?}, and -n says {named:?}"
                        )));
                    }
                    _ => {}
                }
                manifests.push((name.clone(), object));
            }
        }
    }
    if manifests.is_empty() {
        Err(CliError::Usage("there are no objects in the manifests"))
    } else {
        Ok(manifests)
    }
}

fn files_of(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_manifest = |file: &PathBuf| {
        // Skip hidden files, which editors and archivers leave beside the real ones.
        let is_hidden =
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden
            && file.extension().is_some_and(|ending| {
                ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
            })
    };
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(is_manifest);
    files.sort();
    Ok(files)
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}
