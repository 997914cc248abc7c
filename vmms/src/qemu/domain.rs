//! A domain under QEMU.
//!
//! A snapshot is a migration that leaves out shared memory. It is restored over a private mapping
//! of that memory.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use bulkhead_host::process::await_readable;

use super::api::Qmp;
use super::{COMMON_ARGUMENTS, Qemu};
use crate::driver::dir::{TIMEOUT, VmmDir};
use crate::driver::error::DomainError;
use crate::driver::files::{INITRD, KERNEL, MEMORY, WINDOW};
use crate::driver::host::Accelerator;
use crate::driver::{DomainDriver, DomainSpec, SavedState};

const STREAM: &str = "stream";

impl DomainDriver for Qemu {
    fn arguments(&self, spec: &DomainSpec, _: &Path) -> Result<Vec<String>, DomainError> {
        let size = spec.mebibytes;
        let window = spec.window_mebibytes;
        let memory = match (spec.has_memory_file(), spec.is_template) {
            (true, true) => format!("file,mem-path={MEMORY},share=on"),
            (true, false) => format!("file,mem-path={MEMORY},share=off"),
            (false, _) => "ram".into(),
        };
        let processor = match spec.accelerator {
            Accelerator::Kvm => "kvm -cpu host",
            Accelerator::Tcg => "tcg -cpu max,la57=off",
        };
        let own = format!(
            "-accel {processor} -no-reboot -m {size}M,slots=1,maxmem={}M -object memory-backend-{memory},id=ram,size={size}M \
            -object memory-backend-file,id=window,mem-path={WINDOW},share=on,size={window}M \
            -device virtio-pmem-pci,memdev=window -kernel {KERNEL} -initrd {INITRD}{}",
            size + window,
            if spec.is_restored { " -incoming defer" } else { "" }
        );
        let words = COMMON_ARGUMENTS.into_iter().chain(own.split(' ')).map(String::from);
        Ok(words.chain(["-append".into(), spec.kernel_arguments()]).collect())
    }

    fn restore(&self, state: &SavedState, _: &DomainSpec, dir: &VmmDir) -> Result<(), DomainError> {
        let mut qmp = Qmp::for_migration(dir)?;
        qmp.migrate_from(STREAM)?;
        dir.connect(STREAM)?.write_all(state.get(STREAM).ok_or(DomainError::Damaged)?)?;
        qmp.await_migration()
    }

    fn save(&self, dir: &VmmDir) -> Result<SavedState, DomainError> {
        let mut qmp = Qmp::for_migration(dir)?;
        let listener = UnixListener::bind(dir.path(STREAM))?;
        std::fs::set_permissions(dir.path(STREAM), PermissionsExt::from_mode(0o666))?;
        qmp.migrate_to(STREAM)?;
        if !await_readable(&[listener.as_fd()], Some(TIMEOUT)) {
            return Err(io::Error::from(io::ErrorKind::TimedOut).into());
        }
        let mut stream = Vec::new();
        listener.accept()?.0.read_to_end(&mut stream)?;
        qmp.await_migration().map(|()| SavedState::from([(STREAM.into(), stream)]))
    }
}
