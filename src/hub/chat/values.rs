//! Reads and changes the objects of a chat.
//!
//! The values are minijinja's, which keep the order of an object's keys. A template may write an
//! object out, and then that order decides the tokens.

use candle_core::{Error, Result, bail};
use minijinja::Value;
use minijinja::value::ValueKind;

/// An absent field gives Jinja's undefined value.
pub fn field(object: &Value, key: &str) -> Value {
    object.get_attr(key).unwrap_or_default()
}

/// The field, unless it is absent or null.
pub fn present(object: &Value, key: &str) -> Option<Value> {
    Some(field(object, key)).filter(|value| !value.is_undefined() && !value.is_none())
}

/// The keys and values of an object. Any other value has none.
pub fn entries(object: &Value) -> Vec<(Value, Value)> {
    if object.kind() != ValueKind::Map {
        return Vec::new();
    }
    let pairs = object.as_object().and_then(|map| map.try_iter_pairs());
    pairs.into_iter().flatten().collect()
}

/// The items of a list. Any other value has none.
pub fn items(list: &Value) -> Vec<Value> {
    if list.kind() != ValueKind::Seq {
        return Vec::new();
    }
    list.try_iter().into_iter().flatten().collect()
}

/// A copy of the object in which the field `key` holds `value`.
pub fn with_field(object: &Value, key: &str, value: impl Into<Value>) -> Value {
    let mut fields = entries(object);
    match fields.iter_mut().find(|(old, _)| old.as_str() == Some(key)) {
        Some((_, old)) => *old = value.into(),
        None => fields.push((key.into(), value.into())),
    }
    Value::from_pairs(fields)
}

/// A copy of the object without these fields.
pub fn without_fields(object: &Value, keys: &[&str]) -> Value {
    let mut fields = entries(object);
    fields.retain(|(key, _)| !keys.contains(&key.as_str().unwrap_or_default()));
    Value::from_pairs(fields)
}

/// A value of this `kind`, which may be written as a text of JSON, as it is in a table's cell.
pub fn parsed(value: Value, kind: ValueKind, what: &str) -> Result<Value> {
    let expected = if kind == ValueKind::Seq {
        "list"
    } else {
        "object"
    };
    let value = match value.as_str() {
        Some(text) => serde_json::from_str(text).map_err(|_| {
            Error::Msg(format!(
                "{what} is a text that is not JSON; write the {expected} as JSON, with double quotes"
            ))
        })?,
        None => value,
    };
    if value.kind() != kind {
        bail!(
            "{what} is of the type {}; it must be a JSON {expected}",
            value.kind()
        );
    }
    Ok(value)
}

/// The list or the object in a field, unless that is absent, null or an empty cell.
pub fn parsed_field(object: &Value, key: &str, kind: ValueKind) -> Result<Option<Value>> {
    match present(object, key).filter(Value::is_true) {
        Some(value) => Ok(Some(parsed(value, kind, &format!("`{key}`"))?)),
        None => Ok(None),
    }
}
