//! `bulkhead top`: rates from two samples of usage.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use bulkhead_proto::{Kind, TopRequest};
use clap::Args;
use tabwriter::TabWriter;

use super::{CliError, Session};

const SAMPLE: Duration = Duration::from_secs(1);

/// The arguments of `bulkhead top`.
#[derive(Args)]
pub struct Options {
    /// Only machines, volumes, networks, shares or components
    kind: Option<String>,
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl Options {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let kind = self.kind.as_deref().map(Kind::find).transpose()?;
        let is_shown = |found: &str| {
            kind.is_none_or(|kind| {
                kind.name() == found || (kind == Kind::Component && found != "Machine")
            })
        };
        let (mut api, namespace) = session.open().await?;
        let request =
            TopRequest { namespace: if self.all_namespaces { String::new() } else { namespace } };
        let (before, start) = (api.top(request.clone()).await?.into_inner().usages, Instant::now());
        tokio::time::sleep(SAMPLE).await;
        let (after, seconds) =
            (api.top(request).await?.into_inner().usages, start.elapsed().as_secs_f64());

        let mut out = TabWriter::new(io::stdout()).padding(3);
        let place = |namespace: &str| {
            if self.all_namespaces { format!("{namespace}\t") } else { String::new() }
        };
        writeln!(out, "{}NAME\tCPU\tMEMORY\tREQUESTS/S\tIN FLIGHT", place("NAMESPACE"))?;
        for now in &after {
            let Some(reference) =
                now.reference.as_ref().filter(|reference| is_shown(&reference.kind))
            else {
                continue;
            };
            let then = before.iter().find(|then| then.reference == now.reference).unwrap_or(now);
            let rate = |now: u64, then: u64| now.saturating_sub(then) as f64 / seconds;
            let requests = match reference.kind.as_str() {
                "Machine" => "-\t-".into(),
                _ => format!(
                    "{:.0}\t{}",
                    rate(now.requests_completed, then.requests_completed),
                    now.requests_in_flight
                ),
            };
            let (percent, mebibytes) =
                (rate(now.cpu_micros, then.cpu_micros) / 1e4, now.resident_bytes >> 20);
            writeln!(
                out,
                "{}{}/{}\t{percent:.1}%\t{mebibytes}Mi\t{requests}",
                place(&reference.namespace),
                reference.kind.to_lowercase(),
                reference.name
            )?;
        }
        Ok(out.flush()?)
    }
}
