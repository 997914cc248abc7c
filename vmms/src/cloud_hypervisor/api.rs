//! The calls of Cloud Hypervisor's REST API that Bulkhead makes.

use serde_json::json;

use crate::driver::http::ApiCall;

/// The VMM's working directory, by a name that it can reach from its jail.
const HERE: &str = "file:///proc/self/cwd";

pub fn power_button() -> ApiCall {
    ApiCall::put("/api/v1/vm.power-button", "")
}

pub fn pause() -> ApiCall {
    ApiCall::put("/api/v1/vm.pause", "")
}

pub fn resume() -> ApiCall {
    ApiCall::put("/api/v1/vm.resume", "")
}

/// Saves a paused VM into the VMM's working directory.
pub fn snapshot() -> ApiCall {
    ApiCall::put("/api/v1/vm.snapshot", json!({ "destination_url": HERE }))
}

/// Restores a VM from the VMM's working directory, and leaves it paused.
pub fn restore() -> ApiCall {
    ApiCall::put("/api/v1/vm.restore", json!({ "source_url": HERE }))
}
