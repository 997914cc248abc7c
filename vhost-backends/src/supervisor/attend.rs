//! The same command, run again after its first process died: it stands in the foreground for the
//! backend that lived on, so that a service manager has a process to watch and to stop.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::sandbox::confine::Account;

use super::BackendError;
use super::signals::Signals;
use super::users::UserChoice;
use crate::shared::config::BackendConfig;
use crate::shared::control::{Client, ControlError, Request};

/// Also returns the configuration that the backend runs with. Its user is not the preferred one if
/// that was taken when it started.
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

pub fn stand_in(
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
            // If the supervisor is gone before it answers, its connection ends too.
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

/// A service manager that cannot be told will say so itself.
pub fn notify_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}
