//! Label selectors, as kubectl takes them.

use std::collections::BTreeMap;

use crate::rules::{is_label_key, is_label_value};
use crate::{Invalid, quoted};

const MAX_BYTES: usize = 1024;

struct Term {
    key: String,
    /// None if the term asks only whether the label exists.
    values: Option<Vec<String>>,
    negated: bool,
}

/// A parsed label selector. An object matches if it meets every term.
pub struct Selector(Vec<Term>);

impl Selector {
    pub fn parse(typed: &str) -> Result<Self, Invalid> {
        if typed.len() > MAX_BYTES {
            return Err(Invalid::new(
                "labelSelector",
                format!("can have at most {MAX_BYTES} bytes"),
            ));
        }
        let mut in_list = false;
        let ends_term = |c| {
            in_list = c == '(' || (in_list && c != ')');
            c == ',' && !in_list
        };
        let terms = typed.split(ends_term).map(str::trim).filter(|_| !typed.trim().is_empty()).map(
            |term| {
                Term::parse(term).ok_or_else(|| {
                    Invalid::new(
                        "labelSelector",
                        format!("{} is not a term such as key=value", quoted(term)),
                    )
                })
            },
        );
        terms.collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|term| {
            let found = labels.get(&term.key).is_some_and(|value| {
                term.values.as_ref().is_none_or(|values| values.contains(value))
            });
            found != term.negated
        })
    }
}

impl Term {
    fn parse(typed: &str) -> Option<Self> {
        let operators =
            [("!=", true), ("==", false), ("=", false), (" notin ", true), (" in ", false)];
        let term = match operators
            .iter()
            .find_map(|&(operator, negated)| Some((typed.split_once(operator)?, operator, negated)))
        {
            Some(((key, value), operator, negated)) => {
                let list = if operator.ends_with('=') {
                    value
                } else {
                    value.trim().strip_prefix('(')?.strip_suffix(')')?
                };
                Self {
                    key: key.trim().into(),
                    values: Some(list.split(',').map(|value| value.trim().into()).collect()),
                    negated,
                }
            }
            None => Self {
                key: typed.strip_prefix('!').unwrap_or(typed).into(),
                values: None,
                negated: typed.starts_with('!'),
            },
        };
        (is_label_key(&term.key) && term.values.iter().flatten().all(|value| is_label_value(value)))
            .then_some(term)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_selects_as_in_kubernetes() {
        let labels = BTreeMap::from(
            [("app", "db"), ("tier", "1")].map(|(key, value)| (key.into(), value.into())),
        );
        let matches = |typed| Selector::parse(typed).unwrap().matches(&labels);
        assert!(
            [
                "",
                "app=db",
                "app == db,tier",
                "zone!=a",
                "!zone",
                "app in (web, db),tier notin (2,3)"
            ]
            .into_iter()
            .all(matches)
        );
        assert!(
            !["app=web", "app!=db", "zone", "!app", "app=db,tier in (2)", "app notin (db)"]
                .into_iter()
                .any(matches)
        );
        assert!(
            ["=", "app=a b", "app in db", "a,,b"]
                .iter()
                .all(|typed| Selector::parse(typed).is_err())
        );
    }
}
