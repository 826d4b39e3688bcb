//! The plan of a load, drawn up and checked before anything changes.

use super::{History, full_name};
use candle_core::{DType, Result, Tensor};
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::str::FromStr;

/// A saved tensor's dtype and shape.
#[derive(Clone, PartialEq)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Layout {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.dims().into() }
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.dtype.as_str(), self.shape)
    }
}

#[derive(Default)]
pub struct Restorer<'a> {
    /// The part that is being restored.
    pub part: String,
    /// The file's checksum.
    pub identity: String,
    /// What the file has that no part has asked for yet.
    pub tensors: BTreeMap<String, Layout>,
    pub values: BTreeMap<String, String>,

    /// What a part asked for that the file lacks.
    pub missing: Vec<String>,
    /// What the file has in a form that does not fit.
    pub conflicts: Vec<String>,
    /// The file's tensors, and the contiguous ones that they are to overwrite.
    pub fills: Vec<(String, Tensor)>,
    /// For those of which only a shard is wanted, its first element.
    pub starts: BTreeMap<String, usize>,
    /// The parameters whose masters are planned for, by address.
    pub masters: HashSet<usize>,
    /// What to do after the fills.
    pub commits: Vec<Box<dyn FnOnce() -> Result<()> + 'a>>,
}

impl<'a> Restorer<'a> {
    pub fn layout(&self, key: &str) -> Option<Layout> {
        self.tensors.get(&full_name(&self.part, key)).cloned()
    }

    /// Takes a tensor as expected, and does not read it.
    pub fn pass_over(&mut self, key: &str) {
        self.tensors.remove(&full_name(&self.part, key));
    }

    /// Plans to overwrite `target`. Returns whether the file has a tensor that fits it.
    pub fn fill(&mut self, key: &str, target: &Tensor) -> Result<bool> {
        self.fill_from(key, Layout::of(target), target)
    }

    /// [`fill`](Self::fill) with the `elements` of a tensor that is shaped like `whole`.
    pub fn fill_shard(
        &mut self,
        key: &str,
        whole: &Tensor,
        elements: &Range<usize>,
        target: &Tensor,
    ) -> Result<bool> {
        if elements.len() == whole.elem_count() {
            return self.fill(key, target);
        }
        self.starts.insert(full_name(&self.part, key), elements.start);
        self.fill_from(key, Layout { dtype: target.dtype(), ..Layout::of(whole) }, target)
    }

    fn fill_from(&mut self, key: &str, wanted: Layout, target: &Tensor) -> Result<bool> {
        crate::kernels::check_device(target.device())?;
        let name = full_name(&self.part, key);
        match self.tensors.remove(&name) {
            None => self.missing.push(name),
            Some(saved) if saved != wanted => {
                self.conflict(key, format!("is {saved} there but {wanted} here"))
            }
            Some(_) if !target.is_contiguous() => self.conflict(key, "is not contiguous here"),
            Some(_) => {
                self.fills.push((name, target.detach()));
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn value<T: FromStr>(&mut self, key: &str) -> Option<T> {
        let kind = format!("a value of type {}", std::any::type_name::<T>());
        self.parsed(key, &kind, |text| text.parse().ok())
    }

    pub fn numbers<const N: usize>(&mut self, key: &str) -> Option<[f64; N]> {
        self.parsed(key, &format!("{N} numbers"), |text| {
            text.split(' ').map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>()?.try_into().ok()
        })
    }

    fn parsed<T>(&mut self, key: &str, kind: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let name = full_name(&self.part, key);
        let Some(text) = self.values.remove(&name) else {
            self.missing.push(name);
            return None;
        };
        let value = parse(&text);
        if value.is_none() {
            let start: String = text.chars().take(80).collect();
            self.conflict(key, format!("is {start:?} there, which is not {kind}"));
        }
        value
    }

    /// Passes on a saved value that was checked, and makes a conflict of one that failed.
    pub fn checked<T>(&mut self, key: &str, value: Result<T>) -> Option<T> {
        value.map_err(|error| self.conflict(key, format!("is not valid: {error}"))).ok()
    }

    /// `problem` follows the name, as in "is 3 there but 4 here".
    pub fn conflict(&mut self, key: &str, problem: impl std::fmt::Display) {
        self.conflicts.push(format!("{:?} {problem}", full_name(&self.part, key)));
    }

    pub fn note_in(&mut self, history: &'a mut History) {
        let loaded = Some(self.identity.clone());
        self.assign(move || *history = History { loaded, steps: 0 });
    }

    pub fn then(&mut self, commit: impl FnOnce() -> Result<()> + 'a) {
        self.commits.push(Box::new(commit));
    }

    /// [`then`](Self::then) for what cannot fail.
    pub fn assign(&mut self, commit: impl FnOnce() + 'a) {
        self.then(|| {
            commit();
            Ok(())
        });
    }
}
