//! Reads flags from the YAML file that `--config` names, and writes a run's flags in that form.

use crate::common::text::decode;
use crate::trl_names;
use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use serde_json::Value;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

/// A larger file is no list of settings, and is refused before it is read whole.
const MAX_BYTES: u64 = 1 << 20;

/// These flags are about one call of the command, and so are not among a run's settings.
const NOT_SETTINGS: [&str; 4] = ["config", "help", "preview", "stop-after"];

/// The command line's words, followed by those of the flags that only its `--config` file gives.
pub fn with_config_file(command: &Command, mut words: Vec<OsString>) -> Result<Vec<OsString>> {
    // The command line alone may be incomplete, so its errors wait for the second parse.
    let Ok(matches) = command
        .clone()
        .ignore_errors(true)
        .try_get_matches_from(&words)
    else {
        return Ok(words);
    };
    let Some((subcommand, matches)) = chosen_subcommand(command, &matches) else {
        return Ok(words);
    };
    let Ok(Some(path)) = matches.try_get_one::<PathBuf>("config") else {
        return Ok(words);
    };
    let from_file = words_of_file(path, subcommand, matches)
        .with_context(|| format!("--config {} is not usable", path.display()))?;
    words.extend(from_file.into_iter().map(OsString::from));
    Ok(words)
}

fn chosen_subcommand<'a>(
    command: &'a Command,
    matches: &'a ArgMatches,
) -> Option<(&'a Command, &'a ArgMatches)> {
    let (name, matches) = matches.subcommand()?;
    Some((command.find_subcommand(name)?, matches))
}

fn words_of_file(path: &Path, subcommand: &Command, given: &ArgMatches) -> Result<Vec<String>> {
    let mut words = Vec::new();
    for (name, value) in read(path, subcommand)? {
        let flag = find_flag(subcommand, &name)?;
        if !is_overridden(subcommand, flag, given) {
            words.extend(words_of_setting(flag, &name, value)?);
        }
    }
    Ok(words)
}

/// The file's settings, under the names of their flags.
fn read(path: &Path, subcommand: &Command) -> Result<BTreeMap<String, Value>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is larger than 1 MiB; name a YAML file of settings"
    );
    let entries: BTreeMap<String, Value> = serde_saphyr::from_str(&decode(&bytes)?)
        .context("it must be YAML, with lines such as `steps: 100`")?;

    ensure!(
        !entries.is_empty(),
        "it has no settings; add lines such as `steps: 100`"
    );

    let mut settings = BTreeMap::new();
    for (name, value) in trl_names::translate(entries, subcommand.get_name())? {
        let name = name.replace('_', "-");
        if settings.insert(name.clone(), value).is_some() {
            bail!("two of its keys set --{name}; keep one");
        }
    }
    Ok(settings)
}

fn find_flag<'a>(subcommand: &'a Command, name: &str) -> Result<&'a Arg> {
    let flags = || {
        subcommand
            .get_arguments()
            .filter(|flag| flag.get_long() != Some("config"))
    };
    if let Some(flag) = flags().find(|flag| flag.get_long() == Some(name)) {
        return Ok(flag);
    }
    if let Some(trl_name) = trl_names::name_of(name) {
        bail!(
            "`{}` does not take --{name}, which TRL calls {trl_name}; remove that line",
            subcommand.get_name()
        );
    }
    let own_names = flags().filter_map(Arg::get_long).collect::<Vec<_>>();
    let known = own_names
        .iter()
        .copied()
        .chain(trl_names::names_for(&own_names));
    let distance = |known: &&str| strsim::damerau_levenshtein(&known.replace('_', "-"), name);
    bail!(
        "`{}` has no setting {name:?}; the nearest is {:?}",
        subcommand.get_name(),
        known.min_by_key(distance).unwrap_or_default()
    )
}

/// Whether the command line gives this flag, or one that takes its place.
fn is_overridden(subcommand: &Command, flag: &Arg, given: &ArgMatches) -> bool {
    let excludes =
        |first: &Arg, second: &Arg| subcommand.get_arg_conflicts_with(first).contains(&second);
    subcommand
        .get_arguments()
        .filter(|other| {
            given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine)
        })
        .any(|other| other == flag || excludes(flag, other) || excludes(other, flag))
}

/// Each value is joined to its flag by `=`, so that no value can be taken for a flag.
fn words_of_setting(flag: &Arg, name: &str, value: Value) -> Result<Vec<String>> {
    if !flag.get_action().takes_values() {
        return match value {
            Value::Bool(true) => Ok(vec![format!("--{name}")]),
            Value::Bool(false) | Value::Null => Ok(Vec::new()),
            other => bail!("{name} is {other}; it must be true or false"),
        };
    }
    let values = match value {
        Value::Null => Vec::new(),
        Value::Array(values) => values,
        single => vec![single],
    };
    let mut words = Vec::new();
    for value in values {
        let text = match value {
            Value::String(text) => text,
            // A whole float, such as 3.0 epochs, is written as an integer.
            Value::Number(number) if number.is_f64() => {
                number.as_f64().unwrap_or_default().to_string()
            }
            Value::Number(number) => number.to_string(),
            other => {
                bail!("{name} is {other}; it must be a number, or a text, which may need quotes")
            }
        };
        words.push(format!("--{name}={text}"));
    }
    Ok(words)
}

/// All flags that have a value, defaults included, as the text of a `--config` file.
pub fn to_yaml(command: &Command, matches: &ArgMatches) -> Result<String> {
    let Some((subcommand, matches)) = chosen_subcommand(command, matches) else {
        return Ok(String::new());
    };
    let mut settings = BTreeMap::new();
    for flag in subcommand.get_arguments() {
        let Some(name) = flag.get_long().filter(|name| !NOT_SETTINGS.contains(name)) else {
            continue;
        };
        let id = flag.get_id().as_str();
        if !flag.get_action().takes_values() {
            settings.insert(name, Value::Bool(matches.get_flag(id)));
        } else if let Some(texts) = matches.get_raw(id) {
            let mut values: Vec<Value> = texts
                .map(|text| to_value(&text.to_string_lossy()))
                .collect();
            let value = if values.len() == 1 {
                values.remove(0)
            } else {
                values.into()
            };
            settings.insert(name, value);
        }
    }
    Ok(serde_saphyr::to_string(&settings)?)
}

/// A text becomes a number only if reading it back gives the same text, since it may name a file.
fn to_value(text: &str) -> Value {
    if let Ok(number) = text.parse::<u64>()
        && number.to_string() == text
    {
        return number.into();
    }
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() && number.to_string() == text => number.into(),
        _ => text.into(),
    }
}
