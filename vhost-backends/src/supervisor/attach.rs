//! Attaching to a backend whose first process has died.
//!
//! When the same command is run again, the new process stays in the foreground on behalf of the surviving backend,
//! so that a service manager has a process to watch and to stop.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::sandbox::confine::Account;

use super::error::BackendError;
use super::signals::Signals;
use super::users::UserChoice;
use crate::shared::config::BackendConfig;
use crate::shared::control::{Client, ControlError, Request};

/// Attaches to a running backend. Returns the connection, and the configuration that the backend runs with. The
/// user in that configuration differs from `config`'s if the preferred user was taken when the backend started.
pub fn attach_first(
    control: &Path,
    config: &BackendConfig,
    user: UserChoice,
) -> Result<(UnixStream, BackendConfig), ControlError> {
    let mut running = config.clone();
    let connection = match attach(control, config) {
        Err(refusal @ ControlError::Refused(_)) if user == UserChoice::Preferred => {
            running.confinement.account = Some(reserved_user(control).ok_or(refusal)?);
            attach(control, &running)?
        }
        other => other?,
    };
    Ok((connection, running))
}

/// The user of the backend's tender, if it is of the range that tenders' users are drawn from.
fn reserved_user(control: &Path) -> Option<Account> {
    let status = Client::new(control).ask(&Request::Ping).ok()?;
    let uid = Process::open(status.tender_pid.or(status.standby_pid)?).ok()?.status_field("Uid")?;
    Some(Account::for_tender(uid)).filter(|account| u64::from(account.uid) == uid)
}

fn attach(control: &Path, config: &BackendConfig) -> Result<UnixStream, ControlError> {
    Ok(Client::new(control).open(&Request::Attach(Box::new(config.clone())))?.1.into_inner())
}

/// Passes stop signals on to the backend, and returns when the backend ends. Attaches again
/// whenever a deputy takes over.
pub fn stay_attached(
    mut connection: UnixStream,
    control: &Path,
    config: &BackendConfig,
    signals: &Signals,
) -> Result<(), BackendError> {
    tracing::info!("attached to the backend that is already serving {}", config.service.subject());
    notify_ready();
    let mut stop_signals = 0;
    loop {
        await_readable(&[connection.as_fd(), signals.as_fd()], None);
        for _ in 0..signals.stop_requests() {
            // A failed request is ignored: if the supervisor dies before it answers, `connection` ends too.
            stop_signals += 1;
            let _ = Client::new(control).ask(&Request::Stop { force: stop_signals > 1 });
        }
        if await_readable(&[connection.as_fd()], Some(Duration::ZERO)) {
            let failure = io::read_to_string(&connection).unwrap_or_default();
            if !failure.is_empty() {
                return Err(BackendError::Relayed(failure));
            }
            connection = match attach(control, config) {
                Err(ControlError::Connect(_, error)) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(());
                }
                other => other?,
            };
        }
    }
}

/// Tells a service manager that the process is ready. A failure is ignored, since the manager
/// reports a missing notification itself.
pub fn notify_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}
