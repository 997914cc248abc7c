//! The users that a backend's confined processes become.

use bulkhead_host::sandbox::confine::{Account, Reservation, ReserveError};
use serde::{Deserialize, Serialize};

use crate::shared::config::BackendConfig;

/// What the user in a backend's configuration stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UserChoice {
    /// The operator has named the user, and may name the same user for other backends.
    Named,
    /// The backend takes this user if it is free, and otherwise another.
    Preferred,
}

/// The reservations of the backend's users. Only the supervisor and its deputy hold them.
#[derive(Serialize, Deserialize)]
pub struct Users {
    tender: Option<Reservation>,
    /// A domain has its own user, so that it cannot signal its tender.
    domain: Option<Reservation>,
}

impl Users {
    /// Reserves the users, and puts the tender's in the configuration.
    pub fn reserve(config: &mut BackendConfig, choice: UserChoice) -> Result<Self, ReserveError> {
        let mut users = Self { tender: None, domain: None };
        let Some(account) = &mut config.confinement.account else { return Ok(users) };
        if choice == UserChoice::Preferred {
            *account = users.tender.insert(Reservation::first_free(*account)?).account;
        }
        if config.domain.is_some() {
            let preferred = Account::for_tender(u64::from(account.uid) ^ 1);
            users.domain = Some(Reservation::first_free(preferred)?);
        }
        Ok(users)
    }

    pub fn domain(&self) -> Option<Account> {
        self.domain.as_ref().map(|reserved| reserved.account)
    }
}
