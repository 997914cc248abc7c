//! Repositories of backups, and the confined processes that work on them. `docs/repository.md` has the format.
//!
//! The daemon itself never talks to a repository. It starts a *worker* for each [`Job`], and a *fetcher* for each
//! volume that is being restored. Either may die at any time.
//!
//! | module | is |
//! |---|---|
//! | `job`, `worker`, `confine`, `pace` | what a worker is told and reports, and how the two processes start and run |
//! | `backup`, `catalog`, `collect`, `verify`, `fetch` | the work |
//! | `record`, `index`, `chunk`, `lease` | what a repository holds |
//! | `store`, `location`, `credentials` | reaching the directory or the bucket |

mod backup;
mod catalog;
mod chunk;
mod collect;
mod confine;
mod credentials;
mod error;
mod fetch;
mod index;
mod job;
mod lease;
mod location;
mod pace;
mod record;
mod store;
mod verify;
mod worker;

pub use self::error::{Failure, Reason};
pub use self::fetch::{FetchJob, FetchStatus};
pub use self::job::{BackupJob, BackupName, Job, ListedBackup, LowerFile, Report, VolumeToBackUp};
pub use self::location::Location;
pub use self::worker::{FETCHER_ARGS, WORKER_ARGS, run_fetcher, run_job, run_worker};
