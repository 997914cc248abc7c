//! The calls of Firecracker's REST API that Bulkhead makes.

use serde_json::json;

use crate::driver::files::MEMORY;
use crate::driver::http::ApiCall;

/// The status line with which Firecracker accepts a call.
pub const ACCEPTED: &[u8] = b"HTTP/1.1 204";

/// The id of the machine's disk with this index.
pub fn drive(index: usize) -> String {
    format!("disk{index}")
}

/// Has Firecracker read a disk's config space again, and tell the guest.
pub fn refresh_disk(index: usize) -> ApiCall {
    ApiCall::patch(&format!("/drives/{}", drive(index)), json!({ "drive_id": drive(index) }))
}

/// Firecracker has no power button, so this presses Ctrl-Alt-Del.
pub fn power_button() -> ApiCall {
    ApiCall::put("/actions", r#"{"action_type": "SendCtrlAltDel"}"#)
}

pub fn pause() -> ApiCall {
    ApiCall::patch("/vm", json!({ "state": "Paused" }))
}

/// Saves a paused VM's memory in [`MEMORY`], and the rest in `state_file`.
pub fn snapshot(state_file: &str) -> ApiCall {
    ApiCall::put(
        "/snapshot/create",
        json!({ "snapshot_path": state_file, "mem_file_path": MEMORY }),
    )
}

/// Restores a VM from [`MEMORY`] and `state_file`, and resumes it.
pub fn restore(state_file: &str) -> ApiCall {
    let memory = json!({ "backend_type": "File", "backend_path": MEMORY });
    ApiCall::put(
        "/snapshot/load",
        json!({ "snapshot_path": state_file, "mem_backend": memory, "resume_vm": true }),
    )
}
