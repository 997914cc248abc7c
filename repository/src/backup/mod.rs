//! Making a backup: one instant of some volumes, each stored as its own file and the files beneath it.

mod layer;
mod source;

use std::cell::Cell;
use std::time::SystemTime;

use bulkhead_backends::control::backup::{Base, Frozen};
use bulkhead_proto::{BackupRecord, StoredLayer, StoredVolume};
use futures_util::future::try_join_all;

use self::layer::LayerWriter;
use crate::catalog;
use crate::chunk::Pool;
use crate::error::{RepositoryError, Result};
use crate::job::{BackupJob, BackupName, LowerFile, Report, Reporter, VolumeToBackUp};
use crate::lease::{Lease, Purpose};
use crate::record::{self, BACKUPS};
use crate::store::{Store, Tagged};

/// The counts of one backup.
struct Progress<'a> {
    report: Reporter<'a>,
    read_bytes: Cell<u64>,
    planned_bytes: Cell<u64>,
    added_bytes: Cell<u64>,
}

impl Progress<'_> {
    fn plan(&self, bytes: u64) {
        self.planned_bytes.update(|planned| planned + bytes);
    }

    fn read(&self, bytes: u64) {
        let read_bytes = self.read_bytes.get() + bytes;
        self.read_bytes.set(read_bytes);
        let planned_bytes = self.planned_bytes.get().max(read_bytes);
        (self.report)(Report::Reading { read_bytes, planned_bytes });
    }

    fn add(&self, bytes: u64) {
        self.added_bytes.update(|added| added + bytes);
    }
}

/// Makes the backup and reports it. One of the same name, subject and host that is there already is reported instead, so a
/// job can be repeated.
pub async fn back_up(store: &Store, job: &BackupJob, report: Reporter<'_>) -> Result<()> {
    let stored = match store.get(&job.name.path(BACKUPS)).await? {
        Some(found) => found,
        None => lock_and_write(store, job, report).await?,
    };
    let backup = catalog::describe(&job.name, stored);
    let subject = |record: &BackupRecord| record.spec.clone().map(|it| (it.volume, it.machine));
    if subject(&backup.record) != subject(&job.record) || backup.record.host != job.record.host {
        return Err(RepositoryError::NameTaken);
    }
    report(Report::Found(backup));
    Ok(())
}

async fn lock_and_write(store: &Store, job: &BackupJob, report: Reporter<'_>) -> Result<Tagged> {
    let lock = async |pool: &Pool| {
        Lease::take(store, pool, Purpose::Backup).await?.ok_or(RepositoryError::LeaseLapsed)
    };
    let own = lock(&Pool(job.name.namespace.clone())).await?;
    let written = own.hold(async {
        if !job.volumes.iter().flat_map(|volume| &volume.lower).any(|file| file.is_image) {
            return write(store, job, &[&own], report).await;
        }
        let images = lock(&Pool::of_images()).await?;
        images.hold(write(store, job, &[&own, &images], report)).await
    });
    match written.await {
        // The backup that this one builds on has a damaged index. The next try builds on none.
        Err(RepositoryError::Damaged(damage)) if damage.what == "index" => {
            store.set_aside(&damage).await.and(Err(damage.into()))
        }
        other => other,
    }
}

