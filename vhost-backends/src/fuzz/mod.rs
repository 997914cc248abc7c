//! Fuzz targets for the three things that an outsider writes: messages, virtqueues, and the window of a
//! disk, a switch or a share. Each target drives the real code, and panics if a promise breaks.
#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

mod disk;
mod input;
mod port;
mod rig;
mod share;
mod switch;

pub use self::disk::window;
pub use self::port::{messages, virtqueue};
pub use self::share::share;
pub use self::switch::switch;

#[cfg(test)]
mod tests {
    /// Runs a target on seeded input, and checks that enough of it gets past the first checks.
    fn run_seeded(target: fn(&[u8]) -> usize, seeds: u64) {
        let run = |seed| {
            let mut bytes = [0; 4096];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            target(&bytes)
        };
        let reached: usize = (0..seeds).map(run).sum();
        assert!(reached > 200, "only {reached} inputs got through");
    }

    #[test]
    fn seeded_messages() {
        run_seeded(super::messages, 30);
    }

    #[test]
    fn seeded_virtqueues() {
        run_seeded(super::virtqueue, 300);
    }

    #[test]
    fn seeded_windows() {
        run_seeded(super::window, 1000);
    }

    #[test]
    fn seeded_shares() {
        run_seeded(super::share, 300);
    }

    #[test]
    fn seeded_switches() {
        run_seeded(super::switch, 300);
    }
}
