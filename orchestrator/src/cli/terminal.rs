//! `bulkhead logs` and `bulkhead console`.

use std::io::{self, IsTerminal, Read, Write};

use bulkhead_proto::{ConsoleInput, LogsRequest, Output};
use clap::Args;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{CliError, Session};
use crate::plain::Plain;

/// Ctrl-]
const DETACH: u8 = 0x1d;

/// The arguments of `bulkhead logs`.
#[derive(Args)]
pub struct Logs {
    /// A machine's name, or KIND/NAME
    target: String,
    /// Go on printing what is written
    #[arg(short, long)]
    follow: bool,
    /// Only this many of the last lines
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i32>,
}

impl Logs {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, reference) = session.open_object(&self.target, "Machine").await?;
        show(
            api.logs(LogsRequest {
                reference: Some(reference),
                follow: self.follow,
                tail_lines: self.tail.and_then(|lines| lines.try_into().ok()),
            })
            .await?
            .into_inner(),
            Plain::unless_to_file(io::stdout()),
        )
        .await
    }
}

async fn show(mut output: Streaming<Output>, mut to: impl Write) -> Result<(), CliError> {
    while let Some(Output { data }) = output.message().await? {
        to.write_all(&data).and_then(|()| to.flush())?;
    }
    Ok(())
}

/// The arguments of `bulkhead console`.
#[derive(Args)]
pub struct Console {
    /// The machine's name, or machine/NAME
    target: String,
}

impl Console {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, machine) = session.open_object(&self.target, "Machine").await?;
        let ((keys, typed), (detach, detached)) = (mpsc::channel(16), oneshot::channel());
        let _ = keys.send(ConsoleInput { machine: Some(machine), data: Vec::new() }).await;
        let output = api.console(ReceiverStream::new(typed)).await?.into_inner();
        let _raw = io::stdin().is_terminal().then(RawTerminal::enter).transpose()?;
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = io::stdin().read(&mut buffer) {
                if buffer[..len].contains(&DETACH)
                    || keys
                        .blocking_send(ConsoleInput { machine: None, data: buffer[..len].into() })
                        .is_err()
                {
                    let _ = detach.send(());
                    return;
                }
            }
        });
        // After the end of piped input, the output goes on until the machine stops.
        tokio::select! { shown = show(output, io::stdout()) => shown, Ok(()) = detached => Ok(()) }
    }
}

struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        writeln!(io::stderr(), "Attached. Ctrl-] detaches.")?;
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        let _ = writeln!(io::stderr());
    }
}