async fn write(
    store: &Store,
    job: &BackupJob,
    leases: &[&Lease<'_>],
    report: Reporter<'_>,
) -> Result<Tagged> {
    let namespace = &job.name.namespace;
    let (repaired, note) = tokio::try_join!(
        store.last_repair(),
        // If this backup fails, the note has its chunks freed.
        async { record::note_garbage(store, &Pool(namespace.clone()), "").await },
    )?;
    let bases = job.volumes.iter().map(|volume| find_base(store, namespace, volume, &repaired));
    let bases = try_join_all(bases).await?;

    let since = bases.iter().map(|base| {
        base.as_ref().map_or_else(Base::default, |base| Base {
            map_id: base.change_map,
            epoch: base.epoch,
            file_bytes: base.layers[0].file_bytes,
        })
    });
    let frozen = source::freeze(job, since.collect())?;
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();

    let zero = || Cell::new(0);
    let progress =
        Progress { report, read_bytes: zero(), planned_bytes: zero(), added_bytes: zero() };
    let backup = Backup { store, namespace, progress: &progress };
    let mut record = BackupRecord { time, repaired, ..job.record.clone() };
    // The volumes' own files go first and together, since their backends set aside whatever changes meanwhile.
    let own_files = job.volumes.iter().zip(&job.record.volumes).zip(&bases).zip(frozen).map(
        |(((volume, described), base), frozen)| {
            backup.own_file(volume, described.clone(), base.as_ref(), frozen)
        },
    );
    record.volumes = try_join_all(own_files).await?;
    let mut notes = vec![note];
    let mut known = Vec::from_iter(bases.into_iter().flatten().flat_map(|base| base.layers));
    for (volume, stored) in job.volumes.iter().zip(&mut record.volumes) {
        for file in &volume.lower {
            let layer = backup.lower_file(file, &known, &mut notes).await?;
            known.push(layer.clone());
            stored.layers.push(layer);
        }
    }

    record.added_bytes = progress.added_bytes.get();
    store.identify(false).await?;
    leases.iter().try_for_each(|lease| lease.check())?;
    let stored = store.create(&job.name.path(BACKUPS), record::encode(&record)).await?;
    if stored.bytes == record::encode(&record) {
        let _ = store.delete(notes).await;
    }
    Ok(stored)
}

/// The volume in the earlier backup that this one may build on. The locks keep its chunks, even if it is deleted.
async fn find_base(
    store: &Store,
    namespace: &str,
    volume: &VolumeToBackUp,
    repaired: &str,
) -> Result<Option<StoredVolume>> {
    let Some((backup, name)) = &volume.base else { return Ok(None) };
    let path = BackupName { namespace: namespace.into(), name: backup.clone() }.path(BACKUPS);
    let record = store.get(&path).await?.and_then(|found| record::decode(&path, &found.bytes).ok());
    let volumes = record.filter(|record| record.repaired == repaired).map(|record| record.volumes);
    Ok(volumes.into_iter().flatten().find(|stored| stored.name == *name))
}

/// What the files of one backup share.
struct Backup<'a> {
    store: &'a Store,
    namespace: &'a str,
    progress: &'a Progress<'a>,
}

impl Backup<'_> {
    async fn own_file(
        &self,
        volume: &VolumeToBackUp,
        described: StoredVolume,
        base: Option<&StoredVolume>,
        Frozen { now, disk_bytes, boot, kept_chunks }: Frozen,
    ) -> Result<StoredVolume> {
        let layer = StoredLayer {
            format: volume.format.clone(),
            file_bytes: now.file_bytes,
            ..Default::default()
        };
        let base = base.map(|base| &base.layers[0]);
        let chunks = source::from_backend(&described.name, volume.connection.clone());
        let layer = LayerWriter::new(self, layer, base, kept_chunks).await?.write(chunks).await?;
        Ok(StoredVolume {
            bytes: disk_bytes,
            layers: vec![layer],
            boot: boot.into(),
            change_map: now.map_id,
            epoch: now.epoch,
            ..described
        })
    }

    async fn lower_file(
        &self,
        LowerFile { file, format, is_image, identity }: &LowerFile,
        known: &[StoredLayer],
        notes: &mut Vec<String>,
    ) -> Result<StoredLayer> {
        let identity = match identity.as_str() {
            "" => String::new(),
            identity => blake3::hash(identity.as_bytes()).to_string(),
        };
        let is_same = |known: &&StoredLayer| known.identity == identity && known.image == *is_image;
        if let Some(same) = known.iter().find(is_same).filter(|_| !identity.is_empty()) {
            return Ok(same.clone());
        }
        if *is_image {
            notes.push(record::note_garbage(self.store, &Pool::of_images(), "").await?);
        }
        let file_bytes = std::io::Seek::seek(&mut &**file, std::io::SeekFrom::End(0))?;
        let layer = StoredLayer {
            format: format.clone(),
            file_bytes,
            image: *is_image,
            identity,
            ..Default::default()
        };
        let chunks = source::from_file(file.clone(), file_bytes);
        LayerWriter::new(self, layer, None, 0).await?.write(chunks).await
    }
}
