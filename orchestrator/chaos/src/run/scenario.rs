//! Scenarios: those that are shipped, and an operator's own files.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use bulkhead_backends::control::Fault;
use bulkhead_proto::manifest::MAX_FILE_BYTES;
use serde::{Deserialize, Deserializer};

use super::action::{Action, Victim};

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../scenarios/", $name, ".yaml")))),*]
    };
}

const SHIPPED: [(&str, &str); 10] = shipped![
    "crashes",
    "component-faults",
    "process-faults",
    "during-recovery",
    "everything-at-once",
    "rejuvenation",
    "upgrade",
    "domain-faults",
    "poison",
    "bit-flip"
];
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// Why a scenario was refused.
#[derive(Debug, thiserror::Error)]
pub enum ScenarioError {
    #[error("it is neither a file nor a scenario that `bulkhead chaos list` shows")]
    Unknown,
    #[error("a scenario can have at most 1 MiB")]
    TooLarge,
    #[error("not UTF-8 text; save it as UTF-8")]
    Encoding,
    #[error("{0}")]
    Syntax(String),
    #[error("it needs at least one step and one round")]
    Empty,
    #[error("step {0}: {1}")]
    Step(usize, &'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A scenario file.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    #[serde(default)]
    pub description: String,
    #[serde(default = "one")]
    pub rounds: u32,
    #[serde(default)]
    pub shuffle: bool,
    /// The pause after each step is random, from half of this to all of it.
    #[serde(default = "usual_pause", deserialize_with = "time")]
    pub pause: Duration,
    pub steps: Vec<Step>,
}

/// A service that a step can be limited to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Service {
    Blk,
    Net,
    Fs,
}

/// One action, and perhaps a second that overlaps it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Step {
    #[serde(rename = "do")]
    pub first: Action,
    pub meanwhile: Option<Action>,
    /// The action `meanwhile` comes after a random delay of up to this long.
    #[serde(default, deserialize_with = "time")]
    pub within: Duration,
    /// Whether the step acts on all services at once, and not on one after the other.
    #[serde(default)]
    pub together: bool,
    services: Option<Vec<Service>>,
    /// The upgrade must end in a rollback.
    #[serde(default)]
    pub rolls_back: bool,
}

fn one() -> u32 {
    1
}

fn usual_pause() -> Duration {
    Duration::from_millis(300)
}

fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let within_limit = bulkhead_client::values::duration_within(Duration::ZERO..=MAX_WAIT);
    within_limit(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

impl Scenario {
    pub fn shipped() -> Result<Vec<Self>, ScenarioError> {
        SHIPPED.iter().map(|(name, text)| Self::parse(name, text.as_bytes())).collect()
    }

    /// Loads the shipped scenario of this name, or else the file at this path.
    pub fn load(typed: &str) -> Result<Self, ScenarioError> {
        if let Some((name, text)) = SHIPPED.iter().find(|(name, _)| *name == typed) {
            return Self::parse(name, text.as_bytes());
        }
        let file = File::open(typed).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => ScenarioError::Unknown,
            _ => error.into(),
        })?;
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Self::parse(
            &std::path::Path::new(typed).file_stem().unwrap_or_default().to_string_lossy(),
            &bytes,
        )
    }

    fn parse(name: &str, bytes: &[u8]) -> Result<Self, ScenarioError> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(ScenarioError::TooLarge);
        }
        let text = str::from_utf8(bytes).map_err(|_| ScenarioError::Encoding)?;
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let scenario: Self = serde_saphyr::from_str_with_options(text, options)
            .map_err(|error| ScenarioError::Syntax(error.to_string()))?;
        if scenario.steps.is_empty() || scenario.rounds == 0 {
            return Err(ScenarioError::Empty);
        }
        for (step, number) in scenario.steps.iter().zip(1..) {
            step.check().map_err(|problem| ScenarioError::Step(number, problem))?;
        }
        Ok(Self { name: name.into(), ..scenario })
    }

    /// Whether the scenario is played by default: it damages no data and needs no Linux component.
    pub fn is_usual(&self) -> bool {
        let mut faults = self.steps.iter().flat_map(Step::actions).filter_map(Action::fault);
        faults.all(|fault| !fault.can_damage_data() && fault != Fault::PanicKernel)
    }

    pub fn kills_daemon(&self) -> bool {
        self.steps.iter().any(|step| step.kills(Victim::Daemon))
    }
}

