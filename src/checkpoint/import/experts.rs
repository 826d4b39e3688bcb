//! Joins the tensors in which a file keeps a mixture's experts into the model's stacks.

use super::mxfp4;
use super::stored::{FileTensor, Stored};
use safetensors::Dtype;
use std::collections::BTreeMap;

/// A file's matrix for one expert, the stack that it goes into, and its place within the expert.
const MATRICES: [(&str, &str, usize); 3] = [
    ("gate_proj", "gate_up_proj", 0),
    ("up_proj", "gate_up_proj", 1),
    ("down_proj", "down_proj", 0),
];

/// The tensors that have been found for each stack, by the stack's name.
#[derive(Default)]
pub struct ExpertTensors {
    /// The matrices, by their expert and their place within it.
    pieces: BTreeMap<String, BTreeMap<[usize; 2], FileTensor>>,
    blocks: BTreeMap<String, FileTensor>,
    scales: BTreeMap<String, FileTensor>,
}

impl ExpertTensors {
    /// Keeps the `tensor` if `name`, its name after renaming, is that of a part of a stack. Otherwise
    /// it is given back.
    pub fn take(&mut self, name: &str, tensor: FileTensor) -> Option<FileTensor> {
        let Some((module, rest)) = name.rsplit_once("experts.") else {
            return Some(tensor);
        };
        let stack_name = |stack: &str| format!("{module}experts.{stack}");
        if let [expert, matrix, "weight"] = rest.split('.').collect::<Vec<_>>()[..]
            && let Ok(expert) = expert.parse()
            && let Some(&(_, stack, place)) = MATRICES.iter().find(|(name, ..)| *name == matrix)
        {
            let pieces = self.pieces.entry(stack_name(stack)).or_default();
            return pieces.insert([expert, place], tensor);
        }
        if let Some(stack) = rest.strip_suffix("_blocks") {
            return self.blocks.insert(stack_name(stack), tensor);
        }
        if let Some(stack) = rest.strip_suffix("_scales") {
            return self.scales.insert(stack_name(stack), tensor);
        }
        Some(tensor)
    }

    /// Each stack with its name, or why its tensors do not make one.
    pub fn into_stacks(mut self) -> Result<Vec<(String, Stored)>, String> {
        let mut stacks = Vec::new();
        for (name, pieces) in self.pieces {
            let stored = join(&name, pieces)?;
            stacks.push((name, stored));
        }
        for (name, blocks) in self.blocks {
            let Some(scales) = self.scales.remove(&name) else {
                return Err(format!("{:?} has no scales beside it", blocks.name));
            };
            stacks.push((name, in_mxfp4(blocks, scales)?));
        }
        match self.scales.values().next() {
            Some(scales) => Err(format!("{:?} has no blocks beside it", scales.name)),
            None => Ok(stacks),
        }
    }
}

fn join(name: &str, pieces: BTreeMap<[usize; 2], FileTensor>) -> Result<Stored, String> {
    let per_expert = if name.ends_with("gate_up_proj") { 2 } else { 1 };
    let experts = pieces.len().div_ceil(per_expert);
    for index in 0..experts * per_expert {
        let expert = index / per_expert;
        if !pieces.contains_key(&[expert, index % per_expert]) {
            return Err(format!("{name:?} lacks a matrix of expert {expert} there"));
        }
    }
    let pieces = Vec::from_iter(pieces.into_values());
    let first = pieces[0].info();
    for piece in &pieces {
        let info = piece.info();
        if info.shape.len() != 2 || info.shape != first.shape || info.dtype != first.dtype {
            return Err(format!(
                "{:?} is {} {:?} there, and the experts must be matrices like {:?}",
                piece.name, info.dtype, info.shape, pieces[0].name
            ));
        }
        // An 8-bit float is wrong without its scale.
        if !matches!(
            info.dtype,
            Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16
        ) {
            return Err(format!(
                "{:?} is quantized there, as {}; use the model's unquantized release",
                piece.name, info.dtype
            ));
        }
    }
    Ok(Stored::Pieces { pieces, experts })
}

fn in_mxfp4(blocks: FileTensor, scales: FileTensor) -> Result<Stored, String> {
    let blocks_info = blocks.info();
    let scales_info = scales.info();
    let are_bytes = blocks_info.dtype == Dtype::U8 && scales_info.dtype == Dtype::U8;
    let expected = [&scales_info.shape[..], &[mxfp4::BLOCK / 2]].concat();
    if !are_bytes || scales_info.shape.len() != 3 || blocks_info.shape != expected {
        return Err(format!(
            "{:?} is {} {:?} there and its scales {} {:?}; in MXFP4 they are U8 [experts, out, \
             in/32, 16] and U8 [experts, out, in/32]",
            blocks.name, blocks_info.dtype, blocks_info.shape, scales_info.dtype, scales_info.shape
        ));
    }
    Ok(Stored::Mxfp4 { blocks, scales })
}
