//! Says which rows are bad or have lost something.

use std::fmt::Write;
use std::path::{Path, PathBuf};

/// Past these counts, a message gives only how many more there are.
const MAX_CAUSES: usize = 20;
const MAX_RANGES: usize = 1000;

/// Some rows of the data's files, in their order.
#[derive(Clone, Debug, Default)]
pub struct RowList {
    /// Each file, with the numbers of its rows.
    files: Vec<(PathBuf, Vec<usize>)>,
}

impl RowList {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.numbers().count()
    }

    /// Whether it has no row.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Each row's number: the line on which it starts, or its place in an array or a Parquet file.
    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        self.files.iter().flat_map(|(_, numbers)| numbers).copied()
    }

    pub(super) fn push(&mut self, file: &Path, number: usize) {
        match self.files.last_mut() {
            Some((last, numbers)) if last == file => numbers.push(number),
            _ => self.files.push((file.into(), vec![number])),
        }
    }
}

/// It writes such as "rows 3, 7-9 of chats.jsonl". A precision limits how many ranges it lists.
impl std::fmt::Display for RowList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut ranges_left = f.precision().unwrap_or(MAX_RANGES);
        let mut unlisted = self.len();
        let mut parts = Vec::new();
        for (file, numbers) in &self.files {
            let mut ranges = Vec::new();
            for run in numbers.chunk_by(|a, b| a + 1 == *b).take(ranges_left) {
                ranges.push(match run {
                    [first, .., last] => format!("{first}-{last}"),
                    _ => run[0].to_string(),
                });
                unlisted -= run.len();
            }
            ranges_left -= ranges.len();
            if !ranges.is_empty() {
                let noun = if numbers.len() == 1 { "row" } else { "rows" };
                parts.push(format!(
                    "{noun} {} of {}",
                    ranges.join(", "),
                    file.display()
                ));
            }
        }
        if unlisted > 0 {
            parts.push(format!("and {unlisted} more"));
        }
        f.write_str(&parts.join(", "))
    }
}

/// The rows that cannot be learned from, by their cause.
#[derive(Clone, Debug, Default)]
pub struct BadRows {
    causes: Vec<(String, RowList)>,
    /// The rows with further causes.
    others: RowList,
}

impl BadRows {
    /// The number of rows.
    pub fn len(&self) -> usize {
        let listed: usize = self.causes.iter().map(|(_, rows)| rows.len()).sum();
        listed + self.others.len()
    }

    /// Whether it has no row.
    pub fn is_empty(&self) -> bool {
        self.causes.is_empty()
    }

    pub(super) fn push(&mut self, file: &Path, number: usize, cause: String) {
        let known = self.causes.iter().position(|(known, _)| *known == cause);
        let rows = match known {
            Some(index) => &mut self.causes[index].1,
            None if self.causes.len() == MAX_CAUSES => &mut self.others,
            None => {
                self.causes.push((cause, RowList::default()));
                let last = self.causes.len() - 1;
                &mut self.causes[last].1
            }
        };
        rows.push(file, number);
    }
}

/// It writes an indented line for each cause, after a line break.
impl std::fmt::Display for BadRows {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (cause, rows) in &self.causes {
            write!(f, "\n  {rows}: ")?;
            // A cause may quote the data, whose control characters a terminal would obey.
            for character in cause.chars() {
                f.write_char(if character.is_control() {
                    ' '
                } else {
                    character
                })?;
            }
        }
        if !self.others.is_empty() {
            write!(f, "\n  {}: other causes", self.others)?;
        }
        Ok(())
    }
}
