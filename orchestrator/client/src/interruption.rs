//! Catches SIGINT, SIGTERM and SIGHUP, for a command that must finish something or clean up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

const RECHECK: Duration = Duration::from_millis(20);

/// One of the signals has arrived.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// A flag that the signals set.
#[derive(Clone)]
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub fn catch() -> io::Result<Self> {
        let came = Arc::default();
        for signal in [SIGINT, SIGTERM].into_iter().chain((!is_under_nohup()?).then_some(SIGHUP)) {
            flag::register(signal, Arc::clone(&came))?;
        }
        Ok(Self(came))
    }

    pub fn check(&self) -> Result<(), Interrupted> {
        if self.0.load(SeqCst) { Err(Interrupted) } else { Ok(()) }
    }

    /// Clears the flag, so that only a further signal counts as an interruption.
    pub fn forget(&self) {
        self.0.store(false, SeqCst);
    }

    pub fn pause(&self, time: Duration) -> Result<(), Interrupted> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.check()?;
            std::thread::sleep(left.min(RECHECK));
        }
        self.check()
    }

    pub async fn comes(&self) -> Interrupted {
        while self.check().is_ok() {
            tokio::time::sleep(RECHECK).await;
        }
        Interrupted
    }
}

fn is_under_nohup() -> io::Result<bool> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Ok(ignored.is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0))
}
