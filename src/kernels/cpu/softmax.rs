use super::bands::for_each_band;
use super::floats::Floats;
use super::math::exponentiate;
use super::simd::sum;
use super::table::{reading, required, writing};
use crate::kernels::softmax::Softmax;
use candle_core::{CpuStorage, Result, Storage, Tensor};

pub fn softmax(call: &Softmax) -> Result<()> {
    let (matrices, block_queries, width) = call.x.dims3()?;
    let (scoring, [_, heads, queries, keys]) = (call.scoring, call.scoring.shape);
    let key_mask = scoring.key_mask.as_ref().map(Tensor::to_vec2::<u8>).transpose()?;
    let bias = scoring.bias.as_ref().map(Tensor::storage_and_layout);
    let bias = match bias.as_ref().map(|(storage, layout)| (&**storage, *layout)) {
        Some((Storage::Cpu(CpuStorage::F32(data)), layout)) => {
            Some((&data[layout.start_offset()..], layout.stride()))
        }
        Some(_) => candle_core::bail!("a softmax's bias must be f32 on the CPU"),
        None => None,
    };
    // Leaves a row's probabilities in `p`, and returns the index of its first score among all.
    let probabilities = |x: Floats, row: usize, p: &mut [f32]| {
        super::simd::vectorized(
            #[inline(always)]
            || {
                let (matrix, query) =
                    (call.first.0 + row / block_queries, call.first.1 + row % block_queries);
                let seen = if scoring.causal {
                    (query + keys + 1).saturating_sub(queries).min(width)
                } else {
                    width
                };
                let (p, unseen) = p.split_at_mut(seen);
                unseen.fill(0.0);
                x.read_into(row * width..row * width + seen, p);
                for score in p.iter_mut() {
                    *score *= scoring.scale;
                }
                if let Some((bias, strides)) = bias {
                    let start =
                        matrix / heads * strides[0] + matrix % heads * strides[1] + query * strides[2];
                    p.iter_mut()
                        .enumerate()
                        .for_each(|(key, score)| *score += bias[start + key * strides[3]]);
                }
                if let Some(key_mask) = &key_mask {
                    for (score, &keep) in p.iter_mut().zip(&key_mask[matrix / heads]) {
                        *score = if keep == 0 { f32::NEG_INFINITY } else { *score };
                    }
                }
                let (_, total) = exponentiate(p);
                let inverse = if total == 0.0 { 0.0 } else { 1.0 / total };
                for weight in p {
                    *weight *= inverse;
                }
                (matrix * queries + query) * keys
            },
        )
    };
    reading([Some(call.x), call.dy], |[x, dy]| {
        let x = required(x)?;
        writing([call.y, call.dx], |outputs| {
            for_each_band(
                (matrices * block_queries, width),
                outputs,
                #[inline(always)]
                |band, [mut y, mut dx]| {
                    let [mut p, mut dweights] = std::array::from_fn(|_| vec![0.0; width]);
                    for (index, row) in band.enumerate() {
                        let first = probabilities(x, row, &mut p);
                        if let (Some(dy), Some(dx)) = (dy, &mut dx) {
                            dy.read_into(row * width..(row + 1) * width, &mut dweights);
                            scoring.dropout.iter().for_each(|dropout| dropout.apply(first, &mut dweights));
                            let mean = sum([&p, &dweights], |[p, dweight]| p * dweight);
                            for (dweight, p) in dweights.iter_mut().zip(&p) {
                                *dweight = p * (*dweight - mean) * scoring.scale;
                            }
                            dx.write(index * width, &dweights);
                        }
                        if let Some(y) = &mut y {
                            scoring.dropout.iter().for_each(|dropout| dropout.apply(first, &mut p));
                            y.write(index * width, &p);
                        }
                    }
                },
            );
            Ok(())
        })
    })
}
