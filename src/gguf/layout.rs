//! What llama.cpp must know of a model: its sizes, and the name and the form of each weight.

use super::file::{Metadata, Value};
use super::types::Sensitivity;
use candle_core::{Result, Tensor};

pub struct Layout {
    /// llama.cpp's name for the architecture.
    architecture: &'static str,
    pub metadata: Metadata,
    pub vocabulary: usize,
    pub tensors: Vec<Entry>,
}

/// One tensor of the file.
pub struct Entry {
    pub name: String,
    pub source: Source,
    pub sensitivity: Sensitivity,
}

pub enum Source {
    /// The model's weight of this name, after a change.
    Weight(String, Change),
    /// Values that follow from the config.
    Constant(Vec<f32>),
}

/// How llama.cpp's tensor differs from the model's weight.
#[derive(Clone, Copy)]
pub struct Change {
    /// The number of heads whose two halves are interleaved, if the rows' order changes.
    pub interleaved_heads: Option<usize>,
    /// Each value is first raised by `offset`, and then multiplied by `factor`.
    pub offset: f64,
    pub factor: f64,
}

impl Change {
    pub const NONE: Self = Self {
        interleaved_heads: None,
        offset: 0.0,
        factor: 1.0,
    };

    pub fn apply(self, mut weight: Tensor) -> Result<Tensor> {
        if let Some(heads) = self.interleaved_heads {
            let pairs = weight.dim(0)? / heads / 2;
            let halves = weight.reshape((heads, 2, pairs, ()))?;
            weight = halves.transpose(1, 2)?.reshape(weight.shape())?;
        }
        if self.offset != 0.0 || self.factor != 1.0 {
            weight = weight.affine(self.factor, self.offset * self.factor)?;
        }
        Ok(weight)
    }
}

impl Layout {
    pub fn new(architecture: &'static str, vocabulary: usize) -> Self {
        let mut metadata = Metadata::default();
        metadata.add("general.architecture", architecture);
        Self {
            architecture,
            metadata,
            vocabulary,
            tensors: Vec::new(),
        }
    }

    /// Adds one of the architecture's settings.
    pub fn set(&mut self, key: &str, value: impl Value) {
        self.metadata
            .add(&format!("{}.{key}", self.architecture), value);
    }

    /// Adds the weight of the model's layer `ours` as that of `theirs`, and its bias if it has one.
    pub fn add_layer(
        &mut self,
        theirs: &str,
        ours: &str,
        has_bias: bool,
        change: Change,
        sensitivity: Sensitivity,
    ) {
        let parts: &[&str] = if has_bias {
            &["weight", "bias"]
        } else {
            &["weight"]
        };
        for part in parts {
            self.tensors.push(Entry {
                name: format!("{theirs}.{part}"),
                source: Source::Weight(format!("{ours}.{part}"), change),
                sensitivity,
            });
        }
    }
}

/// llama.cpp's mixtures give more bits to the values and to the MLP's output in the first and the
/// last eighth of the blocks, and in every third block between those.
pub fn sensitivity_in_block(block: usize, blocks: usize) -> Sensitivity {
    let eighth = blocks / 8;
    if block < eighth || block >= 7 * blocks / 8 || (block - eighth) % 3 == 2 {
        Sensitivity::High
    } else {
        Sensitivity::Usual
    }
}
