//! What `bulkhead-backend` links, and what `bulkhead` says without it.

use std::process::Command;
use std::{fs, io};

const BULKHEAD: &str = env!("CARGO_BIN_EXE_bulkhead");
const BACKEND: &str = env!("CARGO_BIN_EXE_bulkhead-backend");

/// Parts of symbol names. A mangled Rust name has each crate's name after its length.
const HEAVY_LIBRARIES: [&str; 4] = ["5tokio", "6rustls", "5hyper", "sqlite3_open"];

fn heavy_libraries_in(program: &str) -> io::Result<Vec<&'static str>> {
    let bytes = fs::read(program)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(HEAVY_LIBRARIES.into_iter().filter(|symbol| text.contains(symbol)).collect())
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "release builds have no symbols")]
fn it_links_no_async_runtime_tls_http_or_sqlite() -> io::Result<()> {
    assert_eq!(heavy_libraries_in(BULKHEAD)?, HEAVY_LIBRARIES, "the search misses a library");
    assert_eq!(heavy_libraries_in(BACKEND)?, [""; 0]);
    Ok(())
}

#[test]
fn a_lone_bulkhead_says_what_is_missing() -> io::Result<()> {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let lone = dir.path().join("bulkhead");
    fs::copy(BULKHEAD, &lone)?;
    for args in [["backend", "net", "--socket=port"], ["serve", "--state-dir", "state"]] {
        let output = Command::new(&lone).args(args).current_dir(&dir).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.lines().count() == 1, "{message}");
        assert!(message.contains("bulkhead-backend, which must be beside bulkhead"), "{message}");
    }
    Ok(())
}
