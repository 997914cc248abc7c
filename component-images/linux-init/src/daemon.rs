//! Starting the domain's engine, which is a stock vhost-user daemon, and waiting for it to end.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bulkhead_host::process::Process;
use bulkhead_linux_abi::engine::{Engine, EngineInit};
use bulkhead_linux_abi::window::Death;
use rustix::process::Signal;
use serde_json::json;

use crate::InitError;
use crate::frontend::Frontend;
use crate::link::Link;
use crate::watched::Daemon;

/// The engine's vhost-user socket, in its working directory.
const SOCKET: &str = "socket";
const SPDK_CONFIG: &str = "spdk.json";
const RECHECK: Duration = Duration::from_millis(2);
const MAX_LINE_BYTES: u64 = 4096;

/// Where the daemon finds its data.
pub struct Data<'a> {
    pub path: &'a str,
    pub is_device: bool,
    pub is_direct: bool,
    pub is_in_vm: bool,
}

/// The daemon's command line. Also writes any file that the arguments name into `dir`.
pub fn arguments(init: &EngineInit, data: &Data, dir: &Path) -> io::Result<Vec<String>> {
    let EngineInit { read_only, block_bytes, .. } = *init;
    let words = |words: &str| Vec::from_iter(words.split(' ').map(String::from));
    Ok(match init.engine {
        Engine::QemuStorageDaemon => {
            // On the host, use QEMU's threads for I/O. A waiting thread is the only sign there of a slow disk, and the
            // writes of an io_uring could land after the engine has ended.
            let disk = json!({
                "driver": if data.is_device { "host_device" } else { "file" },
                "node-name": "disk", "filename": data.path, "read-only": read_only, "locking": "off", "discard": "unmap",
                "aio": if data.is_in_vm { "native" } else { "threads" }, "cache": { "direct": data.is_direct },
            });
            let export = json!({
                "type": "vhost-user-blk", "id": "disk", "node-name": "disk", "writable": !read_only,
                "addr": { "type": "unix", "path": SOCKET }, "logical-block-size": block_bytes,
            });
            vec![format!("--blockdev={disk}"), format!("--export={export}")]
        }
        Engine::Spdk => {
            let subsystem = |name: &str, calls: &[(&str, serde_json::Value)]| {
                let calls = calls
                    .iter()
                    .map(|(method, params)| json!({ "method": method, "params": params }));
                json!({ "subsystem": name, "config": Vec::from_iter(calls) })
            };
            let disk = json!({ "name": "disk", "filename": data.path, "block_size": block_bytes, "readonly": read_only });
            // SPDK must not read partition tables, which a tenant wrote and a snapshot would keep.
            let pools = json!({ "bdev_io_pool_size": 2048, "bdev_io_cache_size": 256, "bdev_auto_examine": false });
            let export = json!({ "ctrlr": SOCKET, "dev_name": "disk", "readonly": read_only });
            let config = json!({ "subsystems": [
                subsystem("iobuf", &[("iobuf_set_options", json!({ "small_pool_count": 512, "large_pool_count": 64 }))]),
                subsystem("bdev", &[("bdev_set_options", pools), ("bdev_aio_create", disk)]),
                subsystem("vhost_blk", &[("vhost_create_blk_controller", export)]),
            ]});
            fs::write(dir.join(SPDK_CONFIG), config.to_string())?;
            // Use interrupt mode. If SPDK polled, it would starve the init, and a spare would take a whole processor.
            let mode =
                "--interrupt-mode --no-huge -s 128 --no-pci --iova-mode va --disable-cpumask-locks";
            words(&format!(
                "{mode} -r /proc/self/cwd/rpc --num-trace-entries 0 -S . --json {SPDK_CONFIG}"
            ))
        }
        Engine::Virtiofsd => {
            let own = words(&format!(
                "--socket-path {SOCKET} --no-readdirplus --no-announce-submounts --log-level warn"
            ));
            [own, vec![format!("--shared-dir={}", data.path)], init.flags.clone()].concat()
        }
    })
}

/// A daemon that has answered on its socket, and that no thread watches yet.
pub struct Started {
    engine: Engine,
    child: Child,
    output: io::PipeReader,
}

impl Started {
    /// Starts the daemon and connects to it. No thread is started, so the caller can still confine
    /// itself.
    pub fn run(
        engine: Engine,
        mut command: Command,
        dir: &Path,
    ) -> Result<(Self, Frontend), InitError> {
        let (output, theirs) = io::pipe()?;
        // SPDK does not start unless both variables are set.
        command.current_dir(dir).env("XDG_RUNTIME_DIR", ".").env("OPENSSL_CONF", "/dev/null");
        command.stdin(Stdio::null()).stdout(theirs.try_clone()?).stderr(theirs);
        let child =
            command.spawn().map_err(|error| InitError::Spawn(engine.program().into(), error))?;
        drop(command);
        let process = Process::open(child.id() as i32)?;
        let started = Self { engine, child, output };
        while !process.ends_within(RECHECK) {
            match UnixStream::connect(dir.join(SOCKET))
                .map(|socket| Frontend::greet(socket, engine.kind()))
            {
                Ok(Ok(frontend)) => return Ok((started, frontend)),
                // Wait a little: if the daemon is dying, its last message is the better error.
                Ok(Err(error)) if !process.ends_within(RECHECK * 100) => {
                    Daemon { process }.signal(Signal::KILL);
                    return Err(error);
                }
                _ => {}
            }
        }
        Err(InitError::Daemon(started.await_end()?.1))
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Starts a thread that ends the domain, with the daemon's last message, when the daemon ends.
    pub fn watch(self, link: &Link) -> io::Result<()> {
        let process = Process::open(self.pid())?;
        link.daemon.get_or_init(|| Daemon { process });
        link.spawn(move |link| {
            self.await_end().map(|(death, message)| link.die(death, &message))?
        })
    }

    fn await_end(self) -> Result<(Death, String), InitError> {
        let Self { engine, mut child, output } = self;
        let listener = std::thread::spawn(move || last_line(output));
        let status = child.wait()?;
        let words =
            listener.join().ok().flatten().map(|line| format!("; its last message: {line}"));
        let was_killed = status.signal() == Some(libc::SIGKILL) || status.success();
        Ok((
            if was_killed { Death::Killed } else { Death::Crashed },
            format!("{engine} ended with {status}{}", words.unwrap_or_default()),
        ))
    }
}

fn last_line(output: io::PipeReader) -> Option<String> {
    let mut output = BufReader::new(output);
    let mut kept = None;
    let mut has_error = false;
    loop {
        let mut line = Vec::new();
        if output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return kept;
        }
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        // Keep the last line, or else SPDK's first error, which is the cause of its later errors.
        if !line.is_empty() && !has_error {
            has_error = line.contains("*ERROR*");
            kept = Some(line);
        }
    }
}
