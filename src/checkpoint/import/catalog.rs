//! The tensors of a pretrained model under the model's own names, and how they compare with it.

use super::experts::ExpertTensors;
use super::source::Source;
use super::stored::{FileTensor, Stored};
use super::{Import, index, quantized};
use crate::checkpoint::Tie;
use crate::checkpoint::error::LoadReport;
use crate::param::Parameter;
use candle_core::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The options that an error suggests for names that only one side has.
const OPTIONS: &str = "`rename` or `partial`";

pub struct Catalog {
    path: PathBuf,
    partial: bool,
    ties: Vec<Tie>,
    /// The tensors by their canonical name in the model. Several are tied, and must be equal.
    sources: BTreeMap<String, Vec<Source>>,
    /// The tensors that `rename` leaves out, by their names in the file.
    dropped: BTreeMap<String, FileTensor>,
}

impl Catalog {
    /// Opens the files at `path`, verifies their checksums, and applies the options of `import`.
    pub fn open(path: &Path, import: &Import) -> Result<Self> {
        let mut catalog = Self {
            path: path.into(),
            partial: import.partial,
            ties: import.ties.clone(),
            sources: BTreeMap::new(),
            dropped: BTreeMap::new(),
        };
        let mut experts = ExpertTensors::default();
        for file in index::open(path)? {
            file.verify()?;
            let file = Arc::new(file);
            for name in file.tensors().keys() {
                let tensor = FileTensor {
                    file: file.clone(),
                    name: name.clone(),
                };
                let renamed = match &import.rename {
                    Some(rename) => rename(name),
                    None => Some(name.clone()),
                };
                let Some(renamed) = renamed else {
                    catalog.dropped.insert(name.clone(), tensor);
                    continue;
                };
                let whole = if import.stack_experts {
                    experts.take(&renamed, tensor)
                } else {
                    Some(tensor)
                };
                if let Some(tensor) = whole {
                    catalog.add(import, &renamed, Stored::Whole(tensor));
                }
            }
        }
        match experts.into_stacks() {
            Ok(stacks) => {
                for (name, stored) in stacks {
                    catalog.add(import, &name, stored);
                }
            }
            Err(conflict) => catalog.refuse(conflict)?,
        }
        Ok(catalog)
    }

    fn add(&mut self, import: &Import, name: &str, stored: Stored) {
        let canonical = self.canonical_name(name).to_owned();
        // A stack that is stored in parts has each matrix as `[out, in]`, as the model does.
        let is_whole = matches!(stored, Stored::Whole(_));
        let source = Source {
            stored,
            transposed: is_whole && import.is_transposed(name),
            min_rows: import.grown.get(&canonical).copied().unwrap_or(0),
        };
        self.sources.entry(canonical).or_default().push(source);
    }

    fn refuse(&self, conflict: String) -> Result<()> {
        LoadReport::default().check(&self.path, &[conflict], self.partial, OPTIONS)?;
        Ok(())
    }

    /// The tensors that `rename` leaves out.
    pub fn dropped(&self) -> impl Iterator<Item = &FileTensor> {
        self.dropped.values()
    }

    /// All that the files have for the model's weight `name`. Several sources are tied.
    pub fn sources_of(&self, name: &str) -> &[Source] {
        let sources = self.sources.get(self.canonical_name(name));
        sources.map_or(&[], Vec::as_slice)
    }

    /// The name that stands for all names that are tied with `name`.
    fn canonical_name<'a>(&'a self, mut name: &'a str) -> &'a str {
        // The loop is bounded, since ties may form a ring.
        for _ in 0..self.ties.len() {
            match self.ties.iter().find(|tie| tie.alias == name) {
                Some(tie) => name = &tie.name,
                None => break,
            }
        }
        name
    }

    pub fn is_tied(&self, name: &str) -> bool {
        let mut ties = self.ties.iter();
        ties.any(|tie| tie.alias == name || tie.name == name)
    }

    /// The tensor that the model's weight `name` is loaded from, if the file has one.
    pub fn source_of(&self, name: &str) -> Option<&Source> {
        self.sources_of(name).first()
    }

    /// Why the file's tensor cannot be loaded into `parameter`. `None` if it can, or is absent.
    fn conflict(&self, parameter: &Parameter) -> Result<Option<String>> {
        match self.sources_of(&parameter.name).split_first() {
            Some((source, twins)) => source.conflict(twins, &parameter.full_layout()),
            None => Ok(None),
        }
    }

    /// Refuses the file if its tensor does not fit `parameter`.
    pub fn check_one(&self, parameter: &Parameter) -> Result<()> {
        if let Some(conflict) = self.conflict(parameter)? {
            self.refuse(conflict)?;
        }
        Ok(())
    }

    /// Refuses the file unless it fits the model that has `parameters`. Those that pass
    /// `is_checked` are not compared again, since that may read a whole tensor.
    pub fn check_all(
        &self,
        parameters: &[Arc<Parameter>],
        is_checked: impl Fn(&Parameter) -> bool,
    ) -> Result<LoadReport> {
        let mut report = LoadReport::default();
        let mut unused: BTreeSet<String> = self.sources.keys().cloned().collect();
        for parameter in parameters {
            unused.remove(self.canonical_name(&parameter.name));
            if self.source_of(&parameter.name).is_none() {
                report.missing.push(parameter.name.clone());
            }
        }
        for source in unused.iter().flat_map(|name| &self.sources[name]) {
            report.unexpected.push(source.name().clone());
        }

        let mut unused_in_file = BTreeSet::from_iter(self.dropped.keys().cloned());
        unused_in_file.extend(report.unexpected.iter().cloned());
        let mut conflicts = Vec::new();
        for parameter in parameters {
            let name = &parameter.name;
            if let Some(companion) = self.unused_companion(name, &unused, &unused_in_file) {
                conflicts.push(format!(
                    "{name:?} is quantized there, as {companion:?} shows; use the model's \
                     unquantized release, or dequantize it with transformers first"
                ));
            } else if !is_checked(parameter) {
                conflicts.extend(self.conflict(parameter)?);
            }
        }
        report.check(&self.path, &conflicts, self.partial, OPTIONS)
    }

    /// A scale or the codes of the weight `name`, which the model does not take and so cannot
    /// apply. `unused` has names in the model's terms, and `unused_in_file` in the file's.
    fn unused_companion<'a>(
        &self,
        name: &str,
        unused: &'a BTreeSet<String>,
        unused_in_file: &'a BTreeSet<String>,
    ) -> Option<&'a String> {
        let name = self.canonical_name(name);
        match self.source_of(name) {
            // Without its scale an 8-bit float is wrong, even if `rename` has left the scale out.
            Some(source) if source.is_8_bit_float() => {
                quantized::find_companion(source.name(), true, unused_in_file)
                    .or_else(|| quantized::find_companion(name, true, unused))
            }
            // A wider float called `logit` may well have an unrelated `logit_scale` beside it.
            Some(_) if !name.ends_with("weight") => None,
            _ => quantized::find_companion(name, false, unused),
        }
    }
}
