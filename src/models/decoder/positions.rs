//! What attention needs of the tokens' positions. The first part looks it up once for all blocks,
//! and hands it on in the stream.

use super::config::{DecoderConfig, QueryGrowth};
use super::frequencies::{Frequencies, PerLayerType};
use crate::models::Stream;
use crate::ops::Fused;
use crate::rotary_emb::Rope;
use candle_core::{DType, Device, Result, Tensor, bail};

/// The stream's names for the cosines and the sines of each layer type.
const ANGLES: PerLayerType<[&str; 2]> = PerLayerType {
    full: ["rope.cos", "rope.sin"],
    sliding: ["sliding_rope.cos", "sliding_rope.sin"],
};
/// The stream's name for the factor of each token's query, as f32 `[.., time, 1]`.
pub const QUERY_FACTORS: &str = "query_factors";

/// A row for each position.
pub struct PositionTables {
    context: usize,
    full: Rope,
    /// Set if the blocks with a sliding window have other angles.
    sliding: Option<Rope>,
    /// Under longrope, the longest document that takes the first `context` rows of `full`. Longer
    /// ones take the next `context` rows.
    short_context: Option<usize>,
    query_factors: Option<Tensor>,
}

impl PositionTables {
    pub fn stream_names() -> Vec<&'static str> {
        [&ANGLES.full[..], &ANGLES.sliding, &[QUERY_FACTORS]].concat()
    }

    pub fn new(config: &DecoderConfig, device: &Device) -> Result<Self> {
        let context = config.sizes.context;
        let PerLayerType { full, sliding } = config.frequencies;
        let full_pairs = full.of_pairs(head_size(config, false));
        let sliding_pairs = sliding.of_pairs(head_size(config, true));

        let mut sliding_rope = None;
        if sliding != full || sliding_pairs != full_pairs {
            sliding_rope = Some(table(&sliding, &[sliding_pairs], context, device)?);
        }
        let mut full_sets = vec![full_pairs];
        let mut short_context = None;
        if let Some(long_rope) = &config.long_rope {
            full_sets = long_rope.short_and_long(&full_sets[0]).to_vec();
            short_context = Some(long_rope.short_context);
        }
        let growth = config.attention.query_growth;
        Ok(Self {
            context,
            full: table(&full, &full_sets, context, device)?,
            sliding: sliding_rope,
            short_context,
            query_factors: growth
                .map(|growth| query_factors(growth, context, device))
                .transpose()?,
        })
    }

    /// Sets the angles and factors of the stream's tokens.
    pub fn look_up(&self, stream: &mut Stream) -> Result<()> {
        let time = stream.get(Stream::TOKENS)?.dim(1)?;
        let positions = stream.find(Stream::POSITIONS).cloned();
        let mut ropes = vec![(ANGLES.full, &self.full)];
        ropes.extend(self.sliding.as_ref().map(|rope| (ANGLES.sliding, rope)));

        for (names, rope) in ropes {
            let angles = match &positions {
                Some(positions) => rope
                    .at(&self.rows_at(positions)?)?
                    .tables()
                    .map(Tensor::clone),
                None => {
                    let is_long = self.short_context.is_some_and(|limit| time > limit);
                    let start = if is_long { self.context } else { 0 };
                    let [cos, sin] = rope.tables();
                    [cos.narrow(0, start, time)?, sin.narrow(0, start, time)?]
                }
            };
            for (name, tensor) in names.into_iter().zip(angles) {
                stream.set(name, tensor);
            }
        }

        if let Some(table) = &self.query_factors {
            let factors = match &positions {
                Some(positions) => {
                    let rows = table.fused_index_select(&positions.flatten_all()?, 0)?;
                    rows.reshape((positions.dim(0)?, time, 1))?
                }
                None => table.narrow(0, 0, time)?,
            };
            stream.set(QUERY_FACTORS, factors);
        }
        Ok(())
    }

    /// The rows of the tables for these positions. Under longrope that depends on the length of each
    /// token's document, which is found on the host.
    fn rows_at(&self, positions: &Tensor) -> Result<Tensor> {
        let Some(limit) = self.short_context else {
            return Ok(positions.clone());
        };
        let on_host = positions.to_device(&Device::Cpu)?.to_dtype(DType::I64)?;
        let mut rows: Vec<Vec<i64>> = on_host.to_vec2()?;
        let context = self.context as i64;
        if let Some(position) = rows.iter().flatten().find(|&at| !(0..context).contains(at)) {
            bail!("a token's position is {position}; it must be below the context of {context}");
        }
        for row in &mut rows {
            for document in row.chunk_by_mut(|earlier, later| earlier + 1 == *later) {
                let length = document[document.len() - 1] + 1;
                if length > limit as i64 {
                    document
                        .iter_mut()
                        .for_each(|position| *position += context);
                }
            }
        }
        Tensor::from_vec(rows.concat(), positions.shape(), positions.device())
    }
}

/// The rotation of the stream's tokens, for a block with or without a sliding window.
pub fn rope_of(stream: &Stream, has_window: bool, head_size: usize) -> Result<Rope> {
    let has_own_angles = has_window && stream.find(ANGLES.sliding[0]).is_some();
    let [cos_name, sin_name] = ANGLES.of(has_own_angles);
    // Between a pipeline's stages, every float tensor wants a gradient.
    let cos = stream.get(cos_name)?.detach();
    let sin = stream.get(sin_name)?.detach();
    let is_partial = 2 * cos.dim(candle_core::D::Minus1)? < head_size;
    Ok(Rope::new(&cos, &sin).partial(is_partial))
}

/// The head size of the blocks with or without a sliding window.
fn head_size(config: &DecoderConfig, has_window: bool) -> usize {
    let mut layers = config.layers.iter();
    let layer = layers.find(|layer| layer.window.is_some() == has_window);
    layer.map_or(config.sizes.head_size, |layer| layer.head_size)
}

/// The f32 cosines and sines of `context` positions, for each set of frequencies in turn.
fn table(
    settings: &Frequencies,
    sets: &[Vec<f64>],
    context: usize,
    device: &Device,
) -> Result<Rope> {
    let shape = (sets.len() * context, sets[0].len());
    let mut cos = Vec::with_capacity(shape.0 * shape.1);
    let mut sin = Vec::with_capacity(shape.0 * shape.1);
    for frequencies in sets {
        for position in 0..context {
            for frequency in frequencies {
                let angle = position as f64 * frequency;
                cos.push((settings.attention_factor * angle.cos()) as f32);
                sin.push((settings.attention_factor * angle.sin()) as f32);
            }
        }
    }
    let cos = Tensor::from_vec(cos, shape, device)?;
    let sin = Tensor::from_vec(sin, shape, device)?;
    Ok(Rope::new(&cos, &sin))
}

fn query_factors(growth: QueryGrowth, context: usize, device: &Device) -> Result<Tensor> {
    let factor = |position: usize| 1.0 + growth.beta * ((position / growth.period) as f64).ln_1p();
    let factors = (0..context).map(|position| factor(position) as f32);
    Tensor::from_iter(factors, device)?.unsqueeze(1)
}
