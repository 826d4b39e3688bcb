//! The values that a resumed run must share with the saved one.

use candle_core::{Error, Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// An error lists at most this many differences.
const MAX_LISTED: usize = 5;

/// Settings of a model and samples of its data, which a resumed run must share with the saved one.
/// Each entry has a name, so that a refusal can say what differs.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Fingerprint {
    settings: BTreeMap<String, String>,
    samples: BTreeMap<String, Vec<Option<u32>>>,
}

impl Fingerprint {
    /// Adds a value, such as a field of the model's config.
    pub fn add_setting(&mut self, name: impl ToString, value: impl ToString) {
        self.settings.insert(name.to_string(), value.to_string());
    }

    /// Adds a setting that is too long to show.
    pub fn add_checksum(&mut self, name: &str, bytes: &[u8]) {
        self.add_setting(name, format!("CRC {:08x}", crc32fast::hash(bytes)));
    }

    /// Adds the checksums of some parts of a file. Give `None` for a damaged part: it is not
    /// compared, so that it can be repaired.
    pub fn add_samples(&mut self, name: String, checksums: Vec<Option<u32>>) {
        self.samples.insert(name, checksums);
    }

    /// Adds all entries of another fingerprint.
    pub fn extend(&mut self, other: Self) {
        self.settings.extend(other.settings);
        self.samples.extend(other.samples);
    }

    /// The text that a checkpoint holds.
    pub(crate) fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(Error::wrap)
    }

    /// Fails if this run differs from the one whose checkpoint holds `saved_json`.
    /// `setting` names the checkpoint's folder in the error.
    pub(crate) fn check_against(&self, saved_json: &str, setting: &str) -> Result<()> {
        let saved: Self = match serde_json::from_str(saved_json) {
            Ok(saved) => saved,
            Err(cause) => bail!("the checkpoint's fingerprint is not readable: {cause}"),
        };
        let mut differences = self.differences_from(&saved);
        if differences.is_empty() {
            return Ok(());
        }
        let unlisted = differences.len().saturating_sub(MAX_LISTED);
        if unlisted > 0 {
            differences.truncate(MAX_LISTED);
            differences.push(format!("{unlisted} more differ"));
        }
        bail!(
            "a setting, the model or the data has changed since the checkpoint: {}. Restore what the saved \
             run had, or give another {setting}",
            differences.join("; ")
        )
    }

    fn differences_from(&self, saved: &Self) -> Vec<String> {
        let mut differences = Vec::new();
        let names: BTreeSet<&String> = saved.settings.keys().chain(self.settings.keys()).collect();
        for name in names {
            let old = saved.settings.get(name).map_or("absent", String::as_str);
            let new = self.settings.get(name).map_or("absent", String::as_str);
            if old != new {
                differences.push(format!("{name} was {old}, and is now {new}"));
            }
        }

        for (name, new_checksums) in &self.samples {
            let Some(old_checksums) = saved.samples.get(name) else {
                continue;
            };
            let pairs = old_checksums.iter().zip(new_checksums);
            let changed = pairs
                .filter(|(old, new)| old.is_some() && new.is_some() && old != new)
                .count();
            let parts = new_checksums.len();
            if changed > 0 && parts == 1 {
                differences.push(format!("{name} differs"));
            } else if changed > 0 {
                differences.push(format!(
                    "{name} differs in {changed} of {parts} sampled parts"
                ));
            }
        }
        differences
    }
}
