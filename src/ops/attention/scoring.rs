//! Checks attention's options against its inputs, and turns them into what the kernels take.

use super::{Attention, masks, sinks};
use crate::device::check::{self, Pair};
use crate::kernels::attention::flash::Scoring;
use crate::kernels::attention::spans::{self, KeyMask, MAX_LENGTH, Visibility};
use crate::kernels::{self, dense};
use crate::ops::pointwise::draw_dropout;
use candle_core::{DType, Result, Tensor, bail};

impl Attention {
    /// Takes q, k and v as `[batch, heads, time, size]`.
    pub(super) fn scoring(&self, [q, k, _]: &[Tensor; 3]) -> Result<Scoring> {
        let (batches, heads, queries, size) = q.dims4()?;
        let keys = k.dim(2)?;
        self.check_options(queries, keys)?;
        self.check_masks(q, [batches, heads, queries, keys])?;

        let mut scoring = Scoring {
            batches,
            heads,
            scale: self.scale_for(size),
            cap: self.soft_cap.map(|cap| cap as f32),
            mask: None,
            visibility: Visibility {
                queries,
                keys,
                window: self.causal.then_some(self.window.unwrap_or(usize::MAX)),
                key_mask: None,
                runs: None,
            },
            sinks: None,
            dropout: None,
        };
        if let Some(scores) = &self.sinks {
            scoring.sinks = Some(sinks::prepare(scores, q)?);
        }
        // candle's ops fail on empty tensors, and without scores there is nothing to hide.
        if batches * queries * keys != 0 {
            self.add_masks(&mut scoring, q.dtype())?;
        }
        if let Some((drop_p, generator)) = &self.dropout {
            scoring.dropout = draw_dropout(*drop_p, generator)?;
        }
        Ok(scoring)
    }

    /// The factor of the scores, for heads of this `size`.
    pub(super) fn scale_for(&self, size: usize) -> f32 {
        self.scale.unwrap_or((size as f64).sqrt().recip()) as f32
    }

    fn add_masks(&self, scoring: &mut Scoring, dtype: DType) -> Result<()> {
        let [batches, _, _, keys] = scoring.shape();
        if let Some(mask) = &self.mask {
            scoring.mask = Some(masks::compact(mask, dtype)?);
        }
        let is_padding =
            |mask: &mut Tensor| mask.dtype() == DType::U8 && mask.dims()[1..] == [1, 1, keys];
        if let Some(key_mask) = &self.key_mask {
            scoring.visibility.key_mask = Some(KeyMask::new(masks::bytes_of(key_mask)?)?);
        } else if let Some(padding) = scoring.mask.take_if(is_padding) {
            // A mask that only hides keys becomes a key mask, whose padding the kernels skip.
            let usable = dense(&padding.flatten_from(1)?.broadcast_as((batches, keys))?)?;
            scoring.visibility.key_mask = Some(KeyMask::new(usable)?);
        }
        if let Some(ids) = &self.documents {
            scoring.visibility.runs = Some(spans::runs(&dense(ids)?)?);
        }
        Ok(())
    }

    pub(super) fn check_options(&self, queries: usize, keys: usize) -> Result<()> {
        if queries.max(keys) > MAX_LENGTH {
            bail!(
                "attention: there are {queries} queries and {keys} keys; each must be below 2^29"
            );
        }
        if let Some(scale) = self.scale {
            check::finite("attention: the scale", scale)?;
        }
        if let Some(cap) = self.soft_cap {
            let is_usable = (1e-18..=1e18).contains(&cap);
            let expected = "positive, from 1e-18 to 1e18";
            check::number("attention: the soft cap", cap, expected, is_usable)?;
        }
        if let Some(window) = self.window {
            if window == 0 {
                bail!("attention: the window is 0; it must be at least 1, the query itself");
            }
            if !self.causal {
                bail!("attention: a window of {window} needs `causal(true)`");
            }
        }
        if self.documents.is_some() && queries != keys {
            bail!(
                "attention: there are {queries} queries and {keys} keys; documents need as many \
                 of each"
            );
        }
        Ok(())
    }

    /// `shape` is that of the scores.
    pub(super) fn check_masks(&self, q: &Tensor, shape: [usize; 4]) -> Result<()> {
        let [batches, _, _, keys] = shape;
        for (name, tensor) in [
            ("the key mask", &self.key_mask),
            ("the tensor of document ids", &self.documents),
        ] {
            let Some(tensor) = tensor else { continue };
            check_device(name, tensor, q)?;
            if !tensor.dtype().is_int() || tensor.dims() != [batches, keys] {
                bail!(
                    "attention: {name} is {} {:?}; it must be integers of shape \
                     [{batches}, {keys}]",
                    tensor.dtype().as_str(),
                    tensor.dims()
                );
            }
        }
        if let Some(mask) = &self.mask {
            check_device("the mask", mask, q)?;
            masks::check(mask, shape)?;
        }
        Ok(())
    }
}

/// Checks that the tensor is on q's device, in a dtype that candle can handle there.
fn check_device(name: &str, tensor: &Tensor, q: &Tensor) -> Result<()> {
    kernels::check_copyable(tensor, name)?;
    let pair = Pair {
        op: "attention",
        given: (name, tensor),
        like: ("q", q),
    };
    pair.same_device()?;
    Ok(())
}
