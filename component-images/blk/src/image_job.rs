//! Image jobs, which run once and serve no tenant: checking, unlocking, freeing leaks, growing and
//! exporting.
//!
//! Nothing is written until every layer has been found sound.

use alloc::rc::Rc;

use bulkhead_abi::blk::{DiskSettings, Format, ImageJobKind, Layer, Op, SECTOR_BYTES};
use bulkhead_abi::{Call, Command};

use crate::error::{Error, Result, ensure};
use crate::host::{BUFFER_BYTES, Host};
use crate::luks;
use crate::qcow2::{Beneath, Image, Place};
use crate::volume::Volume;

pub async fn run(host: Rc<Host>, settings: DiskSettings, request: u64) -> Command {
    match perform(&host, &settings).await {
        Ok(()) => {}
        Err((0, error)) => host.report_error(error),
        Err((layer, error)) => host.report_error(format_args!("backing file {layer}: {error}")),
    }
    let call = Call { op: Op::Reply as u8, completes: 1, request, ..Call::default() };
    Command { call, ..Command::default() }
}

/// Does the job. An error comes with the index of the layer that it is about.
async fn perform(
    host: &Rc<Host>,
    settings: &DiskSettings,
) -> core::result::Result<(), (usize, Error)> {
    let kind = ImageJobKind::from_repr(settings.kind).expect("the kind of job is known");
    let passphrase = kind.unlocks().then_some(settings.passphrase_bytes as usize);

    let of_top = |error| (0, error);
    let top = open(host, settings, 0, passphrase).await.map_err(of_top)?;
    if let Some(passphrase) = passphrase {
        let is_plain = host.page.layers.get(0).key_bytes == 0;
        ensure(passphrase == 0 || !is_plain, Error::NotEncrypted).map_err(of_top)?;
        for index in 1..settings.layers.into() {
            open(host, settings, index, Some(passphrase)).await.map_err(|error| (index, error))?;
        }
        host.zero(0, passphrase.next_multiple_of(8));
    }
    resize(host, settings, top).await.map_err(of_top)?;
    if matches!(kind, ImageJobKind::Verify | ImageJobKind::Export) {
        read_through(&Volume::new(Rc::clone(host), settings), kind).await.map_err(of_top)?;
    }
    Ok(())
}

/// What a layer's growth depends on.
#[expect(clippy::large_enum_variant, reason = "a job keeps only one")]
enum Opened<'a> {
    Qcow2(Image<'a>),
    /// The volume ends where the file does.
    Flat,
    /// A LUKS2 header gives the volume's size.
    Fixed,
}

/// Checks one layer, and fills in its description. `passphrase` is the passphrase's length in the
/// scratch. Without one, the layer keeps the key that it has.
async fn open<'a>(
    host: &'a Host,
    settings: &DiskSettings,
    index: usize,
    passphrase: Option<usize>,
) -> Result<Opened<'a>> {
    let mut layer = host.page.layers.get(index);
    let format = |layer: &Layer| Format::from_repr(layer.format).expect("the format is known");
    let below =
        (index + 1 < settings.layers.into()).then(|| format(&host.page.layers.get(index + 1)));
    // `keys` is the LUKS header, and its length with its key slots.
    let (opened, keys) = match format(&layer) {
        Format::Qcow2 => {
            let beneath = match below {
                _ if index == 0 && settings.is_flat != 0 => Beneath::Forgotten,
                Some(format) => Beneath::File(format),
                None => Beneath::Nothing,
            };
            let kind = ImageJobKind::from_repr(settings.kind).expect("the kind of job is known");
            let is_shared =
                matches!(kind, ImageJobKind::Attach | ImageJobKind::Acquire) && index == 0;
            let image = if kind.resumes() {
                Image::resume(host, &layer, beneath).await?
            } else {
                let is_writable = index == 0 && settings.read_only == 0;
                let mut image = Image::open(host, index, &layer, beneath, is_writable).await?;
                if settings.is_arriving == 0 && !is_shared {
                    image.check_tables(is_writable).await?;
                } else {
                    image.keep_leaks();
                }
                if !is_writable {
                    image.require_no_pending(settings.boot).await?;
                }
                image
            };
            image.describe(&mut layer);
            let keys = match image.keys().filter(|_| passphrase.is_some()) {
                Some((offset, len)) => {
                    Some((luks::Header::read_embedded(host, index, offset).await?, len))
                }
                None => None,
            };
            (Opened::Qcow2(image), keys)
        }
        _ if below.is_some() => return Err(Error::NoBacking),
        Format::Raw => {
            layer.bytes = layer.file_bytes.next_multiple_of(SECTOR_BYTES);
            (Opened::Flat, None)
        }
        Format::Luks => {
            let header = luks::Header::read(host, index).await?;
            layer.start = header.payload;
            layer.sector_order = header.sector_order;
            ensure(layer.start > 0, Error::Unsupported("a detached header"))?;
            let rest = layer.file_bytes.checked_sub(layer.start);
            let rest = rest.filter(|&rest| header.payload_bytes <= Some(rest));
            let rest = rest.ok_or(Error::Outside("the payload", layer.start))?;
            layer.bytes =
                header.payload_bytes.unwrap_or(rest) & !((SECTOR_BYTES << layer.sector_order) - 1);
            let opened = if header.payload_bytes.is_some() { Opened::Fixed } else { Opened::Flat };
            (opened, Some((header, layer.start)))
        }
    };
    if let Some(((header, len), passphrase)) = keys.zip(passphrase) {
        layer.key_bytes = header.unlock(host, index, len, passphrase).await?;
    }
    host.page.layers.set(index, layer);
    Ok(opened)
}

