//! Making and verifying backups, and printing the manifests that restore one.

use std::io::{self, Write};

use bulkhead_client::{Api, objects};
use bulkhead_proto::{
    ApplyRequest, BackupSpec, BackupStatus, ConditionType, Key, Kind, Object, Phase, apply_response,
};
use clap::{Args, Subcommand};
use indicatif::ProgressBar;

use super::progress::{follow, progress};
use super::{CliError, Session, get};
use crate::plain;

/// The subcommands of `bulkhead backup`.
#[derive(Subcommand)]
pub enum Backup {
    /// Back up a volume, or all the volumes of a machine at one instant
    Create(Create),
    /// Read and check every chunk of a backup, or of a whole repository
    Verify {
        /// NAME, backup/NAME or repository/NAME
        object: String,
    },
    /// Print the manifests that restore all that a backup has, for `bulkhead apply -f -`
    Manifests {
        /// NAME or backup/NAME
        backup: String,
    },
}

/// The arguments of `bulkhead backup create` and `bulkhead volume backup`.
#[derive(Args)]
pub struct Create {
    /// NAME, volume/NAME or machine/NAME
    object: String,
    /// The new backup
    name: String,
    /// Where it is kept
    #[arg(long, value_name = "REPOSITORY")]
    to: String,
}

impl Backup {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        match self {
            Self::Create(create) => Ok(writeln!(io::stdout(), "{}", create.run(session).await?)?),
            Self::Verify { object } => verify(session, &object).await,
            Self::Manifests { backup } => {
                let (mut api, backup) = session.open_object(&backup, "backup").await?;
                for object in objects(&api.backup_manifests(backup).await?.get_ref().resources) {
                    write!(plain::stdout(), "---\n{}", get::yaml(&object.to_json(false))?)?;
                }
                Ok(())
            }
        }
    }
}

impl Create {
    /// Returns when the backup is whole. If the command is interrupted, the daemon goes on with it.
    pub async fn run(self, session: &Session) -> Result<String, CliError> {
        let (mut api, subject) = session.open_object(&self.object, "volume").await?;
        let spec = BackupSpec {
            repository: self.to.trim_start_matches("repository/").into(),
            ..Default::default()
        };
        let spec = match Kind::find(&subject.kind)? {
            Kind::Volume => BackupSpec { volume: subject.name, ..spec },
            Kind::Machine => BackupSpec { machine: subject.name, ..spec },
            _ => return Err(CliError::Usage("only a volume or a machine can be backed up")),
        };
        let key =
            Key::new(Kind::Backup, &subject.namespace, self.name.trim_start_matches("backup/"));
        let taken = || CliError::File(key.to_string(), "it exists already".into());
        if !create(&mut api, Object::new(&key, &spec)).await? {
            return Err(taken());
        }
        let (bar, mut failures) = (progress(0), 0);
        let ended = follow(&mut api, &key, |backup| {
            let status: BackupStatus = backup.status();
            let why = backup.condition(ConditionType::Ready).unwrap_or_default();
            if status.failures > std::mem::replace(&mut failures, status.failures)
                && backup.phase()? == Phase::Pending
            {
                let _ = bar
                    .suspend(|| writeln!(plain::stderr(), "{key}: {}; trying again", why.message));
            }
            bar.set_length(status.planned_bytes);
            bar.set_position(status.read_bytes);
            bar.set_message(if status.progress.is_empty() {
                format!("{} ", why.message)
            } else {
                String::new()
            });
            match backup.phase()? {
                Phase::Pending => None,
                Phase::Ready if status.found => Some(Err(taken())),
                Phase::Ready => Some(Ok(format!(
                    "{key} created: {} at {}, {} added",
                    status.size, status.time, status.added
                ))),
                _ => Some(Err(CliError::File(
                    key.to_string(),
                    format!("it has failed: {}", why.message),
                ))),
            }
        });
        ended.await?
    }
}

/// Returns false if the backup exists already.
async fn create(api: &mut Api, backup: Object) -> Result<bool, CliError> {
    if api.get(backup.key().reference()).await.is_ok() {
        return Ok(false);
    }
    let request = ApplyRequest { resources: vec![backup.to_resource()], dry_run: false };
    let results = api.apply(request).await?.into_inner().results;
    Ok(results.iter().all(|result| result.change() == apply_response::Change::Created))
}

async fn verify(session: &Session, typed: &str) -> Result<(), CliError> {
    let (mut api, reference) = session.open_object(typed, "backup").await?;
    let mut messages = api.verify(reference).await?.into_inner();
    let bar = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    let (mut problems, mut chunks, mut backups) = (0, 0, 0);
    while let Some(message) = messages.message().await? {
        (chunks, backups) = (message.checked_chunks, message.total_backups);
        bar.set_message(format!(
            "{chunks} chunks, {} of {backups} backups",
            message.checked_backups
        ));
        if !message.problem.is_empty() {
            problems += 1;
            bar.suspend(|| writeln!(plain::stdout(), "{}: {}", message.backup, message.problem))?;
        }
    }
    drop(bar);
    if problems > 0 {
        return Err(CliError::File(
            typed.into(),
            format!("damage was found; problems: {problems}"),
        ));
    }
    Ok(writeln!(io::stdout(), "no damage; backups: {backups}, chunks: {chunks}")?)
}
