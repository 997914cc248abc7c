//! The client for QMP, QEMU's JSON protocol.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::driver::dir::VmmDir;
use crate::driver::error::DomainError;
use crate::driver::files::VMM_SOCKET;

/// A whole session that presses the power button. The sender need not read the answers.
pub fn power_button() -> String {
    ["qmp_capabilities", "system_powerdown"]
        .map(|command| format!("{{\"execute\": \"{command}\"}}\n"))
        .concat()
}

/// A connection to the QEMU of a domain.
pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    /// Connects, and has migrations report their progress and leave out shared memory.
    pub fn for_migration(dir: &VmmDir) -> Result<Self, DomainError> {
        let mut qmp = Self(BufReader::new(dir.connect(VMM_SOCKET)?));
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({ "capability": name, "state": true }));
        qmp.ask("qmp_capabilities", json!({}))?;
        qmp.ask("migrate-set-capabilities", json!({ "capabilities": capabilities })).map(|()| qmp)
    }

    /// Starts to send the VM's state to a socket in QEMU's directory.
    pub fn migrate_to(&mut self, socket: &str) -> Result<(), DomainError> {
        self.ask("migrate", json!({ "uri": format!("unix:{socket}") }))
    }

    /// Has QEMU listen for the VM's state on a socket in its directory.
    pub fn migrate_from(&mut self, socket: &str) -> Result<(), DomainError> {
        self.ask("migrate-incoming", json!({ "uri": format!("unix:{socket}") }))
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<(), DomainError> {
        writeln!(self.0.get_mut(), "{}", json!({ "execute": command, "arguments": arguments }))?;
        self.await_that(|message| message.get("return").is_some())
    }

    pub fn await_migration(&mut self) -> Result<(), DomainError> {
        self.await_that(|message| message["data"]["status"] == "completed")
    }

    fn await_that(&mut self, is_awaited: impl Fn(&Value) -> bool) -> Result<(), DomainError> {
        for line in self.0.by_ref().lines() {
            let message: Value = serde_json::from_str(&line?)?;
            if message.get("error").is_some() || message["data"]["status"] == "failed" {
                return Err(DomainError::Refused(message.to_string()));
            } else if is_awaited(&message) {
                return Ok(());
            }
        }
        Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
    }
}
