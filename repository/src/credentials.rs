//! Reading S3 credentials, from a file like `~/.aws/credentials` or from one of environment variables.

use std::collections::BTreeMap;

use crate::error::{RepositoryError, Result};

/// An access key. It is not `Debug`, so that it cannot be printed by accident.
pub struct Credentials {
    pub key_id: String,
    pub secret: String,
    pub token: Option<String>,
}

impl Credentials {
    /// Takes the profile `default`, or else the only one. No error quotes the file.
    pub fn parse(text: &str) -> Result<Self> {
        let mut profiles = BTreeMap::<&str, BTreeMap<String, String>>::new();
        let mut profile = "default";
        for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                profile = name.trim();
            } else if let Some((name, value)) = line.split_once('=')
                && !line.starts_with(['#', ';'])
            {
                let name = name.trim_start_matches("export ").trim().to_lowercase();
                let value = value.split(" #").next().unwrap_or(value).trim();
                let value = value.trim_matches(['"', '\'']).into();
                profiles.entry(profile).or_default().insert(name, value);
            }
        }
        let mut fields = match profiles.remove("default") {
            Some(fields) => fields,
            None if profiles.len() > 1 => {
                return Err(RepositoryError::Credentials("has several profiles, and no default"));
            }
            None => profiles.into_values().next().unwrap_or_default(),
        };
        // The values go into HTTP headers.
        if !fields.values().all(|value| value.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(RepositoryError::Credentials("has a value that is not plain ASCII"));
        }
        let mut take = |name: &str| fields.remove(name).filter(|value| !value.is_empty());
        let lacks = RepositoryError::Credentials;
        Ok(Self {
            key_id: take("aws_access_key_id").ok_or(lacks("has no aws_access_key_id"))?,
            secret: take("aws_secret_access_key").ok_or(lacks("has no aws_secret_access_key"))?,
            token: take("aws_session_token"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_key_however_it_was_saved() {
        for text in [
            "[default]\naws_access_key_id = id\naws_secret_access_key = se/cr+et=\n",
            "\u{feff}[backup]\r\n; a note\r\naws_access_key_id=id\r\naws_secret_access_key=se/cr+et=",
            "export AWS_ACCESS_KEY_ID=\"id\"\nexport AWS_SECRET_ACCESS_KEY='se/cr+et=' # new\n",
            "[old]\naws_access_key_id=x\n[default]\naws_access_key_id=id\naws_secret_access_key=se/cr+et=",
        ] {
            let Credentials { key_id, secret, token } = Credentials::parse(text).unwrap();
            assert_eq!((&*key_id, &*secret, token), ("id", "se/cr+et=", None), "{text}");
        }
    }

    #[test]
    fn an_error_names_the_cause_and_quotes_nothing() {
        for (text, cause) in [
            ("hunter2", "has no aws_access_key_id"),
            ("aws_access_key_id=hunter2", "has no aws_secret_access_key"),
            ("[a]\nx=hunter2\n[b]\nx=hunter2", "several profiles"),
            ("aws_access_key_id=“hunter2”", "not plain ASCII"),
        ] {
            let message = Credentials::parse(text).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
