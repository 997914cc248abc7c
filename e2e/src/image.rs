//! Disk images, as QEMU's tools make and judge them.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::run;

pub const QEMU_IMG: &str = "qemu-img";

/// Runs `qemu-img` in a directory. The words are split at spaces.
#[track_caller]
pub fn qemu_img(dir: impl AsRef<Path>, words: &str) -> String {
    run(Command::new(QEMU_IMG).args(words.split_whitespace()).current_dir(dir))
}

/// Runs `qemu-img check`, asserts that the image has no fault but leaks, and returns the report. `image` is the
/// arguments that name the image.
#[track_caller]
pub fn check(dir: impl AsRef<Path>, image: &str) -> Value {
    const ONLY_LEAKS: i32 = 3;
    let mut command = Command::new(QEMU_IMG);
    let output = command
        .args(["check", "--output=json"])
        .args(image.split_whitespace())
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(
        matches!(output.status.code(), Some(0 | ONLY_LEAKS)),
        "{:.2000}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn assert_clean(dir: impl AsRef<Path>, image: &str) -> Value {
    let report = check(dir, image);
    assert!(report["leaks"].is_null(), "{report}");
    report
}

/// Runs of zeros, of bytes that compress well, and of bytes that do not.
pub fn content(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for run in bytes.chunks_mut((len / 100).next_multiple_of(512)) {
        match random.u8(..4) {
            0 => random.fill(run),
            1 => run.chunks_mut(64).for_each(|piece| piece.fill(random.u8(..))),
            _ => {}
        }
    }
    bytes
}
