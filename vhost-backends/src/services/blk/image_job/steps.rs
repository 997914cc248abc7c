//! The steps of an image job: examine the image, grow it, and publish what was found.

use std::io;

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Acquire;

use bulkhead_abi::blk::{DiskPage, DiskSettings, ImageJobKind, Layer, SCRATCH_IN_WINDOW};
use bulkhead_abi::{Event, Request};
use bulkhead_host::memory;
use rustix::fs::{Advice, fadvise};
use vm_memory::Bytes;
use zerocopy::{FromZeros, transmute};

use super::calls::{JobTender, POLLING};
use super::derivation::KeyDeriver;
use super::error::ImageJobError;
use super::job::ImageJob;
use crate::services::blk::grant::{BEYOND_DISK, DiskGrant};
use crate::services::blk::hold::Hold;
use crate::services::blk::page::{copy_journal, error_message};
use crate::services::blk::state::SharedDisk;
use crate::shared::config::Format;
use crate::tender::grant::require;
use crate::tender::sealed::Instance;

/// How far the image's file may grow beyond its data. This leaves room for qcow2's tables, and for clusters
/// that were allocated but not yet linked when a component failed.
const SLACK_BYTES: u64 = 256 << 20;

impl JobTender<'_> {
    /// Grows an image that is being served. Returns with the size unchanged if the requests could not be
    /// held.
    pub fn grow(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<(), ImageJobError> {
        let ImageJob { config, bell, .. } = self.image_job;
        let hold = Hold { state, bell: bell.as_ref() };
        let was_cut_short = hold.inherit();
        if was_cut_short {
            // The earlier job may have written to the pool of zeroed clusters, so the journal's record of that
            // pool can no longer be trusted.
            state.clear_journal();
        } else if config.bytes.is_none() {
            return Ok(());
        } else if self.extend(component, state)? {
            // The new header is already on the disk, so this hold waits only for the requests under way.
            if hold.begin().is_some() {
                let Layer { bytes, cluster_limit, .. } = component.page().layers.get(0);
                self.publish_size(state, bytes, || {
                    state.layers.set(0, Layer { bytes, cluster_limit, ..state.layers.get(0) })
                })?;
                state.epoch.add(1);
                hold.end();
            }
            return Ok(());
        } else {
            if self.can_write_header(state) {
                self.await_disk()?;
            }
            if !hold.begin().is_some_and(|held| hold.pin(held)) {
                return Ok(());
            }
        }
        let examined = self
            .drop_stale_pages()
            .and_then(|()| self.examine(component, state, ImageJobKind::Grow, None));
        if examined.is_err() && !was_cut_short && !self.has_written.get() {
            hold.end();
        }
        examined?;
        self.publish(component, state)?;
        state.epoch.add(1);
        hold.end();
        Ok(())
    }

    /// Tries to grow the image by writing only its header, while the tender goes on serving. Returns false if
    /// the requests must be held, for example because qcow2 tables have to move.
    fn extend(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<bool, ImageJobError> {
        if !self.can_write_header(state) {
            return Ok(false);
        }
        self.examine(component, state, ImageJobKind::Extend, None)?;
        Ok(component.page().layers.get(0).bytes != 0)
    }

    /// Whether the header can be written while the tender serves requests. A cached write to the header
    /// would undo a direct write to another cluster in the same page, and a read-modify-write of
    /// another cluster in the same block would undo the header.
    fn can_write_header(&self, state: &SharedDisk) -> bool {
        let ImageJob { image, config, .. } = self.image_job;
        image.alignment == 1
            || config.format() != Format::Qcow2
            || u32::from(state.layers.get(0).cluster_bits)
                >= image.alignment.max(memory::PAGE_BYTES as u32).ilog2()
    }

    /// Drops the image's cached pages, since a read that raced with a direct write may have left a stale
    /// one.
    fn drop_stale_pages(&self) -> Result<(), ImageJobError> {
        if self.image_job.image.alignment > 1 {
            fadvise(&self.files[0], 0, None, Advice::DontNeed).map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// Gives the component the layers and its settings, and makes its calls until it is done. Fails if it
    /// reports a damaged image.
    pub fn examine(
        &self,
        component: &mut Instance<DiskPage>,
        state: &SharedDisk,
        kind: ImageJobKind,
        deriver: Option<KeyDeriver>,
    ) -> Result<(), ImageJobError> {
        let ImageJob { image, config, .. } = self.image_job;
        let lengths = image.lengths()?;
        let page = component.page();
        let formats =
            [config.format()].into_iter().chain(config.backing.iter().map(|file| file.format));
        for (index, (format, &file_bytes)) in formats.zip(&lengths).enumerate() {
            let known = if kind.unlocks() { Layer::new_zeroed() } else { state.layers.get(index) };
            page.layers.set(index, Layer { format: format as u8, file_bytes, ..known });
        }
        if matches!(kind, ImageJobKind::Grow | ImageJobKind::Release) {
            copy_journal(state, page);
        }
        let passphrase = deriver.as_ref().map_or(&[][..], KeyDeriver::passphrase);
        let window = component.sandbox.window_bytes();
        window.write_slice(passphrase, SCRATCH_IN_WINDOW).map_err(io::Error::other)?;
        let layers = self.files.len() as u8;
        let wanted = config.bytes.unwrap_or(0);
        component.set_polling(POLLING, false);
        component.post(Event::Configure(transmute!(DiskSettings {
            layers,
            kind: kind as u8,
            is_arriving: state.is_arriving.is_set().into(),
            is_flat: state.is_flat.is_set().into(),
            passphrase_bytes: passphrase.len() as u32,
            ..image.settings(config, wanted)
        })));
        component.post(Event::Request(Request::default()));
        let bytes = lengths[0].saturating_add(wanted).saturating_add(SLACK_BYTES);
        let grant = DiskGrant { bytes, read_only: config.read_only, layers };
        self.serve(component, grant, deriver.as_ref())?;
        let page = component.page();
        match page.error_count.load(Acquire) {
            0 => Ok(()),
            _ => Err(ImageJobError::Relayed(error_message(page))),
        }
    }

    /// Copies what the component has found to the shared state, from which each generation is configured.
    pub fn publish(
        &self,
        component: &Instance<DiskPage>,
        state: &SharedDisk,
    ) -> Result<(), ImageJobError> {
        let page = component.page();
        self.publish_size(state, page.layers.get(0).bytes, || {
            (0..self.files.len()).for_each(|index| state.layers.set(index, page.layers.get(index)));
            if self.image_job.kind.unlocks() {
                state.layers.copy_keys_from(&page.layers);
            }
            state.clear_journal();
        })
    }

    /// Publishes the layers and then the size, so that a tender never has a size that the layers do not
    /// reach.
    fn publish_size(
        &self,
        state: &SharedDisk,
        bytes: u64,
        publish_layers: impl FnOnce(),
    ) -> Result<(), ImageJobError> {
        // The component reported this size, and its grant is computed from it. So the size may not exceed the
        // largest that the disk has had or been asked to grow to.
        let most = state.most_bytes.get();
        require(most == 0 || bytes <= most, BEYOND_DISK)?;
        state.most_bytes.set(most.max(bytes));
        publish_layers();
        let parts = [self.image_job.image.lengths()?[0], bytes, bytes / 8, SLACK_BYTES];
        state.reach.set(parts.into_iter().fold(0, u64::saturating_add).min(i64::MAX as u64));
        state.bytes.set(bytes);
        Ok(())
    }

    /// Rewrites the format's signature unchanged, so that a stalled disk blocks the job here, before any request is
    /// held. The rest of that sector may change meanwhile.
    fn await_disk(&self) -> io::Result<()> {
        let mut signature = [0; 4];
        self.durable.read_exact_at(&mut signature, 0)?;
        self.durable.write_all_at(&signature, 0)
    }
}
