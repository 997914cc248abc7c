//! `bulkhead credentials`: issues, lists and revokes tenants' certificates.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use bulkhead_proto::{DeleteRequest, IssueCredentialRequest, Key, Kind, Selection};
use clap::Subcommand;

use super::get::yaml;
use super::table::Table;
use super::{CliError, Session};
use bulkhead_client::{Context, list_all};

/// The subcommands of `bulkhead credentials`.
#[derive(Subcommand)]
pub enum Credentials {
    /// Make a context file that admits its holder to one namespace
    Issue {
        #[arg(value_name = "NAMESPACE")]
        tenant: String,
        /// Write it to this new, private file instead of standard output
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[arg(long, value_name = "TIME", default_value = "365d")]
        valid_for: String,
    },
    /// List the credentials that have been issued
    List,
    /// Refuse a credential from now on, on open connections too
    Revoke {
        /// As `credentials list` shows it
        name: String,
    },
}

impl Credentials {
    pub async fn run(self, session: &Session) -> Result<(), CliError> {
        let (mut api, kind) = (session.open().await?.0, Kind::Credential);
        match self {
            Self::Issue { tenant, output, valid_for } => {
                let refuse = |path: &PathBuf, problem: String| {
                    CliError::File(path.display().to_string(), problem)
                };
                if let Some(path) = output.as_ref().filter(|path| path.exists()) {
                    return Err(refuse(path, "it exists already".into()));
                }
                let issued = api
                    .issue_credential(IssueCredentialRequest {
                        namespace: tenant.clone(),
                        valid_for,
                    })
                    .await?
                    .into_inner();
                let note = if issued.server.is_empty() {
                    "; the daemon has no --listen yet, so fill in its server"
                } else {
                    ""
                };
                writeln!(io::stderr(), "credential/{} issued for {tenant}{note}", issued.name)?;
                let context = yaml(&Context {
                    server: issued.server,
                    namespace: tenant,
                    certificate_authority: issued.certificate_authority,
                    client_certificate: issued.client_certificate,
                    client_key: issued.client_key,
                })?;
                let Some(path) = &output else {
                    return Ok(io::stdout().write_all(context.as_bytes())?);
                };
                let file = File::options().write(true).create_new(true).mode(0o600).open(path);
                file.and_then(|mut file| file.write_all(context.as_bytes()))
                    .map_err(|error| refuse(path, error.to_string()))
            }
            Self::List => Ok(Table::default().print(
                &list_all(&mut api, &Selection { kind: kind.to_string(), ..Selection::default() })
                    .await?
                    .0,
            )?),
            Self::Revoke { name } => {
                let key = Key::new(kind, "", name.trim_start_matches("credential/"));
                api.delete(DeleteRequest {
                    references: vec![key.reference()],
                    ignore_not_found: false,
                })
                .await?;
                Ok(writeln!(io::stdout(), "{key} revoked")?)
            }
        }
    }
}
