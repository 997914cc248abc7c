//! A real S3 server on loopback, behind a proxy that can make it slow, faulty or unreachable.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_chaos::local_process::LocalProcess;

use crate::backend::Site;
use crate::daemon::manifest;

pub const MINIO: &str = "minio";
pub const KEY_ID: &str = "AKIDBULKHEADTEST";
pub const SECRET: &str = "never-in-a-log-7f3a9c";
const BUCKET: &str = "backups";
const SLOW_DOWN: &str =
    "<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>";

/// What the proxy does to the traffic.
#[derive(Debug, Clone, Copy, Default)]
pub struct Line {
    pub round_trip: Duration,
    /// The share of requests that are answered with 503.
    pub refusals: f64,
    pub is_down: bool,
}

/// MinIO with one bucket.
pub struct S3 {
    _server: LocalProcess,
    site: Site,
    proxy: SocketAddr,
    line: Arc<Mutex<Line>>,
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn is_ready(server: SocketAddr) -> bool {
    let mut answer = String::new();
    let asked = TcpStream::connect(server).and_then(|mut stream| {
        stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut answer)
    });
    asked.is_ok() && answer.starts_with("HTTP/1.0 200")
}

impl S3 {
    pub fn start() -> Self {
        let (site, address) = (Site::default(), free_address());
        fs::create_dir_all(site.path("data").join(BUCKET)).unwrap();
        let credentials =
            format!("[default]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n");
        site.write("credentials", credentials.as_bytes());
        let mut command = Command::new(MINIO);
        command
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(site.path("data"));
        command.envs([("MINIO_ROOT_USER", KEY_ID), ("MINIO_ROOT_PASSWORD", SECRET)]);
        // Without the first it would ask its makers for a newer release.
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        command.env("HOME", site.dir.path()).stderr(File::create(site.path("log")).unwrap());
        let server = LocalProcess::start(&mut command, || is_ready(address)).unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (proxy, line) = (listener.local_addr().unwrap(), Arc::<Mutex<Line>>::default());
        let shared = Arc::clone(&line);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(address) else { return };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let [from, to] = [from, to].map(|stream| stream.try_clone().unwrap());
                    let line = Arc::clone(&shared);
                    thread::spawn(move || forward(from, to, &line));
                }
            }
        });
        Self { _server: server, site, proxy, line }
    }

    pub fn set(&self, line: Line) {
        *self.line.lock().unwrap() = line;
    }

    pub fn credentials_file(&self) -> PathBuf {
        self.site.path("credentials")
    }

    /// The manifest of the repository `vault`.
    pub fn repository(&self) -> String {
        let (endpoint, file) = (self.proxy, self.credentials_file());
        let s3 = format!(
            "endpoint: 'http://{endpoint}', bucket: {BUCKET}, prefix: fleet, credentialsFile: {file:?}"
        );
        manifest("Repository", "name: vault", &format!("s3: {{{s3}}}"))
    }
}

/// Passes on what comes from one side, half a round trip later.
fn forward(mut from: TcpStream, mut to: TcpStream, line: &Mutex<Line>) {
    let _ = to.set_nodelay(true);
    let (sender, delayed) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::spawn(move || {
        for (due, bytes) in delayed {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
    let mut buffer = vec![0; 1 << 18];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let (line, bytes) = (*line.lock().unwrap(), &buffer[..len]);
        let is_request = [&b"GET /"[..], b"PUT /", b"HEAD /", b"POST /"]
            .iter()
            .any(|verb| bytes.starts_with(verb));
        if is_request && fastrand::f64() < line.refusals {
            let length = SLOW_DOWN.len();
            let _ = write!(
                from,
                "HTTP/1.1 503 Slow Down\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{SLOW_DOWN}"
            );
            break;
        }
        if line.is_down
            || sender.send((Instant::now() + line.round_trip / 2, bytes.into())).is_err()
        {
            break;
        }
    }
    let _ = from.shutdown(Shutdown::Both);
}