impl Step {
    fn check(&self) -> Result<(), &'static str> {
        if self.kills(Victim::Supervisor) && self.kills(Victim::Deputy) {
            return Err("a backend needs its supervisor or its deputy to recover");
        }
        if self.rolls_back && !(self.first.has_probation() && self.meanwhile.is_some()) {
            return Err(
                "rollsBack goes with an upgrade or an undo, and something that happens meanwhile",
            );
        }
        if !self.within.is_zero() && self.meanwhile.is_none() {
            return Err("within goes with meanwhile");
        }
        let services = [Service::Blk, Service::Net, Service::Fs];
        if !services.iter().any(|service| self.is_for(service.into())) {
            return Err("it is for no service; only blk has a disk to slow down");
        }
        Ok(())
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        [&self.first].into_iter().chain(&self.meanwhile)
    }

    pub fn kills(&self, victim: Victim) -> bool {
        self.actions().any(|action| action.kills(victim))
    }

    pub fn is_for(&self, service: &str) -> bool {
        let is_it = |named: &Service| <&str>::from(named) == service;
        (is_it(&Service::Blk) || self.actions().all(|action| action.slowness().is_none()))
            && self.services.as_ref().is_none_or(|named| named.iter().any(is_it))
    }

    pub fn text(&self) -> String {
        Vec::from_iter(self.actions().map(|action| action.text.as_str())).join(", and meanwhile ")
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn each_fault_is_shipped_for_each_service_that_can_have_it() {
        let shipped = Scenario::shipped().unwrap();
        for fault in Fault::VARIANTS {
            for service in ["blk", "net", "fs"] {
                let has_it = |step: &Step| {
                    step.first.text.starts_with(&format!("inject {fault}")) && step.is_for(service)
                };
                let is_shipped = shipped.iter().flat_map(|scenario| &scenario.steps).any(has_it);
                assert_eq!(
                    is_shipped,
                    *fault != Fault::SlowDisk || service == "blk",
                    "{fault} on {service}"
                );
            }
        }
    }

    #[test]
    fn a_file_from_another_editor_reads_the_same() {
        let scenario =
            Scenario::parse("", b"\xef\xbb\xbfrounds: 2\r\nsteps:\r\n  - do: kill  tender \r\n")
                .unwrap();
        assert!(scenario.rounds == 2 && scenario.steps[0].kills(Victim::Tender));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("steps: []", "at least one step"),
            ("step: []", "unknown field `step`"),
            ("steps: [{do: crash}]", "begin with inject"),
            ("steps: [{do: inject crsh}]", "invalid value 'crsh'"),
            ("steps: [{do: inject crash --for 1s}]", "go with slow-disk"),
            ("steps: [{do: kill}]", "<VICTIMS>"),
            ("steps: [{do: rollout}]", "restart, upgrade, undo"),
            ("steps: [{do: kill supervisor, meanwhile: kill deputy}]", "step 1: a backend needs"),
            ("steps: [{do: inject slow-disk, services: [net]}]", "only blk"),
            ("steps: [{do: inject crash, services: [disk]}]", "blk"),
            ("steps: [{do: inject crash, rollsBack: true}]", "rollsBack goes with"),
            ("{pause: 5, steps: [{do: inject crash}]}", "with a unit"),
            ("{pause: 2h, steps: [{do: inject crash}]}", "to 1h"),
        ] {
            let error = Scenario::parse("", text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
