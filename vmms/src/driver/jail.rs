//! Confining a VMM that brings no jailer of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use bulkhead_host::process::{self, Process};
use bulkhead_host::sandbox::confine::Confinement;
use bulkhead_host::sandbox::jail::{Jail, Privilege};

use super::error::MachineError;
use super::files::JAIL_DIR;
use super::launch::Launch;

/// The command that runs a machine's VMM in a jail: as the machine's user, able to write only to its own directory.
pub fn command(program: &Path, launch: &Launch) -> Result<Command, MachineError> {
    let mut command =
        jail(Confinement { account: launch.account, landlock: true }, launch.kvm_group)
            .command(program)?;
    command.current_dir(JAIL_DIR);
    Ok(command)
}

pub fn jail(confinement: Confinement, kvm_group: Option<u32>) -> Jail {
    Jail {
        confinement,
        readable: Vec::new(),
        writable: vec!["/dev/kvm".into()],
        group: kvm_group,
        privilege: Privilege::None,
        dies_with_parent: false,
    }
}

/// The VMM of the machine in this directory, and anything that it has started.
pub fn jailed_processes(dir: &Path) -> Vec<Process> {
    let Ok(launch) = Launch::read(dir) else { return Vec::new() };
    let jail = dir.canonicalize().unwrap_or(dir.into()).join(JAIL_DIR);
    process::find(|proc| match launch.account {
        Some(account) => fs::read_to_string(proc.join("status"))
            .is_ok_and(|status| status.contains(&format!("\nUid:\t{}\t", account.uid))),
        None => {
            fs::read_link(proc.join("cwd")).is_ok_and(|cwd| cwd.starts_with(&jail))
                && fs::read_to_string(proc.join("status"))
                    .is_ok_and(|status| status.contains("\nNoNewPrivs:\t1"))
        }
    })
}
