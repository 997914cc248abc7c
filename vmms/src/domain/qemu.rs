//! A snapshot is a migration that leaves out shared memory. It is restored over a private mapping of that memory.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bulkhead_host::process::await_readable;
use serde_json::{Value, json};

use super::api::{Api, TIMEOUT};
use super::{DomainDriver, DomainError, MEMORY, Run, State, WINDOW};
use crate::machine::qemu::{COMMON_ARGUMENTS, Qemu};
use crate::machine::{Accelerator, INITRD, KERNEL, VMM_SOCKET};

const STREAM: &str = "stream";

impl DomainDriver for Qemu {
    fn arguments(&self, run: &Run, _: &Path) -> Result<Vec<String>, DomainError> {
        let (size, window) = (run.hardware.mebibytes, run.window.metadata()?.len() >> 20);
        let memory = match (run.has_memory_file(), run.is_template) {
            (true, true) => format!("file,mem-path={MEMORY},share=on"),
            (true, false) => format!("file,mem-path={MEMORY},share=off"),
            (false, _) => "ram".into(),
        };
        let processor = match run.hardware.accelerator {
            Accelerator::Kvm => "kvm -cpu host",
            Accelerator::Tcg => "tcg -cpu max,la57=off",
        };
        let own = format!(
            "-accel {processor} -no-reboot -m {size}M,slots=1,maxmem={}M -object memory-backend-{memory},id=ram,size={size}M \
            -object memory-backend-file,id=window,mem-path={WINDOW},share=on,size={window}M \
            -device virtio-pmem-pci,memdev=window -kernel {KERNEL} -initrd {INITRD}{}",
            size + window,
            if run.snapshot.is_some() { " -incoming defer" } else { "" }
        );
        let words = COMMON_ARGUMENTS.into_iter().chain(own.split(' ')).map(String::from);
        Ok(words.chain(["-append".into(), run.kernel_arguments()]).collect())
    }

    fn restore(&self, state: &State, _: &Run, api: &Api) -> Result<(), DomainError> {
        let mut monitor = Monitor::for_migration(api)?;
        monitor.ask("migrate-incoming", json!({ "uri": format!("unix:{STREAM}") }))?;
        api.connect(STREAM)?.write_all(state.get(STREAM).ok_or(DomainError::Damaged)?)?;
        monitor.await_migration()
    }

    fn save(&self, api: &Api) -> Result<State, DomainError> {
        let (mut monitor, listener, mut stream) =
            (Monitor::for_migration(api)?, UnixListener::bind(api.path(STREAM))?, Vec::new());
        std::fs::set_permissions(api.path(STREAM), PermissionsExt::from_mode(0o666))?;
        monitor.ask("migrate", json!({ "uri": format!("unix:{STREAM}") }))?;
        if !await_readable(&[listener.as_fd()], Some(TIMEOUT)) {
            return Err(io::Error::from(io::ErrorKind::TimedOut).into());
        }
        listener.accept()?.0.read_to_end(&mut stream)?;
        monitor.await_migration().map(|()| State::from([(STREAM.into(), stream)]))
    }
}

struct Monitor(BufReader<UnixStream>);

impl Monitor {
    fn for_migration(api: &Api) -> Result<Self, DomainError> {
        let mut monitor = Self(BufReader::new(api.connect(VMM_SOCKET)?));
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({ "capability": name, "state": true }));
        monitor.ask("qmp_capabilities", json!({}))?;
        monitor
            .ask("migrate-set-capabilities", json!({ "capabilities": capabilities }))
            .map(|()| monitor)
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<(), DomainError> {
        writeln!(self.0.get_mut(), "{}", json!({ "execute": command, "arguments": arguments }))?;
        self.await_that(|message| message.get("return").is_some())
    }

    fn await_migration(&mut self) -> Result<(), DomainError> {
        self.await_that(|message| message["data"]["status"] == "completed")
    }

    fn await_that(&mut self, is_it: impl Fn(&Value) -> bool) -> Result<(), DomainError> {
        for line in self.0.by_ref().lines() {
            let message: Value = serde_json::from_str(&line?)?;
            if message.get("error").is_some() || message["data"]["status"] == "failed" {
                return Err(DomainError::Refused(message.to_string()));
            } else if is_it(&message) {
                return Ok(());
            }
        }
        Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
    }
}
