//! The trained rows of a table, in PEFT's files. PEFT holds the rows themselves, and an adapter here
//! holds their changes.

use super::peft_config::{TOKEN_ROWS_TENSOR, weights_in};
use super::{Lora, LoraConfig, layer_of};
use crate::checkpoint::Import;
use crate::param::{MixedVarMap, Parameter, Precision};
use candle_core::{DType, Device, Result, Tensor, bail};
use std::path::Path;
use std::sync::Arc;

/// A table of which some rows are trained.
struct Table {
    layer: String,
    tokens: Vec<u32>,
    /// The frozen rows of the tokens, in f32 on the host.
    base_rows: Tensor,
    changes: Arc<Parameter>,
}

impl Lora {
    fn tables(&self) -> Result<Vec<Table>> {
        let mut tables = Vec::new();
        for weight in self.adapted_weights() {
            if let Some(adapter) = weight.adapter()
                && let Some(rows) = &adapter.token_rows
                && let Some(layer) = layer_of(&weight)
            {
                let indexes = Tensor::new(rows.tokens.as_slice(), rows.table.device())?;
                tables.push(Table {
                    layer: layer.into(),
                    tokens: rows.tokens.clone(),
                    base_rows: on_host(&rows.table.index_select(&indexes, 0)?)?,
                    changes: adapter.a.clone(),
                });
            }
        }
        Ok(tables)
    }

    /// The trained rows of each table, under their name in PEFT's file.
    pub(super) fn token_rows_for_peft(&self) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for table in self.tables()? {
            let changes = on_host(&table.changes.var.as_detached_tensor())?;
            let rows = (table.base_rows + changes.narrow(0, 0, table.tokens.len())?)?;
            tensors.push((
                self.name_in_peft(&format!("{}{TOKEN_ROWS_TENSOR}", table.layer)),
                rows,
            ));
        }
        Ok(tensors)
    }

    /// Reads the rows of the adapter in `folder`, whose config is `saved`. Returns each table's
    /// changes with their new value. A row that the folder lacks has no change.
    pub(super) fn read_token_rows(
        &self,
        folder: &Path,
        saved: &LoraConfig,
    ) -> Result<Vec<(Arc<Parameter>, Tensor)>> {
        let mut unread = saved.token_rows.clone();
        let mut updates = Vec::new();
        for table in self.tables()? {
            let (rank, width) = table.changes.var.dims2()?;
            let mut changes = vec![Tensor::zeros(width, DType::F32, &Device::Cpu)?; rank];
            let full_name = self.config.full_name(&table.layer);
            if let Some(tokens) = unread.get(&full_name)
                && tokens.iter().all(|token| table.tokens.contains(token))
            {
                let name = self.name_in_peft(&format!("{}{TOKEN_ROWS_TENSOR}", table.layer));
                let rows = read_matrix(folder, &name, (tokens.len(), width))?;
                for (index, token) in table.tokens.iter().enumerate() {
                    if let Some(row) = tokens.iter().position(|saved| saved == token) {
                        changes[index] = (rows.get(row)? - table.base_rows.get(index)?)?;
                    }
                }
                unread.remove(&full_name);
            }
            updates.push((table.changes, Tensor::stack(&changes, 0)?));
        }
        if let Some((layer, tokens)) = unread.first_key_value() {
            bail!(
                "the adapter in {} has the rows {tokens:?} of {layer}, and this one does not train \
                 them all; build it with `LoraConfig::from_peft`",
                folder.display()
            );
        }
        Ok(updates)
    }
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)
}

fn read_matrix(folder: &Path, name: &str, shape: (usize, usize)) -> Result<Tensor> {
    let vars = MixedVarMap::new(Precision::F32);
    let matrix = vars.var_builder(&Device::Cpu).get(shape, name)?;
    let import = Import::new().rename(|stored| (stored == name).then(|| name.into()));
    import.load(weights_in(folder), &vars)?;
    Ok(matrix.detach())
}
