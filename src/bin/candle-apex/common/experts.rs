//! A language model's loss, with the metrics of any experts.

use candle_apex::models::{Decoder, DecoderConfig, Stream};
use candle_apex::moe::{MoeConfig, balance_loss, loads};
use candle_apex::train::Loss;
use candle_core::{Result, Tensor};

/// The names of the metrics for each expert's share of the picks, over all layers.
pub struct LoadMetrics(Vec<&'static str>);

impl LoadMetrics {
    pub fn new(experts: Option<MoeConfig>) -> Self {
        let count = experts.map_or(0, |config| config.experts);
        // A metric's name lives as long as the process, and a run makes these once.
        let name_of = |expert: usize| &*format!("load/{expert}").leak();
        Self((0..count).map(name_of).collect())
    }

    /// The loss of `targets` after the pass that gave `stream`.
    pub fn loss(&self, model: &Decoder, mut stream: Stream, targets: &Tensor) -> Result<Loss> {
        let mut loss = Loss::from(model.loss_of(&mut stream, targets)?);
        let Some(totals) = stream.find(DecoderConfig::ROUTER_TOTALS) else {
            return Ok(loss);
        };
        let shares = loads(totals)?;
        for (expert, name) in self.0.iter().enumerate() {
            loss = loss.metric(name, shares.get(expert)?);
        }
        Ok(loss
            .metric("balance", balance_loss(&totals.detach())?)
            .metric("max_load", shares.max(0)?))
    }
}
