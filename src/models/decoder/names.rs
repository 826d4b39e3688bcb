//! The names of a decoder's weights, in the model and in transformers' files.

use super::config::{DecoderConfig, FeedForwardKind, KeySource, LayerConfig};
use crate::checkpoint::Import;
use crate::moe::SharedExpert;

/// The module of the text model in a model that has other towers too.
const TEXT_MODEL: &str = "model.language_model";

/// Mixtral's files have older names than its model in memory.
const MIXTRAL_NAMES: [(&str, &str); 4] = [
    (".block_sparse_moe.", ".mlp."),
    (".w1.weight", ".gate_proj.weight"),
    (".w3.weight", ".up_proj.weight"),
    (".w2.weight", ".down_proj.weight"),
];

impl DecoderConfig {
    /// The names of the seven `Linear`s of a Llama's block, for
    /// [`LoraConfig`](crate::lora::LoraConfig). [`projections`](Self::projections) has any family's.
    pub const PROJECTIONS: [&str; 7] = [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    ];

    /// The ends of the names of the blocks' linear layers and experts, for
    /// [`LoraConfig`](crate::lora::LoraConfig). Routers are not among them.
    pub fn projections(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for layer in self.all_layers() {
            for name in self.projections_of(layer) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        names
    }

    /// Whether a weight's name is that of one of the [`projections`](Self::projections), as
    /// [`quantize_nf4`](crate::amp::MixedVarMap::quantize_nf4) asks.
    pub fn projection_weights(&self) -> impl Fn(&str) -> bool + Send + Sync + use<> {
        let endings = Vec::from_iter(self.projections().iter().map(|name| format!(".{name}")));
        move |name| {
            let layer = name.strip_suffix(".weight").unwrap_or(name);
            endings.iter().any(|ending| layer.ends_with(ending))
        }
    }

    fn projections_of(&self, layer: LayerConfig) -> Vec<&'static str> {
        let mut names = Vec::new();
        if layer.delta_net.is_some() {
            names.extend([
                "in_proj_qkv",
                "in_proj_z",
                "in_proj_b",
                "in_proj_a",
                "out_proj",
            ]);
        } else if self.joins_projections {
            names.extend(["qkv_proj", "o_proj"]);
        } else if layer.keys == KeySource::Earlier {
            names.extend(["q_proj", "o_proj"]);
        } else if layer.values_from_keys {
            names.extend(["q_proj", "k_proj", "o_proj"]);
        } else {
            names.extend(["q_proj", "k_proj", "v_proj", "o_proj"]);
        }

        let has_shared_expert = self
            .experts()
            .is_some_and(|experts| experts.shared != SharedExpert::None);
        if self.joins_projections {
            names.extend(["gate_up_proj", "down_proj"]);
        } else if layer.feed_forward != FeedForwardKind::Experts || has_shared_expert {
            names.extend(["gate_proj", "up_proj", "down_proj"]);
        }
        if layer.feed_forward != FeedForwardKind::Dense {
            names.extend(["experts.gate_up_proj", "experts.down_proj"]);
        }
        names
    }

    /// The name of the token embeddings' module. Its `weight` is the output layer's too, if the two
    /// are tied.
    pub fn embeddings_name(&self) -> String {
        format!("{}.embed_tokens", self.body_name())
    }

    /// Whether the model is the text model of a folder that has other towers too, such as one for
    /// images.
    pub fn is_multimodal(&self) -> bool {
        self.files.is_multimodal
    }

    /// The module that holds all but the output layer.
    pub(super) fn body_name(&self) -> &'static str {
        if self.files.is_multimodal {
            TEXT_MODEL
        } else {
            "model"
        }
    }

    /// An import of the weights that transformers saves, in any of the layouts that it has for this
    /// family. A tied weight may be in the file under either of its names. Other towers than the
    /// text model are left out.
    ///
    /// Give it to [`Export::like`](crate::checkpoint::Export::like) to write such a folder again.
    pub fn import(&self) -> Import<'static> {
        let config = self.clone();
        let mut import = Import::new()
            .rename(move |name| config.name_in_model(name))
            .stack_experts(self.mixture.is_some());
        if self.files.transposes_experts {
            import = import.transpose(|name| {
                name.ends_with("experts.gate_up_proj") || name.ends_with("experts.down_proj")
            });
        }
        if self.sizes.tied {
            import = import.tie(
                "lm_head.weight",
                &format!("{}.weight", self.embeddings_name()),
            );
        }
        import
    }

    /// The model's name for a tensor of the file, or `None` if the model has no use for it.
    fn name_in_model(&self, stored_name: &str) -> Option<String> {
        if let Some(rest) = stored_name.strip_prefix("language_model.lm_head.") {
            return Some(format!("lm_head.{rest}"));
        }
        let mut body_prefixes = vec!["model.language_model.", "language_model.model."];
        if !self.files.is_multimodal {
            body_prefixes.push("model.");
        }
        let mut rests = body_prefixes
            .iter()
            .filter_map(|prefix| stored_name.strip_prefix(prefix));
        let Some(rest) = rests.next() else {
            let is_head = stored_name.starts_with("lm_head.") || stored_name.starts_with("score.");
            // Qwen3.5's `mtp` predicts further tokens.
            let is_other_tower = self.files.is_multimodal || stored_name.starts_with("mtp.");
            return (is_head || !is_other_tower).then(|| stored_name.into());
        };
        if self.is_unused(rest) {
            return None;
        }

        let mut name = format!("{}.{rest}", self.body_name());
        if name.contains(MIXTRAL_NAMES[0].0) {
            for (stored, own) in MIXTRAL_NAMES {
                name = name.replace(stored, own);
            }
        }
        Some(name)
    }

    /// Whether transformers too passes over this tensor, which is named within the model's body.
    fn is_unused(&self, name: &str) -> bool {
        // Older files hold the rotary frequencies as if they were a weight.
        if name.ends_with("rotary_emb.inv_freq") {
            return true;
        }
        let components = Vec::from_iter(name.split('.'));
        let ["layers", index, within_block @ ..] = &components[..] else {
            return false;
        };
        let Ok(index) = index.parse::<usize>() else {
            return false;
        };
        if index >= self.sizes.layers {
            return self.files.has_spare_blocks;
        }
        let is_for_keys = matches!(
            within_block,
            ["self_attn", "k_proj" | "v_proj" | "k_norm", _]
        );
        is_for_keys && self.layer(index).keys == KeySource::Earlier
    }
}
