//! Lays an export out as the pretrained model that the weights came from.

use super::weights::Weights;
use super::{Entry, Export, Source};
use crate::checkpoint::import::catalog::Catalog;
use crate::checkpoint::import::stored::{FileTensor, Stored, exact_dtype};
use crate::checkpoint::{Import, stored_dtype};
use crate::state::Layout;
use candle_core::{DType, Result, bail};
use std::path::PathBuf;

/// A pretrained model, with the import that reads it.
pub struct Original<'a> {
    pub path: PathBuf,
    pub import: Import<'a>,
}

impl Export<'_> {
    /// The model's weights under the `original`'s names and in its layout, and then the tensors that
    /// its import leaves out.
    pub(super) fn entries_like(
        &self,
        original: &Original,
        weights: &Weights,
    ) -> Result<Vec<Entry>> {
        let catalog = Catalog::open(&original.path, &original.import)?;
        let usual_dtype = stored_dtype(&original.path)?;
        let mut entries = Vec::new();
        for name in weights.names() {
            let sources = catalog.sources_of(name);
            if sources.is_empty() {
                entries.push(self.entry(name.clone(), name, false, weights)?);
            }
            for source in sources {
                let stored_name = source.name().clone();
                let mut entry = match &source.stored {
                    Stored::Whole(_) | Stored::Pieces { .. } => {
                        self.entry(stored_name, name, source.transposed, weights)?
                    }
                    // The stack is written as the family's unquantized files have it.
                    Stored::Mxfp4 { .. } => {
                        let stack_name = stored_name.trim_end_matches("_blocks").to_owned();
                        self.entry(
                            stack_name,
                            name,
                            original.import.is_transposed(name),
                            weights,
                        )?
                    }
                };
                let is_kept_wide = exact_dtype(source.stored.dtype()) == Some(DType::F32)
                    && usual_dtype != DType::F32
                    && self.dtype != DType::F64;
                if is_kept_wide {
                    entry.layout.dtype = DType::F32;
                }
                match &source.stored {
                    Stored::Pieces { pieces, .. } => {
                        entries.extend(in_pieces(&entry, name, pieces)?)
                    }
                    Stored::Whole(_) | Stored::Mxfp4 { .. } => entries.push(entry),
                }
            }
        }
        for tensor in catalog.dropped() {
            entries.push(copy_of(tensor)?);
        }
        Ok(entries)
    }
}

/// The entries into which the file cuts the `stack` of the model's weight `name`.
fn in_pieces(stack: &Entry, name: &str, pieces: &[FileTensor]) -> Result<Vec<Entry>> {
    let shape = &pieces[0].info().shape;
    let elements: usize = stack.layout.shape.iter().product();
    if elements != pieces.len() * shape[0] * shape[1] {
        bail!(
            "Export::like: {name:?} has shape {:?}, and the original has {} matrices of shape \
             {shape:?} for it; give the model that it was imported from",
            stack.layout.shape,
            pieces.len()
        );
    }
    let mut entries = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        entries.push(Entry {
            name_in_file: piece.name.clone(),
            source: Source::Piece {
                name: name.into(),
                index,
            },
            layout: Layout {
                dtype: stack.layout.dtype,
                shape: shape.clone(),
            },
        });
    }
    Ok(entries)
}

fn copy_of(tensor: &FileTensor) -> Result<Entry> {
    let info = tensor.info();
    let Some(dtype) = exact_dtype(info.dtype) else {
        bail!(
            "Export::like: the original's {:?} is {}, which cannot be copied; export without `like`",
            tensor.name,
            info.dtype
        );
    };
    Ok(Entry {
        name_in_file: tensor.name.clone(),
        source: Source::Copy(tensor.clone()),
        layout: Layout {
            dtype,
            shape: info.shape.clone(),
        },
    })
}
