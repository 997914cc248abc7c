//! The objects of a repository, by their paths.

use std::error::Error;
use std::fs::File;
use std::sync::Arc;

use bulkhead_host::space::Space;
use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use crate::error::{Damage, RepositoryError, Result};
use crate::location::Location;

/// The version of the format that `docs/repository.md` describes.
const FORMAT: u32 = 1;
const MARKER: &str = "repository.json";
/// Changes whenever damage has been found. A backup builds only on one that began after the last change.
const REPAIRED: &str = "repaired";
/// Nothing that Bulkhead writes is as large, so a larger object is not even read.
const MAX_OBJECT_BYTES: u64 = 8 << 20;
const MAX_CAUSE_CHARS: usize = 200;

/// How many requests one task has under way.
pub const CONCURRENCY: usize = 16;

#[derive(Serialize, Deserialize)]
struct Marker {
    format: u32,
    id: String,
}

pub fn random_name() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// An object's content, and the tag that changes with it.
pub struct Tagged {
    pub bytes: Bytes,
    pub tag: String,
}

/// An open repository.
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    pub location: Location,
    directory: Option<File>,
    /// Credentials and addresses, which are taken out of every message.
    hidden: Vec<String>,
}

impl Store {
    pub fn new(
        objects: Arc<dyn ObjectStore>,
        location: &Location,
        directory: Option<File>,
        hidden: Vec<String>,
    ) -> Self {
        Self { objects, location: location.clone(), directory, hidden }
    }

    /// Keeps only the first cause of an error, and of a server's answer only its status and its code. The rest of an
    /// answer can repeat the request's credentials.
    fn failed(&self, action: &'static str, error: &(dyn Error + 'static)) -> RepositoryError {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let mut cause = causes.last().unwrap_or(error).to_string();
        if let Some((before, answer)) = cause.split_once('<') {
            let code = answer.split_once("Code>").and_then(|(_, rest)| rest.split('<').next());
            cause = format!("{before}{}", code.unwrap_or_default());
        }
        for hidden in &self.hidden {
            cause = cause.replace(hidden, "…");
        }
        let cause = cause.replace("Server returned non-2xx status code:", "it answers");
        let cause = cause.trim_end_matches([':', ' ']).chars().filter(|c| !c.is_control());
        RepositoryError::Store { action, cause: cause.take(MAX_CAUSE_CHARS).collect() }
    }

    /// None if there is no such object. One that is too large reads as empty.
    pub async fn get(&self, path: &str) -> Result<Option<Tagged>> {
        let read = async {
            let found = self.objects.get(&path.into()).await?;
            let tag = found.meta.e_tag.clone().unwrap_or_default();
            let fits = found.meta.size <= MAX_OBJECT_BYTES;
            Ok(Tagged { bytes: if fits { found.bytes().await? } else { Bytes::new() }, tag })
        };
        self.unless_missing("read", read.await)
    }

    pub async fn has(&self, path: &str) -> Result<bool> {
        Ok(self.unless_missing("read", self.objects.head(&path.into()).await)?.is_some())
    }

    fn unless_missing<T>(
        &self,
        action: &'static str,
        result: object_store::Result<T>,
    ) -> Result<Option<T>> {
        match result {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            other => other.map(Some).map_err(|error| self.failed(action, &error)),
        }
    }

    /// Fails if a directory has no room for this much above its filesystem's headroom. What frees room does not ask.
    pub fn require_room(&self, bytes: usize) -> Result<()> {
        let require = |directory| Space::of(directory)?.require(bytes as u64);
        self.directory.iter().try_for_each(require).map_err(|error| self.failed("write to", &error))
    }

    pub async fn put(&self, path: &str, bytes: impl Into<Bytes>) -> Result<()> {
        let stored = self.objects.put(&path.into(), bytes.into().into()).await;
        stored.map(drop).map_err(|error| self.failed("write to", &error))
    }

    /// Stores an object unless there is one, and returns the one that is there afterwards.
    pub async fn create(&self, path: &str, bytes: impl Into<Bytes>) -> Result<Tagged> {
        let payload = bytes.into().into();
        match self.objects.put_opts(&path.into(), payload, PutMode::Create.into()).await {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {
                self.get(path).await?.ok_or(RepositoryError::Vanished)
            }
            Err(error) => Err(self.failed("write to", &error)),
        }
    }

    pub async fn delete(&self, paths: Vec<String>) -> Result<()> {
        let paths = stream::iter(paths).map(|path| Ok(Path::from(path)));
        let mut deleted = self.objects.delete_stream(paths.boxed());
        while let Some(result) = deleted.next().await {
            self.unless_missing("delete from", result)?;
        }
        Ok(())
    }

    /// Every object in a folder, and in those beneath it.
    pub fn walk(&self, folder: &str) -> impl Stream<Item = Result<ObjectMeta>> + use<'_> {
        self.objects.list(Some(&folder.into())).map_err(|error| self.failed("list", &error))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        self.walk(folder).try_collect().await
    }

    /// Checks that this is still the repository that was declared, and returns its id. With `may_create`, a place
    /// that has never been reached becomes a repository.
    pub async fn identify(&self, may_create: bool) -> Result<String> {
        let marker = match self.get(MARKER).await? {
            Some(found) => found,
            None if may_create && self.location.id.is_empty() => {
                let marker = serde_json::json!(Marker { format: FORMAT, id: random_name() });
                self.create(MARKER, format!("{marker}\n")).await?
            }
            None => return Err(RepositoryError::Vanished),
        };
        let damaged = |_| Damage { what: "file", path: MARKER.into(), problem: "is damaged" };
        match serde_json::from_slice(&marker.bytes).map_err(damaged)? {
            Marker { format: later @ 2.., .. } => Err(RepositoryError::LaterFormat(later)),
            Marker { id, .. } if self.location.id.is_empty() || id == self.location.id => Ok(id),
            Marker { .. } => Err(RepositoryError::Replaced),
        }
    }

    pub async fn last_repair(&self) -> Result<String> {
        let found = self.get(REPAIRED).await?;
        Ok(found.map(|found| String::from_utf8_lossy(&found.bytes).into()).unwrap_or_default())
    }

    /// Moves a damaged object to the folder `damaged`, and has the next backups check all that they build on. Any that
    /// still has the right bytes then stores them again, which mends the earlier backups too.
    pub async fn set_aside(&self, damage: &Damage) -> Result<()> {
        if let Some(found) = self.get(&damage.path).await? {
            self.put(&format!("damaged/{}", damage.path), found.bytes).await?;
            self.delete(vec![damage.path.clone()]).await?;
        }
        self.put(REPAIRED, random_name()).await
    }
}
