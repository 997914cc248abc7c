//! Whether the shared directory is still the one that its path leads to.
//!
//! A change to a directory that was removed, renamed or replaced would be gone at the next start, so
//! the tender refuses it. The tender can follow no path, and asks the supervisor to look.

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, StatxTimestamp, statx};
use rustix::io::{Errno, Result};
use rustix::thread::futex;
use zerocopy::FromBytes;

use crate::shared::state::Word;

/// How long an answer is trusted. The directory itself shows no sign of a renamed ancestor or a new mount.
const ANSWER_LIFE: Duration = Duration::from_millis(100);
/// A supervisor that is stopped or dead is waited for this long, once.
const TIMEOUT: Duration = Duration::from_millis(250);

/// The shared words through which a tender asks and the supervisor answers.
#[derive(FromBytes)]
#[repr(C)]
pub struct Location {
    /// The numbers of the last question and of the last answer.
    asked: AtomicU32,
    answered: AtomicU32,
    /// One more than the number of the answer after which a wait timed out.
    timed_out: Word,
    has_moved: Word,
    checked_at: Word,
    /// The directory's ctime, read just before the supervisor last followed the path.
    changed: Word,
}

impl Location {
    /// Answers the tenders' questions. The supervisor runs this on a thread of its own.
    pub fn answer_forever(&self, root: &Fd, path: &Path) -> ! {
        loop {
            let asked = self.asked.load(SeqCst);
            if asked == self.answered.load(SeqCst) {
                let _ = futex::wait(&self.asked, futex::Flags::empty(), asked, None);
                continue;
            }
            let now = clock::now();
            if let Ok(own) = examine(root) {
                match statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO) {
                    Ok(found) => self.has_moved.set(identity(&found) != identity(&own)),
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => self.has_moved.set(true),
                    // Any other error says nothing of where the directory is.
                    Err(_) => {}
                }
                self.changed.set(nanos(own.stx_ctime));
            }
            self.checked_at.set_time(now);
            self.answered.store(asked, SeqCst);
            let _ = futex::wake(&self.answered, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Asks the supervisor to check now, and waits. If it does not answer in time, its last answer is used.
    pub fn has_moved(&self) -> bool {
        let question = self.asked.fetch_add(1, SeqCst).wrapping_add(1);
        let _ = futex::wake(&self.asked, futex::Flags::empty(), 1);
        let deadline = clock::now() + TIMEOUT;
        loop {
            let answered = self.answered.load(SeqCst);
            let is_answered = answered.wrapping_sub(question) as i32 >= 0;
            if is_answered || self.timed_out.get() == u64::from(answered) + 1 {
                return self.has_moved.is_set();
            }
            match deadline.checked_sub(clock::now()).map(clock::timespec) {
                Some(left) => {
                    _ = futex::wait(&self.answered, futex::Flags::empty(), answered, Some(&left))
                }
                None => self.timed_out.set(u64::from(answered) + 1),
            }
        }
    }

    /// For a share that has no supervisor.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn expect_no_answer(&self) {
        self.timed_out.set(1u8);
    }

    /// Like [`Self::has_moved`], but it trusts a recent answer while the directory looks the same.
    pub fn seems_moved(&self, root: &Fd) -> bool {
        // A rename of the directory sets its ctime alone, while a new or removed entry sets its mtime too.
        let looks_the_same = examine(root).is_ok_and(|own| {
            let changed = nanos(own.stx_ctime);
            own.stx_nlink > 0 && [nanos(own.stx_mtime), self.changed.get()].contains(&changed)
        });
        let is_recent = clock::now() < self.checked_at.time() + ANSWER_LIFE;
        (!looks_the_same || !is_recent || self.has_moved.is_set()) && self.has_moved()
    }

    /// A number that differs once the supervisor has seen a change to the directory's own entries.
    pub fn last_change(&self) -> u64 {
        self.changed.get()
    }
}

fn examine(root: &Fd) -> Result<Statx> {
    statx(root, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)
}

fn identity(found: &Statx) -> (u32, u32, u64) {
    (found.stx_dev_major, found.stx_dev_minor, found.stx_ino)
}

fn nanos(time: StatxTimestamp) -> u64 {
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}
