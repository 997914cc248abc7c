//! One thing that a scenario does, written as its command would be typed.

use std::path::{self, PathBuf};
use std::time::Duration;

use bulkhead_backend_main::executable;
use bulkhead_backends::control::{Fault, Request, Rollout};
use bulkhead_proto::duration;
use bulkhead_recovery::Failpoint;
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

use bulkhead_client::values;

// The flags of `chaos inject`, which a scenario's `inject` takes too. Clap would show a doc comment as help.
#[derive(Args)]
pub struct InjectionArgs {
    /// poison and bit-flip need a backend started with --allow-chaos
    #[arg(value_parser = values::variant::<Fault>())]
    pub fault: Fault,
    /// slow-disk: each host call waits from half of this to all of it [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub delay: Option<Duration>,
    /// slow-disk: how long the disk stays slow [default: 10s]
    #[arg(long = "for", value_name = "TIME", value_parser = duration::parse)]
    pub duration: Option<Duration>,
    /// kill-tender, or crash on a share: return at once, and let the fault come at this point
    #[arg(long, value_name = "FAILPOINT", value_parser = values::variant::<Failpoint>())]
    pub at: Option<Failpoint>,
    /// Pass the failpoint this many times first
    #[arg(long, value_name = "COUNT", default_value_t = 0, requires = "at")]
    pub skip: u64,
}

impl InjectionArgs {
    pub fn request(&self) -> Result<Request, &'static str> {
        Request::for_fault(
            self.fault,
            [self.delay, self.duration],
            self.at.map(|at| (at, self.skip)),
        )
    }
}

/// A process that `kill` can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Victim {
    /// A domain's VMM, or a component's process.
    Component,
    /// The tender, together with its component.
    Tender,
    Standby,
    Supervisor,
    Deputy,
    Daemon,
}

#[derive(Parser)]
#[command(multicall = true, disable_help_subcommand = true, disable_help_flag = true)]
enum ActionCommand {
    Inject(InjectionArgs),
    Kill {
        #[arg(required = true)]
        victims: Vec<Victim>,
    },
    #[command(subcommand, arg_required_else_help = false)]
    Rollout(RolloutCommand),
}

#[derive(Subcommand)]
enum RolloutCommand {
    Restart,
    Upgrade {
        #[arg(long)]
        binary: Option<PathBuf>,
        #[arg(long)]
        image: Option<PathBuf>,
        #[arg(long, default_value = "3s", value_parser = duration::parse)]
        probation: Duration,
    },
    Undo {
        #[arg(long, default_value = "3s", value_parser = duration::parse)]
        probation: Duration,
    },
}

/// What an action does: it sends a request to the control socket, or it kills processes.
#[derive(Debug, Clone)]
pub enum Effect {
    Ask(Request),
    Kill(Vec<Victim>),
}

/// The kinds of step that the plot marks differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Category {
    Component,
    Process,
    SlowDisk,
    Rollout,
}

/// A line of a scenario, as written and as parsed.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Action {
    pub text: String,
    pub effect: Effect,
}

impl TryFrom<String> for Action {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match parse(&text) {
            Ok(effect) => Ok(Self { text: text.trim().into(), effect }),
            Err(problem) => Err(format!("{text:.80?}: {problem}")),
        }
    }
}

fn parse(text: &str) -> Result<Effect, String> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    if words.first().is_none_or(|verb| !["inject", "kill", "rollout"].contains(&verb.as_str())) {
        return Err("begin with inject, kill or rollout".into());
    }
    let words = ActionCommand::try_parse_from(words).map_err(|error| {
        let rendered = error.to_string();
        let cause = rendered.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        Vec::from_iter(cause.split_whitespace()).join(" ")
    })?;
    let absolute = |file: Option<PathBuf>| {
        file.map(path::absolute).transpose().map_err(|error| error.to_string())
    };
    Ok(match words {
        ActionCommand::Inject(injection) => Effect::Ask(injection.request()?),
        ActionCommand::Kill { victims } => Effect::Kill(victims),
        ActionCommand::Rollout(rollout) => Effect::Ask(Request::Rollout(match rollout {
            RolloutCommand::Restart => Rollout::Restart,
            RolloutCommand::Undo { probation } => Rollout::Undo { probation },
            RolloutCommand::Upgrade { binary, image, probation } => Rollout::Upgrade {
                binary: absolute(binary)?.map(executable::for_upgrade),
                image: absolute(image)?,
                probation,
            },
        })),
    })
}

impl Action {
    pub fn kills(&self, victim: Victim) -> bool {
        matches!(&self.effect, Effect::Kill(victims) if victims.contains(&victim))
    }

    pub fn fault(&self) -> Option<Fault> {
        match self.effect {
            Effect::Ask(Request::Inject(fault)) => Some(fault),
            _ => None,
        }
    }

    /// How long this action makes the disk slow. None for any other kind of action.
    pub fn slowness(&self) -> Option<Duration> {
        match self.effect {
            Effect::Ask(Request::SlowDisk { duration, .. }) => Some(duration),
            _ => None,
        }
    }

    pub fn has_probation(&self) -> bool {
        matches!(
            self.effect,
            Effect::Ask(Request::Rollout(Rollout::Upgrade { .. } | Rollout::Undo { .. }))
        )
    }

    /// Whether the action returns before its effects are over.
    pub fn returns_at_once(&self) -> bool {
        matches!(
            self.effect,
            Effect::Kill(_)
                | Effect::Ask(
                    Request::SlowDisk { .. }
                        | Request::Failpoint { .. }
                        | Request::Inject(Fault::Leak | Fault::BitFlip)
                )
        )
    }

    pub fn ends_a_generation(&self) -> bool {
        match self.effect {
            Effect::Kill(_) => self.kills(Victim::Tender) || self.kills(Victim::Component),
            Effect::Ask(
                Request::SlowDisk { .. } | Request::Inject(Fault::KillStandby | Fault::BitFlip),
            ) => false,
            Effect::Ask(_) => true,
        }
    }

    pub fn category(&self) -> Category {
        match self.effect {
            Effect::Ask(Request::Rollout(_)) => Category::Rollout,
            Effect::Ask(Request::SlowDisk { .. }) => Category::SlowDisk,
            Effect::Ask(Request::Failpoint { at, .. }) if !at.is_for_component() => {
                Category::Process
            }
            Effect::Ask(Request::Inject(
                Fault::KillTender | Fault::StopTender | Fault::KillStandby,
            ))
            | Effect::Kill(_) => Category::Process,
            Effect::Ask(_) => Category::Component,
        }
    }
}
