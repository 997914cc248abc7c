//! Changing the ports of a switch or a share that has no daemon.

use std::io::{self, Write};
use std::path::{self, PathBuf};

use bulkhead_backends::config::{Attachment, PortConfig};
use bulkhead_backends::control::{Client, Request};
use clap::{Args, Subcommand};

use super::backend::SocketAccess;
use super::{CliError, values};

/// The subcommands of `bulkhead port`.
#[derive(Subcommand)]
pub enum Port {
    /// Give a running switch or share another port
    Add {
        #[command(flatten)]
        target: PortArgs,
        #[command(flatten)]
        access: SocketAccess,
    },
    /// Disconnect a port and take it away
    Remove(PortArgs),
}

// The arguments of `port add` and `port remove`. Clap would show a doc comment as help.
#[derive(Args)]
pub struct PortArgs {
    /// The backend's control socket
    control: PathBuf,
    /// A socket for a VMM
    #[arg(long, value_name = "PATH", required_unless_present = "tap", conflicts_with = "tap")]
    socket: Option<String>,
    /// A tap device
    #[arg(long, value_name = "NAME", value_parser = values::device)]
    tap: Option<String>,
}

impl Port {
    pub fn run(self) -> Result<(), CliError> {
        let (target, access) = match self {
            Self::Add { target, access } => (target, Some(access)),
            Self::Remove(target) => (target, None),
        };
        let port = PortConfig::open(match target.socket {
            Some(path) => {
                Attachment::Socket(access.unwrap_or_default().socket(path::absolute(path)?))
            }
            None => Attachment::Tap { name: target.tap.unwrap_or_default(), namespace: None },
        })?;
        let name = port.name.clone();
        let (request, done) = match access {
            Some(_) => (Request::AddPort(Box::new(port)), "added"),
            None => (Request::RemovePort(port.name), "removed"),
        };
        Client::new(&target.control).ask(&request)?;
        Ok(writeln!(io::stdout(), "port {name} {done}")?)
    }
}
