//! Generates from the tuned model as transformers would from its export.

use super::dataset::Dataset;
use super::family::Model;
use crate::common::sample::printable;
use anyhow::{Context, Result, ensure};
use candle_apex::autograd::no_grad;
use candle_apex::hub::ModelFiles;
use candle_apex::models::{DecoderCache, LanguageModel};
use candle_core::{Device, IndexOp, Tensor};
use rand::SeedableRng;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::rngs::StdRng;
use serde_json::{Value, json};
use std::collections::BTreeSet;

const MAX_NEW_TOKENS: usize = 128;
/// So many tokens of a document are continued.
const DOCUMENT_PROMPT_TOKENS: usize = 8;

pub struct Sampler {
    prompt: Vec<u32>,
    max_len: usize,
    stop_tokens: Vec<u32>,
    /// The export's generation config.
    settings: Value,
}

impl Sampler {
    /// `text` is the value of `--prompt`.
    pub fn new(
        text: Option<&str>,
        data: &Dataset,
        files: &ModelFiles,
        max_context: usize,
    ) -> Result<Self> {
        let tokenizer = files.tokenizer();
        let template = files.chat_template().filter(|_| data.has_chats);
        let prompt = match (text, template) {
            (Some(text), Some(template)) => {
                let chat = json!({"messages": [{"role": "user", "content": text}]});
                template.prompt(&chat.to_string())?
            }
            (Some(text), None) => [tokenizer.begin_tokens(), &tokenizer.encode(text)?].concat(),
            (None, _) => {
                let (tokens, learned) = &data.sample;
                let unlearned = learned
                    .iter()
                    .take_while(|&&is_learned| !is_learned)
                    .count();
                let is_document = unlearned <= tokenizer.begin_tokens().len() + 1;
                let len = if is_document {
                    DOCUMENT_PROMPT_TOKENS
                } else {
                    unlearned
                };
                tokens[..len.min(tokens.len() - 1)].to_vec()
            }
        };
        ensure!(
            (1..max_context).contains(&prompt.len()),
            "--prompt has {} tokens; it must have at least 1, and fewer than {max_context}",
            prompt.len()
        );
        Ok(Self {
            max_len: max_context.min(prompt.len() + MAX_NEW_TOKENS),
            prompt,
            stop_tokens: files.stop_tokens()?,
            settings: files.generation_config()?,
        })
    }

    /// The prompt and what follows it, as text to print.
    pub fn run(
        &self,
        model: &Model,
        files: &ModelFiles,
        seed: u64,
        device: &Device,
    ) -> Result<String> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut tokens = self.prompt.clone();
        let mut cache = DecoderCache::default();
        let mut cached = 0;
        let mut has_stopped = false;
        while tokens.len() < self.max_len && !has_stopped {
            let unseen = Tensor::new(&tokens[cached..], device)?.unsqueeze(0)?;
            let logits = match model {
                Model::Decoder(decoder) => {
                    cached = tokens.len();
                    decoder.next_logits(&unseen, &mut cache)?.get(0)?
                }
                Model::Gpt2(gpt2) => no_grad(|| gpt2.logits(&unseen))?.i((0, tokens.len() - 1))?,
            };
            let next = self.choose(logits.to_vec1()?, &tokens, &mut rng)?;
            has_stopped = self.stop_tokens.contains(&next);
            tokens.push(next);
        }
        let mut text = printable(&files.tokenizer().decode(&tokens)?);
        if !has_stopped {
            text += &format!(
                "\n(it has not stopped after {} tokens)",
                tokens.len() - self.prompt.len()
            );
        }
        Ok(text)
    }

    /// The defaults and the order of the steps are those of transformers.
    fn choose(&self, mut logits: Vec<f32>, earlier: &[u32], rng: &mut StdRng) -> Result<u32> {
        let setting = |key: &str, default: f32| {
            self.settings[key]
                .as_f64()
                .map_or(default, |value| value as f32)
        };
        let penalty = setting("repetition_penalty", 1.0);
        for &token in BTreeSet::from_iter(earlier) {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 {
                *logit * penalty
            } else {
                *logit / penalty
            };
        }

        let temperature = setting("temperature", 1.0);
        let samples = self.settings["do_sample"] == true && temperature > 0.0;
        let top_k = if samples {
            setting("top_k", 50.0) as usize
        } else {
            1
        };
        let likelier_first =
            |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let mut candidates = Vec::from_iter(0..logits.len());
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likelier_first);
            candidates.truncate(top_k);
        }
        candidates.sort_by(likelier_first);
        if !samples {
            return Ok(candidates[0] as u32);
        }

        let weight_of =
            |&token: &usize| ((logits[token] - logits[candidates[0]]) / temperature).exp();
        let all_weights = Vec::from_iter(candidates.iter().map(weight_of));
        let mut mass_left = setting("top_p", 1.0) * all_weights.iter().sum::<f32>();
        let mut weights = Vec::new();
        for weight in all_weights {
            if !weights.is_empty() && (mass_left <= 0.0 || weight < setting("min_p", 0.0)) {
                break;
            }
            weights.push(weight);
            mass_left -= weight;
        }
        let choices =
            WeightedIndex::new(weights).context("the model's logits are not finite; lower --lr")?;
        Ok(candidates[choices.sample(rng)] as u32)
    }
}
