//! Runs sequences of any lengths through a model as one packed row.

use crate::autograd::no_grad;
use crate::data::Sequence;
use crate::models::{Decoder, Documents, LogProbConfig, LogProbs, Packed, Stream};
use crate::ops::Fused;
use candle_core::{DType, Device, Result, Tensor, bail};

/// A row's length is rounded up to a multiple of this, so that fewer shapes need a plan of their own
/// for each product.
const LENGTH_STEP: usize = 64;

/// Some sequences in one row. Only the answers' tokens go through the output layer.
pub struct PackedSequences {
    pub packed: Packed,
    /// The column at which each sequence starts.
    pub starts: Vec<usize>,
    /// The answers' tokens, as u32 `[1, targets]`.
    pub targets: Tensor,
    /// The column whose hidden state predicts each target, as u32 `[targets]`.
    columns: Tensor,
    /// The index of each target's sequence, as u32 `[targets]`.
    owners: Tensor,
}

impl PackedSequences {
    pub fn new<'a>(
        sequences: impl IntoIterator<Item = &'a Sequence>,
        device: &Device,
    ) -> Result<Self> {
        let mut documents = Documents::default();
        let mut starts = Vec::new();
        let mut targets = Vec::new();
        let mut columns = Vec::new();
        let mut owners = Vec::new();
        let mut length = 0;
        for (index, sequence) in sequences.into_iter().enumerate() {
            documents.push(sequence.tokens(), sequence.learned())?;
            starts.push(length);
            for (position, &token) in sequence.tokens().iter().enumerate() {
                if sequence.learned()[position] {
                    targets.push(token);
                    columns.push((length + position - 1) as u32);
                    owners.push(index as u32);
                }
            }
            length += sequence.tokens().len();
        }
        let row = Vec::from_iter(0..documents.len());
        let (packed, _) = documents.batch(&[row], length.next_multiple_of(LENGTH_STEP), device)?;
        Ok(Self {
            packed,
            starts,
            targets: Tensor::new(targets, device)?.unsqueeze(0)?,
            columns: Tensor::new(columns, device)?,
            owners: Tensor::new(owners, device)?,
        })
    }

    /// The model's stream, in which the hidden states are only those that predict the targets.
    pub fn forward(&self, model: &Decoder) -> Result<Stream> {
        let mut stream = model.forward(&self.packed)?;
        let hidden = stream.hidden()?;
        if hidden.dim(1)? != self.packed.tokens.dim(1)? {
            bail!("an objective cannot run under sequence parallelism; turn `sequence` off");
        }
        stream.set_hidden(hidden.fused_index_select(&self.columns, 1)?);
        Ok(stream)
    }

    /// The targets' log-probabilities, `[1, targets]`, and the stream, which has any side loss.
    pub fn log_probs(&self, model: &Decoder, config: LogProbConfig) -> Result<(LogProbs, Stream)> {
        let mut stream = self.forward(model)?;
        let output_layer = model.output_layer();
        let log_probs = output_layer.log_probs(&stream.hidden()?, &self.targets, config)?;
        Ok((log_probs, stream))
    }

    /// For each sequence, the logarithm of its answer's probability under `policy` over that under
    /// `reference`. It also returns the policy's stream.
    pub fn log_ratios(&self, policy: &Decoder, reference: &Decoder) -> Result<(Tensor, Stream)> {
        let config = LogProbConfig::default();
        // The reference goes first, so that its activations are gone before the policy's are kept.
        let (of_reference, _) = no_grad(|| self.log_probs(reference, config))?;
        let (of_policy, stream) = self.log_probs(policy, config)?;
        let differences = of_policy.of_targets.fused_sub(&of_reference.of_targets)?;
        let zeros = Tensor::zeros(self.starts.len(), DType::F32, differences.device())?;
        let sums = zeros.fused_index_add(&self.owners, &differences.squeeze(0)?, 0)?;
        Ok((sums, stream))
    }
}

/// A checksum of some sequences, for an objective's description.
pub fn checksum<'a>(sequences: impl IntoIterator<Item = &'a Sequence>) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    for sequence in sequences {
        for (token, &is_learned) in sequence.tokens().iter().zip(sequence.learned()) {
            crc.update(&token.to_le_bytes());
            crc.update(&[is_learned.into()]);
        }
    }
    crc.finalize()
}
