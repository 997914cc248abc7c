//! Work that belongs to no object: saving the store, refilling the reserve and removing leftovers.

use std::fs;
use std::time::Duration;

use bulkhead_proto::Kind;

use super::context::Daemon;

const INTERVAL: Duration = Duration::from_secs(1);
const ROUNDS_PER_SWEEP: u64 = 10;

pub fn run(daemon: &Daemon) {
    let mut is_reserve_whole = false;
    for round in 1u64.. {
        daemon.store.save_recorded();
        if daemon.reserve.take_need() || !is_reserve_whole {
            is_reserve_whole = daemon.reserve.refill();
        }
        std::thread::sleep(INTERVAL);
        if round.is_multiple_of(ROUNDS_PER_SWEEP) {
            sweep(daemon);
        }
    }
}

/// Removes the incoming files that no object waits for. Such a file is left when a daemon dies, or when a backend
/// finishes a snapshot just after the daemon gave it up.
pub fn sweep(daemon: &Daemon) {
    for (file, namespace, name) in daemon.layout.incoming_files() {
        let is_awaited = daemon.store.read(|state| {
            [Kind::Volume, Kind::VolumeSnapshot].into_iter().any(|kind| {
                let key = bulkhead_proto::Key::new(kind, &namespace, &name);
                state.get(&key).is_some_and(|object| daemon.layout.incoming_file(object) == file)
            })
        });
        if !is_awaited {
            let _ = fs::remove_file(file);
        }
    }
}
