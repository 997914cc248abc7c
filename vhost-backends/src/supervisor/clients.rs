//! Control connections that stay open after their answer.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bulkhead_host::process::await_readable;

/// Clients that wait for an event. Dropping a connection tells its client that the event has come.
#[derive(Default)]
pub struct WaitingClients(Vec<UnixStream>);

impl WaitingClients {
    /// Adds a client, and forgets the clients that have hung up.
    pub fn add(&mut self, socket: &UnixStream) -> io::Result<()> {
        self.0.retain(is_open);
        self.0.push(socket.try_clone()?);
        Ok(())
    }

    pub fn tell(&self, message: &str) {
        for mut socket in &self.0 {
            let _ = socket.write_all(message.as_bytes());
        }
    }

    pub fn hang_up(&mut self) {
        self.0.clear();
    }
}

/// Whether the client is still there. It has sent all that it will, so the socket is readable only
/// once it is closed.
pub fn is_open(socket: &UnixStream) -> bool {
    !await_readable(&[socket.as_fd()], Some(Duration::ZERO))
}
