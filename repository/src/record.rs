//! Records: one small object for each backup, which names the top index of each of its files. A backup exists from the
//! moment that its record does.

use blake3::Hash;
use bulkhead_backends::config::Format;
use bulkhead_proto::{BackupRecord, StoredLayer, StoredVolume, rules};
use object_store::ObjectMeta;

use crate::chunk::Pool;
use crate::error::{Damage, Result};
use crate::job::BackupName;
use crate::store::{Store, random_name};

pub const BACKUPS: &str = "backups";
/// The folder of the records that keep a backup's chunks while it is being restored.
pub const PINS: &str = "pins";
/// The folder of the empty objects which say that a pool may have chunks to free.
pub const GARBAGE: &str = "garbage";

const MAX_VOLUMES: usize = 16;
const MAX_LAYERS: usize = 16;
const MAX_FILE_BYTES: u64 = 16 << 40;

impl BackupName {
    pub(crate) fn path(&self, folder: &str) -> String {
        format!("{folder}/{}/{}", self.namespace, self.name)
    }

    /// None for an object that Bulkhead has not put there.
    pub(crate) fn of(object: &ObjectMeta) -> Option<Self> {
        let [_, namespace, name] = Vec::from_iter(object.location.as_ref().split('/'))[..] else {
            return None;
        };
        (rules::is_name(namespace) && rules::is_name(name))
            .then(|| Self { namespace: namespace.into(), name: name.into() })
    }
}

/// A line of JSON, and a line with its hash.
pub fn encode(record: &BackupRecord) -> String {
    let json = record.to_json();
    format!("{json}\n{}\n", blake3::hash(json.as_bytes()))
}

pub fn decode(path: &str, bytes: &[u8]) -> Result<BackupRecord, Damage> {
    let damage = |problem| Damage { what: "record", path: path.into(), problem };
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let json = lines.next().unwrap_or_default();
    if lines.next().and_then(|hash| Hash::from_hex(hash).ok()) != Some(blake3::hash(json)) {
        return Err(damage("is damaged or truncated"));
    }
    BackupRecord::from_json(json).ok().filter(is_sound).ok_or(damage("is not that of a backup"))
}

/// Whoever can write to a repository can write any record, and the daemon makes objects and files from what it says.
fn is_sound(record: &BackupRecord) -> bool {
    let is_layer = |layer: &StoredLayer| {
        layer.format.parse::<Format>().is_ok()
            && layer.file_bytes <= MAX_FILE_BYTES
            && layer.identity.len() <= 2 * blake3::OUT_LEN
            && Hash::from_hex(&layer.index).is_ok()
    };
    let is_volume = |volume: &StoredVolume| {
        rules::is_name(&volume.name)
            && volume.bytes <= MAX_FILE_BYTES
            && volume.boot.len() == 8
            && (1..=MAX_LAYERS).contains(&volume.layers.len())
            && volume.layers.iter().all(is_layer)
    };
    let spec = record.spec.clone().unwrap_or_default();
    let names = [&spec.volume, &spec.machine, &spec.schedule, &record.id, &record.host];
    names.into_iter().all(|name| name.is_empty() || rules::is_name(name))
        && humantime::parse_rfc3339(&record.time).is_ok()
        && record.time.len() <= 40
        && (1..=MAX_VOLUMES).contains(&record.volumes.len())
        && record.volumes.iter().all(is_volume)
}

pub async fn get(store: &Store, path: &str) -> Result<Option<BackupRecord>> {
    Ok(store.get(path).await?.map(|found| decode(path, &found.bytes)).transpose()?)
}

pub fn layers(record: &BackupRecord) -> impl Iterator<Item = &StoredLayer> {
    record.volumes.iter().flat_map(|volume| &volume.layers)
}

/// Notes that a pool may have chunks to free, and returns the note's path. `top` is the one top index that they may
/// belong to, if that is known.
pub async fn note_garbage(store: &Store, pool: &Pool, top: &str) -> Result<String> {
    let path = format!("{GARBAGE}/{pool}/{top}-{}", random_name());
    store.put(&path, "").await.map(|()| path)
}

/// Notes that the chunks of a record may no longer be needed.
pub async fn note_dropped(store: &Store, namespace: &str, record: &BackupRecord) -> Result<()> {
    for image in layers(record).filter(|layer| layer.image) {
        note_garbage(store, &Pool::of_images(), &image.index).await?;
    }
    note_garbage(store, &Pool(namespace.into()), "").await.map(drop)
}
