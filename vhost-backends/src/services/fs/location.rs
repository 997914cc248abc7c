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

/// How long the supervisor's answer is trusted. It must expire, since the directory itself shows no sign of a
/// renamed ancestor or a new mount.
const ANSWER_LIFE: Duration = Duration::from_millis(100);
/// How long a tender waits for an answer. After one timeout it waits no more until the supervisor answers
/// again.
const TIMEOUT: Duration = Duration::from_millis(250);

/// The shared words through which a tender asks and the supervisor answers.
#[derive(FromBytes)]
#[repr(C)]
pub struct Location {
    /// The numbers of the last question and of the last answer.
    asked: AtomicU32,
    answered: AtomicU32,
    /// The value of `answered` when a wait last timed out, plus one. While that still matches, tenders do not
    /// wait.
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

    /// Makes [`Self::has_moved`] return without waiting, for a share that has no supervisor.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn expect_no_answer(&self) {
        self.timed_out.set(1u8);
    }

    /// Like [`Self::has_moved`], but it trusts a recent answer while the directory looks the same.
    pub fn seems_moved(&self, root: &Fd) -> bool {
        // Renaming the directory sets only its ctime, while adding or removing an entry sets its mtime too. So
        // a new ctime suggests a rename only if it differs from the mtime.
        let looks_the_same = examine(root).is_ok_and(|own| {
            let changed = nanos(own.stx_ctime);
            own.stx_nlink > 0 && [nanos(own.stx_mtime), self.changed.get()].contains(&changed)
        });
        let is_recent = clock::now() < self.checked_at.time() + ANSWER_LIFE;
        (!looks_the_same || !is_recent || self.has_moved.is_set()) && self.has_moved()
    }

    /// The directory's ctime as the supervisor last saw it. It changes when the directory's own entries do.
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
