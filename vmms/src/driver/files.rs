//! The names of the files that a runner and its VMM use.

// In a machine's directory.
pub const LAUNCH_FILE: &str = "launch.json";
/// The VMM's directory. It belongs to the VMM's user, and is made anew for each start.
pub const JAIL_DIR: &str = "jail";

// In the VMM's working directory.
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
pub const FIRMWARE: &str = "firmware";
/// cloud-init's disk. The original is in the machine's directory.
pub const SEED: &str = "seed";
/// The VMM's API socket.
pub const VMM_SOCKET: &str = "vmm.sock";
/// A domain's window.
pub const WINDOW: &str = "window";
/// A domain's memory, when it is saved or restored.
pub const MEMORY: &str = "memory";
