//! Where a process and all that it starts may run: a cgroup, and a set of processors.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

/// Why a process could not be placed.
#[derive(Debug, thiserror::Error)]
pub enum PlacementError {
    #[error("cannot join the cgroup {}", .0.display())]
    Cgroup(PathBuf, #[source] io::Error),
    #[error("processor {0} is offline, or outside the cgroup's set")]
    Processor(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A cgroup to join, and the processors to run on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The cgroup's directory.
    pub cgroup: Option<PathBuf>,
    /// An empty list means any processor.
    pub processors: Vec<usize>,
}

/// Parses a list of processors as the kernel writes it: `0-3,8`.
pub fn parse_processors(typed: &str) -> Result<Vec<usize>, &'static str> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
        Some(range).filter(|range| !range.is_empty() && *range.end() < CpuSet::MAX_CPU)
    };
    let ranges = typed.split(',').map(range).collect::<Option<Vec<_>>>();
    ranges
        .map(|ranges| ranges.into_iter().flatten().collect())
        .ok_or("must be processors' numbers, such as 0-3,8")
}

impl Placement {
    /// Moves the process into the cgroup, and sets the processor affinity. The affinity applies only to the calling
    /// thread and to the threads that it starts later.
    pub fn enter(&self) -> Result<(), PlacementError> {
        if let Some(dir) = &self.cgroup {
            let members = File::options().write(true).open(dir.join("cgroup.procs"));
            members
                .and_then(|mut members| members.write_all(b"0"))
                .map_err(|error| PlacementError::Cgroup(dir.clone(), error))?;
        }
        let Some(&first) = self.processors.first() else { return Ok(()) };
        let mut wanted = CpuSet::new();
        self.processors.iter().for_each(|&processor| wanted.set(processor));
        sched_setaffinity(None, &wanted).map_err(|_| PlacementError::Processor(first))?;
        // The kernel silently leaves out the processors that it cannot give.
        let given = sched_getaffinity(None).map_err(io::Error::from)?;
        let missing = self.processors.iter().find(|&&processor| !given.is_set(processor));
        missing.map_or(Ok(()), |&processor| Err(PlacementError::Processor(processor)))
    }
}

#[cfg(test)]
mod tests {
    use super::parse_processors;

    #[test]
    fn lists_are_read_as_the_kernel_writes_them() {
        assert_eq!(parse_processors("0-2, 8\n"), Ok(vec![0, 1, 2, 8]));
        for bad in ["", "3-1", "1,", "a", "-1", "0-99999999999"] {
            assert!(parse_processors(bad).is_err(), "{bad}");
        }
    }
}
