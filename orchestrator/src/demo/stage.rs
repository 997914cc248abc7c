//! The demo's daemon, with its two machines, their network, a volume and a share.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bulkhead_backends::control::{Fault, Status};
use bulkhead_proto::{
    ApplyRequest, BackendReport, ChaosRequest, CommonStatus, ConsoleInput, DEFAULT_NAMESPACE,
    DeleteRequest, Key, Kind, LogsRequest, Object, Output, Reference, Selection,
};
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::DemoError;
use crate::client::{Api, Context, list_all, objects};
use crate::daemon::API_SOCKET;
use crate::local_process::LocalProcess;

const NAME: &str = "demo";
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

pub fn key(kind: &str) -> Key {
    Key::new(Kind::named(kind), DEFAULT_NAMESPACE, NAME)
}

pub fn peer() -> Key {
    Key { name: "peer".into(), ..key("Machine") }
}

fn reference(kind: &str) -> Option<Reference> {
    Some(key(kind).reference())
}

fn backend_status(report: tonic::Response<BackendReport>) -> Result<Status, DemoError> {
    Ok(serde_json::from_str(&report.get_ref().status_json).map_err(io::Error::from)?)
}

pub struct Stage {
    api: Api,
    _daemon: LocalProcess,
    console: Option<Streaming<Output>>,
    transcript: String,
    keyboards: Vec<Streaming<Output>>,
}

impl Stage {
    pub async fn open(program: &Path, dir: &Path) -> Result<Self, DemoError> {
        let (mut command, log) = (Command::new(program), dir.join("daemon.log"));
        // Out of Ctrl-C's reach, since it has to delete the machine first.
        command
            .args(["serve", "--state-dir"])
            .arg(dir)
            .stderr(File::create(&log)?)
            .process_group(0);
        let daemon =
            LocalProcess::start(&mut command, || UnixStream::connect(dir.join(API_SOCKET)).is_ok());
        let daemon = daemon.map_err(|error| {
            DemoError::Daemon(format!(
                "{error}: {}",
                fs::read_to_string(log).unwrap_or_default().trim()
            ))
        })?;
        Ok(Self {
            api: Context::for_state_dir(dir).connect().await?,
            _daemon: daemon,
            console: None,
            transcript: String::new(),
            keyboards: Vec::new(),
        })
    }

    /// Returns the machine once it runs.
    pub async fn apply(&mut self, manifests: &[Object]) -> Result<Object, DemoError> {
        self.api
            .apply(ApplyRequest {
                resources: manifests.iter().map(Object::to_resource).collect(),
                dry_run: false,
            })
            .await?;
        self.console = Some(
            self.api
                .logs(LogsRequest {
                    reference: reference("Machine"),
                    follow: true,
                    tail_lines: None,
                })
                .await?
                .into_inner(),
        );
        loop {
            for kind in ["Volume", "Network", "Share", "Machine"] {
                let Some(object) =
                    objects([self.api.get(key(kind).reference()).await?.get_ref()]).next()
                else {
                    continue;
                };
                let status: CommonStatus = object.status();
                match (status.phase.as_str(), status.conditions.first()) {
                    ("Running", _) => return Ok(object),
                    ("Failed" | "Succeeded", Some(ready)) => {
                        return Err(DemoError::Daemon(format!(
                            "{}: {}",
                            object.key(),
                            ready.message
                        )));
                    }
                    _ => sleep(POLL).await,
                }
            }
        }
    }

    /// Waits for a line of the console with the marker, and returns the rest of it.
    pub async fn expect(&mut self, marker: &str) -> Result<String, DemoError> {
        loop {
            if let Some((line, _)) =
                self.transcript.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'))
            {
                return Ok(line.trim().into());
            }
            let silent =
                |transcript: &str| DemoError::Silent(marker.into(), transcript.trim_end().into());
            let console = self.console.as_mut().ok_or_else(|| silent(""))?;
            let output = timeout(PATIENCE, console.message())
                .await
                .unwrap_or(Ok(None))?
                .ok_or_else(|| silent(&self.transcript))?;
            self.transcript += &String::from_utf8_lossy(&output.data);
        }
    }

    pub async fn type_line(&mut self, line: &str) -> Result<(), DemoError> {
        let input =
            ConsoleInput { machine: reference("Machine"), data: format!("{line}\n").into() };
        // Kept, so that the console stays attached until the line has been sent.
        self.keyboards.push(self.api.console(tokio_stream::once(input)).await?.into_inner());
        Ok(())
    }

    /// Waits until the guest has had so many more requests completed.
    pub async fn await_progress(&mut self, kind: &str, requests: u64) -> Result<(), DemoError> {
        let mut completed = async || {
            Ok::<_, DemoError>(
                backend_status(self.api.inspect(key(kind).reference()).await?)?.requests_completed,
            )
        };
        let progress = async {
            let goal = completed().await? + requests;
            while completed().await? < goal {
                sleep(POLL * 3).await;
            }
            Ok(())
        };
        timeout(PATIENCE, progress).await.unwrap_or(Err(DemoError::Stalled))
    }

    pub async fn inject(&mut self, kind: &str, fault: Fault) -> Result<Status, DemoError> {
        backend_status(
            self.api
                .chaos(ChaosRequest {
                    reference: reference(kind),
                    fault: fault.to_string(),
                    ..Default::default()
                })
                .await?,
        )
    }

    /// They all outlive a daemon, so they are deleted before it stops.
    pub async fn close(mut self) -> Result<(), DemoError> {
        let keys = ["Machine", "Volume", "Network", "Share"].map(key).into_iter().chain([peer()]);
        let references = keys.map(|key| key.reference()).collect();
        self.api.delete(DeleteRequest { references, ignore_not_found: true }).await?;
        for kind in ["Volume", "Network", "Share"] {
            let selection = Selection { kind: kind.into(), ..Selection::default() };
            while !list_all(&mut self.api, &selection).await?.0.is_empty() {
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}
