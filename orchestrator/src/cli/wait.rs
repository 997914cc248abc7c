//! `bulkhead wait`, which `delete` uses too.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use bulkhead_proto::{CommonStatus, Key, Kind, Object, Selection, WatchRequest};
use clap::Args;
use tokio::time::Instant;
use tonic::Code;

use super::apply::read_manifests;
use super::session::Query;
use super::{CliError, Session, table};
use bulkhead_client::{Api, list_all, objects, paced};

/// How long after the timeout the daemon may still take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// What `--for` waits for.
#[derive(Debug, Clone)]
pub enum Goal {
    Deleted,
    Condition(String, bool),
    /// A JSON pointer and its value.
    Field(String, String),
}

impl Goal {
    fn parse(typed: &str) -> Result<Self, &'static str> {
        let field = |rest: &str| {
            let (path, value) = rest.rsplit_once('=')?;
            Some(Self::Field(
                path.trim_matches(['\'', '{', '}']).replace(['.', '['], "/").replace(']', ""),
                value.into(),
            ))
            .filter(|_| !path.contains(['?', '*', '@']))
        };
        let goal = match typed.split_once('=') {
            None if typed == "delete" => Some(Self::Deleted),
            Some(("phase", phase)) => Some(Self::Field("/status/phase".into(), phase.into())),
            Some(("jsonpath", rest)) => field(rest),
            Some(("condition", rest)) => {
                let (name, wanted) = rest.split_once('=').unwrap_or((rest, "true"));
                wanted
                    .to_lowercase()
                    .parse()
                    .ok()
                    .map(|wanted| Self::Condition(name.into(), wanted))
            }
            _ => None,
        };
        goal.ok_or("write condition=NAME[=false], phase=NAME, jsonpath={.FIELD}=VALUE or delete")
    }

    fn is_met_by(&self, object: &Object) -> bool {
        let status: CommonStatus = object.status();
        let is_current = status.observed_generation == object.meta().generation;
        match self {
            Self::Deleted => false,
            Self::Condition(name, wanted) => {
                is_current
                    && status.conditions.iter().any(|condition| {
                        condition.r#type.eq_ignore_ascii_case(name)
                            && (condition.status == "True") == *wanted
                    })
            }
            Self::Field(pointer, wanted) => {
                is_current
                    && object
                        .to_json(true)
                        .pointer(pointer)
                        .is_some_and(|value| table::cell(value) == *wanted)
            }
        }
    }
}

/// The arguments of `bulkhead wait`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    query: Query,
    /// The objects of a file, a folder, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with_all = ["words", "selector", "all_namespaces"])]
    files: Vec<PathBuf>,
    /// condition=NAME[=false], phase=NAME, jsonpath={.FIELD}=VALUE or delete
    #[arg(long = "for", value_name = "GOAL", default_value = "condition=Ready", value_parser = Goal::parse)]
    goal: Goal,
    /// Every object of the kind, which a kind alone means too
    #[arg(long)]
    all: bool,
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = bulkhead_proto::duration::parse)]
    timeout: Duration,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, namespace) = session.open().await?;
        let mut awaited = Vec::new();
        if !self.files.is_empty() {
            awaited.extend(
                read_manifests(&self.files, session)?
                    .iter()
                    .map(|(_, object)| Object::new(&object.key(), &())),
            );
        } else {
            for selection in self.query.selections(&namespace)? {
                match selection.name.as_str() {
                    "" => awaited.extend(list_all(&mut api, &selection).await?.0),
                    name => awaited.push(Object::new(
                        &Key::new(Kind::find(&selection.kind)?, &namespace, name),
                        &(),
                    )),
                }
            }
        }
        if awaited.is_empty() && !matches!(self.goal, Goal::Deleted) {
            return Err(CliError::Usage("no object matches"));
        }
        await_goal(&mut api, awaited, &self.goal, self.timeout).await
    }
}

/// Prints each object as it reaches the goal.
pub async fn await_goal(
    api: &mut Api,
    awaited: Vec<Object>,
    goal: &Goal,
    timeout: Duration,
) -> Result<(), CliError> {
    let deadline = Instant::now() + timeout.min(FOR_EVER);
    for object in awaited {
        let silent = |_| CliError::Timeout("the daemon to answer".into());
        tokio::time::timeout_at(
            deadline.max(Instant::now()) + ANSWER_TIMEOUT,
            await_one(api, &object, goal, deadline),
        )
        .await
        .map_err(silent)??;
        writeln!(
            io::stdout(),
            "{} {}",
            object.key(),
            if matches!(goal, Goal::Deleted) { "deleted" } else { "condition met" }
        )?;
    }
    Ok(())
}

async fn await_one(
    api: &mut Api,
    object: &Object,
    goal: &Goal,
    deadline: Instant,
) -> Result<(), CliError> {
    let (key, wants_deletion) = (object.key(), matches!(goal, Goal::Deleted));
    let selection = Selection {
        kind: key.kind.to_string(),
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        ..Selection::default()
    };
    let (mut identity, mut watch) = (object.meta().created_version, None);
    loop {
        let found = match paced(async || api.get(key.reference()).await).await {
            Err(error) if error.code() == Code::NotFound && (wants_deletion || watch.is_some()) => {
                None
            }
            other => objects([other?.get_ref()]).next(),
        };
        // If a newer object has taken the name, the awaited object counts as gone.
        let Some(now) = found.filter(|now| identity == 0 || identity == now.meta().created_version)
        else {
            return if wants_deletion { Ok(()) } else { Err(CliError::Gone(key.to_string())) };
        };
        if goal.is_met_by(&now) {
            return Ok(());
        }
        identity = now.meta().created_version;
        // Start the watch and then read the object again, so that no change is missed between the two.
        let Some(changes) = &mut watch else {
            let request = WatchRequest { selection: Some(selection.clone()), resource_version: 0 };
            watch = Some(paced(async || api.watch(request.clone()).await).await?.into_inner());
            continue;
        };
        let Ok(change) = tokio::time::timeout_at(deadline, changes.message()).await else {
            let status: CommonStatus = now.status();
            let reason = status
                .conditions
                .iter()
                .find(|condition| !condition.message.is_empty())
                .map(|condition| format!(": {}", condition.message));
            return Err(CliError::Timeout(format!(
                "{key}, which is {}{}",
                table::phase(&now),
                reason.unwrap_or_default()
            )));
        };
        change?;
    }
}
