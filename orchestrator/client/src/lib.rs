//! Code that is shared by the daemon's clients, which are the command line, chaos runs and the tests.

mod connection;
pub mod interruption;
pub mod state_dir;
pub mod values;

pub use self::connection::{Api, ClientError, Context, SERVER_NAME, list_all, objects, paced};
