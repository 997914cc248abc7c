//! What the daemon tells a worker, and what the worker reports.

use std::collections::BTreeSet;
use std::fmt;

use bulkhead_host::ipc::Fd;
use bulkhead_proto::BackupRecord;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::Failure;
use crate::fetch::FetchJob;

/// What names a backup within a repository.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BackupName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for BackupName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

/// One piece of work on a repository.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Makes the repository if it is new. Reports the backups of these namespaces that are not `known` with their
    /// present tag, and the known ones that are gone.
    List {
        namespaces: BTreeSet<String>,
        known: Vec<(BackupName, String)>,
    },
    /// Reports one backup, with its manifests.
    Read(BackupName),
    Back(Box<BackupJob>),
    /// Deletes a backup, unless its record has another id than this.
    Delete(BackupName, String),
    /// Removes the pin of a restore that was given up.
    Unpin(BackupName),
    /// Fills in the files of a volume that is not being served yet.
    Fetch(Box<FetchJob>),
    /// Frees the chunks that no backup needs.
    Collect,
    /// Checks one backup, or all.
    Verify(Option<BackupName>),
}

/// A backup that is to be made.
#[derive(Serialize, Deserialize)]
pub struct BackupJob {
    pub name: BackupName,
    /// The record, without its time and its volumes' files.
    #[serde(with = "encoded")]
    pub record: BackupRecord,
    /// One for each of the record's volumes.
    pub volumes: Vec<VolumeToBackUp>,
}

/// How one volume of a backup is read.
#[derive(Serialize, Deserialize)]
pub struct VolumeToBackUp {
    /// A connection to its backend, from `Client::backup`.
    pub connection: Fd,
    pub format: String,
    pub lower: Vec<LowerFile>,
    /// The backup of the same namespace that it most likely differs least from, and its name in that.
    pub base: Option<(String, String)>,
}

/// A file beneath a volume's own, which never changes.
#[derive(Serialize, Deserialize)]
pub struct LowerFile {
    pub file: Fd,
    pub format: String,
    pub is_image: bool,
    /// Identifies the file on this host. Empty if nothing does, so that it is read each time.
    pub identity: String,
}

/// A backup that the repository has.
#[derive(Serialize, Deserialize)]
pub struct ListedBackup {
    pub name: BackupName,
    pub tag: String,
    /// Empty if the record is damaged.
    #[serde(with = "encoded")]
    pub record: BackupRecord,
    pub damage: Option<String>,
}

/// One line of a worker's output.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The repository's id.
    Identified(String),
    Found(Box<ListedBackup>),
    Gone(BackupName),
    /// A restore has this pin.
    Pinned(BackupName),
    /// There are chunks to free, or there still are.
    HasGarbage,
    Reading {
        read_bytes: u64,
        planned_bytes: u64,
    },
    Checking {
        chunks: u64,
        backups: u64,
        total_backups: u64,
    },
    /// A backup has been checked, and has these problems.
    Checked(BackupName, Vec<String>),
    Ended(Result<(), Failure>),
}

/// Serializes a protobuf message as its bytes.
pub(crate) mod encoded {
    use super::*;

    pub fn serialize<S: Serializer>(message: &impl Message, to: S) -> Result<S::Ok, S::Error> {
        message.encode_to_vec().serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, M: Message + Default>(
        from: D,
    ) -> Result<M, D::Error> {
        M::decode(Vec::deserialize(from)?.as_slice()).map_err(serde::de::Error::custom)
    }
}

/// Where a job's reports go.
pub(crate) type Reporter<'a> = &'a dyn Fn(Report);
