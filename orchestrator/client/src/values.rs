//! Parsers and formats for the values that several commands take or show.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantArray;

/// Accepts the given names, and lists them in the help.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: impl Into<Vec<(&'static str, T)>>,
) -> impl TypedValueParser<Value = T> {
    let choices = choices.into();
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).try_map(move |typed| {
        choices.iter().find(|(name, _)| *name == typed).map(|&(_, value)| value).ok_or("unknown")
    })
}

/// Accepts the name of any variant of `T`.
pub fn variant<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantArray + Copy + Into<&'static str> + Send + Sync,
{
    one_of(T::VARIANTS.iter().map(|&variant| (variant.into(), variant)).collect::<Vec<_>>())
}

/// Accepts a duration such as `25ms` that lies in `range`.
pub fn duration_within(
    range: RangeInclusive<Duration>,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |typed| {
        let duration = bulkhead_proto::duration::parse(typed)?;
        let [least, most] =
            [range.start(), range.end()].map(|&limit| humantime::format_duration(limit));
        if range.contains(&duration) {
            Ok(duration)
        } else {
            Err(format!("must be from {least} to {most}"))
        }
    }
}

/// Shows microseconds as milliseconds, or a dash for none.
pub fn millis(micros: Option<u64>) -> String {
    micros.map_or("-".into(), |micros| format!("{:.2} ms", micros as f64 / 1000.0))
}
