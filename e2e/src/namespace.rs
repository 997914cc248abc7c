//! Network namespaces of the tests' own, so that no test touches the network of its host.

use std::fs::File;
use std::os::fd::AsRawFd;

use bulkhead_host::program;
use nix::sched::{CloneFlags, setns, unshare};

pub struct Namespace(File);

/// Runs `ip` commands, one to a line, in the calling thread's namespace.
#[track_caller]
pub fn ip(commands: &str) -> String {
    program::run("ip", &["-batch", "-"], commands).unwrap()
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Default for Namespace {
    fn default() -> Self {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            ip("link set lo up\n");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        })
    }
}

impl Namespace {
    /// The sockets and the processes that the work makes stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    /// Joins it to the caller's by a device `wire` at each end.
    pub fn wire(&self) {
        let path = format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd());
        ip(&format!("link add wire up type veth peer name wire netns {path}\n"));
        self.enter(|| ip("link set wire up\n"));
    }
}