async fn resize(host: &Host, settings: &DiskSettings, top: Opened<'_>) -> Result<()> {
    let mut layer = host.page.layers.get(0);
    let bytes = if settings.bytes == 0 { layer.bytes } else { settings.bytes };
    ensure(layer.bytes <= bytes, Error::Larger(layer.bytes))?;
    if settings.kind == ImageJobKind::Attach as u8 {
        return ensure(bytes == layer.bytes, Error::CannotGrow("another backend is serving it"));
    }
    if settings.read_only != 0 {
        return Ok(());
    }
    let base = if settings.layers > 1 { host.page.layers.get(1).bytes } else { 0 };
    if bytes > layer.bytes && base > layer.bytes {
        // Only a new clone, whose size is still zero, may grow over more of its backing file.
        ensure(layer.bytes == 0, Error::CannotGrow("that would uncover more of its backing file"))?;
        ensure(base <= bytes, Error::LargerBase(base))?;
    }
    match top {
        Opened::Qcow2(mut image) if settings.kind == ImageJobKind::Extend as u8 => {
            if image.grow_in_place(bytes).await? {
                image.describe(&mut layer);
            } else {
                // A size of zero tells the host that the tables would have to move.
                layer.bytes = 0;
            }
        }
        Opened::Qcow2(mut image) if settings.kind == ImageJobKind::Release as u8 => {
            image.commit_log(settings.boot).await?;
            image.free_pool(&layer).await?;
        }
        Opened::Qcow2(mut image) => {
            if settings.kind == ImageJobKind::Acquire as u8 {
                image.require_no_foreign_log(settings.boot).await?;
            }
            let is_check = settings.kind == ImageJobKind::Check as u8;
            // A growth leaves the log to the generation that serves. So does a check, which may have no room to write,
            // unless that generation will use direct I/O and so no log.
            if settings.kind != ImageJobKind::Grow as u8 && !(is_check && settings.alignment == 1) {
                image.commit_log(settings.boot).await?;
            }
            if is_check {
                image.keep_leaks();
            } else if settings.is_flat != 0 && settings.kind != ImageJobKind::Grow as u8 {
                image.forget_backing().await?;
            }
            image.prepare(bytes).await?;
            image.describe(&mut layer);
        }
        _ if bytes == layer.bytes => {}
        Opened::Fixed => return Err(Error::CannotGrow("its LUKS2 header fixes its size")),
        Opened::Flat => {
            let is_whole = bytes.is_multiple_of(SECTOR_BYTES << layer.sector_order);
            ensure(
                is_whole,
                Error::CannotGrow("the size is not a multiple of its cipher's sectors"),
            )?;
            host.call(Op::SetLength, 0, layer.start + bytes, 0, 0).await?;
            host.flush().await?;
            layer.bytes = bytes;
        }
    }
    host.page.layers.set(0, layer);
    Ok(())
}

async fn read_through(volume: &Volume, kind: ImageJobKind) -> Result<()> {
    let host = &volume.host;
    let bytes = volume.top().bytes;
    let mut offset = 0;
    let buffer = host.buffer().await?;
    while offset < bytes {
        let (layer, place, mut len) =
            volume.find(0, offset, (bytes - offset).min(1 << 30) as usize).await?;
        let hole = match place {
            Place::Compressed { .. } => 0,
            Place::Data { .. } if kind == ImageJobKind::Export => {
                volume.hole_at(layer, place, len).await?
            }
            _ => len,
        };
        if hole > 0 {
            offset += hole as u64;
            host.heartbeat().await?;
            continue;
        }
        len = len.min(BUFFER_BYTES);
        volume.load(layer, place, buffer.at(), len).await?;
        if kind == ImageJobKind::Export {
            host.call(Op::Export, 0, offset, buffer.at(), len).await?;
        }
        offset += len as u64;
    }
    Ok(())
}
