//! Typed values from an object in `config.json`, with errors that name the key.
//!
//! The family's defaults have been filled in for missing keys. A key that is null is Python's `None`:
//! the `optional_` methods return `None` for it, even where the family has a default.

use candle_core::{Error, Result};
use serde_json::{Map, Value};
use std::ops::RangeInclusive;

/// An error quotes no more than this many characters of a value.
const MAX_QUOTED: usize = 200;

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    json: &'a Value,
}

impl<'a> Settings<'a> {
    pub fn new(json: &'a Value) -> Self {
        Self { json }
    }

    /// The raw value, or `None` if the key is missing.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.json.get(key)
    }

    /// The raw value, which is null if the key is missing.
    pub fn value(&self, key: &str) -> &'a Value {
        &self.json[key]
    }

    /// An error that quotes the key and its value, and then gives the `fix`.
    pub fn error(&self, key: &str, fix: impl std::fmt::Display) -> Error {
        let text = self.value(key).to_string();
        let quoted: String = text.chars().take(MAX_QUOTED).collect();
        Error::Msg(format!("config.json has {key} {quoted}; {fix}"))
    }

    /// `read` returns `None` for a value that is not as `expected`, which completes "it must be".
    fn optional<T>(
        &self,
        key: &str,
        default: Option<T>,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.get(key) {
            None => Ok(default),
            Some(Value::Null) => Ok(None),
            Some(value) => match read(value) {
                Some(value) => Ok(Some(value)),
                None => Err(self.error(key, format!("it must be {expected}"))),
            },
        }
    }

    fn required<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.error(key, "it needs a value"))
    }

    /// A whole number in `range`, which may be written as a float, such as `1e3`.
    pub fn optional_integer(&self, key: &str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let min = *range.start();
        let max = *range.end();
        let expected = format!("a whole number from {min} to {max}, without quotes");
        self.optional(key, None, &expected, |value| {
            let number = value.as_f64()?;
            let is_valid = number.fract() == 0.0 && range.contains(&(number as i64));
            is_valid.then_some(number as i64)
        })
    }

    /// A whole number from 1 to `max`.
    pub fn optional_size(&self, key: &str, max: usize) -> Result<Option<usize>> {
        let size = self.optional_integer(key, 1..=max as i64)?;
        Ok(size.map(|size| size as usize))
    }

    pub fn size(&self, key: &str, max: usize) -> Result<usize> {
        let size = self.optional_size(key, max)?;
        self.required(key, size)
    }

    /// A whole number from 0 to `max`. Null is 0.
    pub fn count(&self, key: &str, max: usize) -> Result<usize> {
        let count = self.optional_integer(key, 0..=max as i64)?;
        Ok(count.unwrap_or(0) as usize)
    }

    /// A list whose items `read` takes. It returns `None` for one that is not as `expected`.
    pub fn optional_list<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.optional(key, None, &format!("a list of {expected}"), |value| {
            value.as_array()?.iter().map(&read).collect()
        })
    }

    pub fn optional_non_negative(&self, key: &str) -> Result<Option<f64>> {
        self.optional(key, None, "a number, 0 or more", |value| {
            value.as_f64().filter(|&number| number >= 0.0)
        })
    }

    pub fn optional_positive(&self, key: &str, default: Option<f64>) -> Result<Option<f64>> {
        self.optional(key, default, "a number above 0, up to 1e18", |value| {
            let number = value.as_f64()?;
            (1e-18..=1e18).contains(&number).then_some(number)
        })
    }

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = self.optional_positive(key, default)?;
        self.required(key, number)
    }

    /// Null is false, as `None` is in Python.
    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        let flag = self.optional(key, Some(default), "true or false", Value::as_bool)?;
        Ok(flag.unwrap_or(false))
    }

    /// The entry of `choices` whose name is the text under `key`.
    pub fn choice<T: Copy>(
        &self,
        key: &str,
        default: Option<T>,
        choices: &[(&str, T)],
    ) -> Result<T> {
        if let Some(value) = self.get(key) {
            for (name, choice) in choices {
                if value == name {
                    return Ok(*choice);
                }
            }
        } else if let Some(default) = default {
            return Ok(default);
        }
        let names: Vec<_> = choices.iter().map(|(name, _)| name).collect();
        Err(self.error(key, format!("it must be one of {names:?}")))
    }

    /// The entries of `value`, which is found under `key` or somewhere within it. Null has none.
    pub fn entries(&self, key: &str, value: &Value) -> Result<Map<String, Value>> {
        match value {
            Value::Null => Ok(Map::new()),
            Value::Object(entries) => Ok(entries.clone()),
            _ => Err(self.error(key, "it must be an object, or null")),
        }
    }

    /// Refuses a setting that is not supported, unless it is missing, null or `neutral`.
    pub fn refuse_unless(&self, key: &str, neutral: impl Into<Value>, fix: &str) -> Result<()> {
        let value = self.value(key);
        let neutral = neutral.into();
        // As JSON values, 1 and 1.0 differ.
        let is_same_number = value.is_number() && value.as_f64() == neutral.as_f64();
        if value.is_null() || *value == neutral || is_same_number {
            return Ok(());
        }
        Err(self.error(key, fix))
    }
}

/// The object `base` with the entries of the object `changes` put in.
pub fn overlay(mut base: Value, changes: &Value) -> Value {
    for (key, value) in changes.as_object().into_iter().flatten() {
        base[key] = value.clone();
    }
    base
}
