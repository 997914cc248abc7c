//! Building the part of a status that every kind has: its phase and its conditions.

use std::fmt::Display;

use bulkhead_proto::{CommonStatus, Condition, ConditionType, Object, timestamp};
use prost::encoding::{DecodeContext, decode_key, skip_field};

/// Why a condition does not hold: its reason, which is one word, and its message.
pub type Unmet = (&'static str, String);

pub fn common(
    object: &Object,
    phase: impl Display,
    conditions: &[(ConditionType, Result<(), Unmet>)],
) -> CommonStatus {
    let before = object.status::<CommonStatus>().conditions;
    let condition = |(name, state): &(ConditionType, Result<(), Unmet>)| {
        let status = if state.is_ok() { "True" } else { "False" };
        let unchanged = before.iter().find(|before| before.is(*name) && before.status == status);
        let (reason, message) = state.clone().err().unwrap_or_default();
        let last_transition_time =
            unchanged.map_or_else(timestamp, |before| before.last_transition_time.clone());
        Condition {
            r#type: name.to_string(),
            status: status.into(),
            reason: reason.into(),
            message,
            last_transition_time,
        }
    };
    CommonStatus {
        phase: phase.to_string(),
        conditions: conditions.iter().map(condition).collect(),
        observed_generation: object.meta().generation,
    }
}

/// The value of `status.progress` for work that has not ended.
pub fn percent(done: u64, total: u64) -> String {
    format!("{}%", (u128::from(done) * 100).checked_div(total.into()).unwrap_or(0).min(99))
}

/// An encoded status without the fields of [`CommonStatus`].
pub fn own_fields(mut status: &[u8]) -> Vec<u8> {
    const LAST_COMMON_FIELD: u32 = 3;
    let mut own = Vec::new();
    while let (field, Ok((number, wire_type))) = (status, decode_key(&mut status)) {
        if skip_field(wire_type, number, &mut status, DecodeContext::default()).is_ok()
            && number > LAST_COMMON_FIELD
        {
            own.extend(&field[..field.len() - status.len()]);
        }
    }
    own
}
