//! Which daemon a command talks to, and which objects its arguments name.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bulkhead_backends::control::{Client, Status};
use bulkhead_proto::{BackendReport, DEFAULT_NAMESPACE, Key, Kind, Object, Reference, Selection};
use clap::Args;

use super::CliError;
use bulkhead_client::{Api, Context, list_all, objects};

// The flags that choose a server and a namespace. Clap would show a doc comment as help.
#[derive(Args)]
pub struct ConnectionArgs {
    /// unix://PATH or https://HOST:PORT [default: that of --context, else $BULKHEAD_SERVER, else the context's, else the socket in the default state directory]
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// A file with a server, a namespace and credentials [default: $BULKHEAD_CONTEXT, else ~/.config/bulkhead/context.yaml]
    #[arg(long, global = true, value_name = "FILE")]
    context: Option<PathBuf>,
    /// [default: the context's, else default]
    #[arg(short, long, global = true, value_name = "NAME")]
    namespace: Option<String>,
}

/// Connects to the daemon that the flags, the environment and the context file name.
pub struct Session(ConnectionArgs);

impl Session {
    pub fn new(connection: ConnectionArgs) -> Self {
        Self(connection)
    }

    /// The context file, with the flags and environment variables applied to it. A flag wins over any variable.
    pub fn context(&self) -> Result<Context, CliError> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let file = self.0.context.clone().or_else(|| variable("BULKHEAD_CONTEXT").map(Into::into));
        let mut context = Context::load(file.as_deref())?;
        // The context's server wins over `BULKHEAD_SERVER` if `--context` was given. It also wins if `BULKHEAD_CONTEXT`
        // is set and `BULKHEAD_SERVER` is a local socket: there, a tenant's credentials would be ignored.
        let yields = |server: &std::ffi::OsString| {
            let is_local = server.as_encoded_bytes().starts_with(b"unix://");
            !context.server.is_empty() && (self.0.context.is_some() || file.is_some() && is_local)
        };
        if let Some(server) = variable("BULKHEAD_SERVER").filter(|server| !yields(server)) {
            context.server = server.to_string_lossy().into();
        }
        for (flag, field) in
            [(&self.0.server, &mut context.server), (&self.0.namespace, &mut context.namespace)]
        {
            if let Some(value) = flag
                && !value.is_empty()
            {
                field.clone_from(value);
            }
        }
        if context.namespace.is_empty() {
            context.namespace = DEFAULT_NAMESPACE.into();
        }
        Ok(context)
    }

    pub fn named_namespace(&self) -> Option<&str> {
        self.0.namespace.as_deref()
    }

    /// The API, and the namespace to use with it.
    pub async fn open(&self) -> Result<(Api, String), CliError> {
        let context = self.context()?;
        Ok((context.connect().await?, context.namespace))
    }

    /// Takes `KIND/NAME`, or just `NAME` for an object of `usual_kind`.
    pub async fn open_object(
        &self,
        typed: &str,
        usual_kind: &str,
    ) -> Result<(Api, Reference), CliError> {
        let (kind, name) = typed.split_once('/').unwrap_or((usual_kind, typed));
        let (kind, (api, namespace)) = (Kind::find(kind)?, self.open().await?);
        Ok((api, Key::new(kind, &namespace, name).reference()))
    }

    /// Takes `KIND/NAME` or a path. An existing socket counts as a path, even if it looks like
    /// `KIND/NAME`.
    pub async fn open_target(&self, typed: &str) -> Result<Target, CliError> {
        let is_socket = Path::new(typed).metadata().is_ok_and(|file| file.file_type().is_socket());
        match typed.split_once('/') {
            Some((kind, name)) if !is_socket && !name.contains('/') && Kind::find(kind).is_ok() => {
                self.open_object(typed, "")
                    .await
                    .map(|(api, reference)| Target::Object(Box::new(api), Some(reference)))
            }
            _ => Ok(Target::Socket(Client::new(Path::new(typed)))),
        }
    }
}

/// A backend, reached directly or through the daemon.
pub enum Target {
    Socket(Client),
    Object(Box<Api>, Option<Reference>),
}

pub fn backend_status(report: tonic::Response<BackendReport>) -> Result<Status, CliError> {
    let status = report.get_ref().to_json().and_then(serde_json::from_value);
    Ok(status.map_err(std::io::Error::from)?)
}

/// Objects, named in any of kubectl's ways.
#[derive(Args)]
pub struct Query {
    /// KIND, KIND,KIND, KIND NAME..., KIND/NAME..., or all
    #[arg(value_name = "KIND[/NAME]")]
    pub words: Vec<String>,
    /// Only objects with these labels: key=value, key!=value, key in (a,b)
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
    /// In every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

impl Query {
    pub fn selections(&self, namespace: &str) -> Result<Vec<Selection>, CliError> {
        let named: Vec<(&str, &str)> = match &self.words[..] {
            [] => {
                return Err(CliError::Usage(
                    "name a kind, such as machines; `bulkhead explain` lists them",
                ));
            }
            [first, ..] if first.contains('/') => {
                let split = self
                    .words
                    .iter()
                    .map(|word| word.split_once('/').filter(|(_, name)| !name.is_empty()));
                split.collect::<Option<_>>().ok_or(CliError::Usage(
                    "write each object as KIND/NAME, or all as KIND NAME...",
                ))?
            }
            [_, names @ ..] if names.iter().any(String::is_empty) => {
                return Err(CliError::Usage("a name cannot be empty"));
            }
            [kinds, names @ ..] => {
                let all = || {
                    // Backups are left out, so that `delete all` does not take them with what they are of.
                    Kind::ALL
                        .into_iter()
                        .filter(|kind| {
                            !kind.rule().host_wide && ![Kind::Event, Kind::Backup].contains(kind)
                        })
                        .map(Kind::name)
                };
                let kinds = kinds
                    .split(',')
                    .flat_map(|kind| if kind == "all" { all().collect() } else { vec![kind] });
                let names: Vec<_> = if names.is_empty() {
                    vec![""]
                } else {
                    names.iter().map(String::as_str).collect()
                };
                kinds
                    .flat_map(|kind| names.clone().into_iter().map(move |name| (kind, name)))
                    .collect()
            }
        };
        if (self.all_namespaces || self.selector.is_some())
            && named.iter().any(|(_, name)| !name.is_empty())
        {
            return Err(CliError::Usage("a name cannot go with -l or -A"));
        }
        let selection = |(kind, name): (&str, &str)| {
            let kind = Kind::find(kind)?;
            let namespace =
                if self.all_namespaces || kind.rule().host_wide { "" } else { namespace }.into();
            let label_selector = self.selector.clone().unwrap_or_default();
            Ok(Selection {
                kind: kind.to_string(),
                namespace,
                label_selector,
                name: name.into(),
                ..Selection::default()
            })
        };
        named.into_iter().map(selection).collect()
    }

    /// Fetches the objects. It is an error if one that is named does not exist.
    pub async fn fetch(&self, api: &mut Api, namespace: &str) -> Result<Vec<Object>, CliError> {
        let mut found = Vec::new();
        for selection in self.selections(namespace)? {
            if selection.name.is_empty() {
                found.extend(list_all(api, &selection).await?.0);
            } else {
                let Selection { kind, namespace, name, .. } = selection;
                found.extend(objects([api
                    .get(Reference { kind, namespace, name })
                    .await?
                    .get_ref()]));
            }
        }
        Ok(found)
    }
}
