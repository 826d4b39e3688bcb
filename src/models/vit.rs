//! The vision transformer, with a head that classifies images.

use super::check;
use super::dropout::DropoutMode;
use super::init::{INIT_STDEV, linear, linear_b};
use crate::ops::{Attention, Fused, Gelu};
use crate::{Generator, LayerNorm, Linear, layer_norm};
use candle_core::{IndexOp, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use std::sync::Arc;

/// The sizes of a [`Vit`]. Start from a preset, and change what differs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct VitConfig {
    /// The side of the square images, in pixels.
    pub image_size: usize,
    /// The side of a patch. It must divide that of the images.
    pub patch_size: usize,
    /// The channels of an image.
    pub channels: usize,
    /// The width of the hidden states.
    pub width: usize,
    /// The width inside a layer's MLP.
    pub mlp_width: usize,
    /// The number of attention heads. It must divide the width.
    pub heads: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of classes.
    pub classes: usize,
    /// Whether the projections of q, k and v have biases.
    pub qkv_bias: bool,
    /// The norms' epsilon.
    pub norm_eps: f64,
    /// The dropout rate of the hidden states, under `with_dropout`.
    pub dropout: f32,
    /// The dropout rate of the attention weights.
    pub attention_dropout: f32,
}

impl VitConfig {
    /// The config of google/vit-base-patch16-224.
    pub const BASE_16: Self = Self {
        image_size: 224,
        patch_size: 16,
        channels: 3,
        width: 768,
        mlp_width: 3072,
        heads: 12,
        layers: 12,
        classes: 1000,
        qkv_bias: true,
        norm_eps: 1e-12,
        dropout: 0.0,
        attention_dropout: 0.0,
    };

    setters! {
        /// The side of the square images, in pixels.
        image_size: usize,
        /// The side of a patch. It must divide that of the images.
        patch_size: usize,
        /// The channels of an image.
        channels: usize,
        /// The width of the hidden states.
        width: usize,
        /// The width inside a layer's MLP.
        mlp_width: usize,
        /// The number of attention heads. It must divide the width.
        heads: usize,
        /// The number of layers.
        layers: usize,
        /// The number of classes.
        classes: usize,
        /// Whether the projections of q, k and v have biases.
        qkv_bias: bool,
        /// The norms' epsilon.
        norm_eps: f64,
        /// The dropout rate of the hidden states, under `with_dropout`.
        dropout: f32,
        /// The dropout rate of the attention weights.
        attention_dropout: f32,
    }

    /// Refuses a config that describes no model.
    fn validate(&self) -> Result<()> {
        let Self {
            image_size,
            patch_size,
            width,
            heads,
            ..
        } = *self;
        let sizes = [
            ("image_size", image_size),
            ("patch_size", patch_size),
            ("channels", self.channels),
            ("width", width),
            ("mlp_width", self.mlp_width),
            ("heads", heads),
            ("layers", self.layers),
            ("classes", self.classes),
        ];
        check::sizes("VitConfig", &sizes)?;
        if !width.is_multiple_of(heads) {
            bail!("VitConfig: width is {width}; it must be a multiple of the {heads} heads");
        }
        if !image_size.is_multiple_of(patch_size) {
            bail!(
                "VitConfig: image_size is {image_size}; it must be a multiple of the patch_size, {patch_size}"
            );
        }
        let rates = [
            ("dropout", self.dropout),
            ("attention_dropout", self.attention_dropout),
        ];
        check::dropout_rates("VitConfig", &rates)
    }
}

/// A vision transformer, under the names in the files of transformers' `ViTForImageClassification`.
///
/// It takes images `[batch, channels, size, size]` in the weights' dtype, and gives logits
/// `[batch, classes]`.
#[derive(Clone)]
pub struct Vit {
    config: VitConfig,
    embeddings: Arc<Embeddings>,
    layers: Arc<[Layer]>,
    final_norm: LayerNorm,
    classifier: Linear,
    dropout: DropoutMode,
}

impl Vit {
    /// Builds the model with the weights of `vb`. Dropout is off.
    pub fn new(config: VitConfig, vb: VarBuilder) -> Result<Self> {
        config.validate()?;
        let embeddings = Embeddings::new(&config, vb.pp("vit.embeddings"))?;
        let mut layers = Vec::new();
        for index in 0..config.layers {
            layers.push(Layer::new(&config, vb.pp("vit.encoder.layer").pp(index))?);
        }
        Ok(Self {
            config,
            embeddings: Arc::new(embeddings),
            layers: layers.into(),
            final_norm: layer_norm(config.width, config.norm_eps, vb.pp("vit.layernorm"))?,
            classifier: linear(
                config.width,
                config.classes,
                INIT_STDEV,
                vb.pp("classifier"),
            )?,
            dropout: DropoutMode::Off,
        })
    }

    /// A model on the same weights that applies the config's dropout, for training.
    #[must_use]
    pub fn with_dropout(&self, generator: &Generator) -> Self {
        Self {
            dropout: DropoutMode::On(generator.clone()),
            ..self.clone()
        }
    }

    /// The normalized state of the class token, `[batch, width]`, which the classifier takes.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let config = &self.config;
        let attention = Attention::new(config.heads);
        let attention = self
            .dropout
            .apply_to_attention(attention, config.attention_dropout);
        let drop = |xs| self.dropout.apply(xs, config.dropout);

        // Each norm adds the branch before it to the stream, in its own pass.
        let mut stream = drop(self.embeddings.forward(config, images)?)?;
        let mut normalized = self.layers[0].attention_norm.forward(&stream)?;
        for (layer, next) in self.layers.iter().zip(&self.layers[1..]) {
            let (branch, middle) = layer.forward(&normalized, &stream, &attention, drop)?;
            (normalized, stream) = next.attention_norm.forward_residual(&branch, &middle)?;
        }
        let last = &self.layers[config.layers - 1];
        let (branch, middle) = last.forward(&normalized, &stream, &attention, drop)?;
        let (features, _) = self
            .final_norm
            .forward_residual(&branch.i((.., 0))?, &middle.i((.., 0))?)?;
        Ok(features)
    }
}

impl Module for Vit {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.classifier.forward(&self.features(images)?)
    }
}

impl std::fmt::Debug for Vit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Vit")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

/// The class token and the projected patches, each with its position's embedding.
struct Embeddings {
    class_token: Tensor,
    positions: Tensor,
    /// A convolution's weight, `[width, channels, patch, patch]`.
    projection: Tensor,
    bias: Tensor,
}

impl Embeddings {
    fn new(config: &VitConfig, vb: VarBuilder) -> Result<Self> {
        let VitConfig {
            width, patch_size, ..
        } = *config;
        let patches = (config.image_size / patch_size).pow(2);
        let normal = Init::Randn {
            mean: 0.0,
            stdev: INIT_STDEV,
        };
        let conv = vb.pp("patch_embeddings.projection");
        let conv_shape = (width, config.channels, patch_size, patch_size);
        Ok(Self {
            class_token: vb.get_with_hints((1, 1, width), "cls_token", normal)?,
            positions: vb.get_with_hints((1, 1 + patches, width), "position_embeddings", normal)?,
            projection: conv.get_with_hints(conv_shape, "weight", normal)?,
            bias: conv.get(width, "bias")?,
        })
    }

    fn forward(&self, config: &VitConfig, images: &Tensor) -> Result<Tensor> {
        let VitConfig {
            image_size: size,
            patch_size: patch,
            channels,
            width,
            ..
        } = *config;
        let batch = match images.dims() {
            [batch, sides @ ..] if sides == [channels, size, size] => *batch,
            dims => bail!(
                "the ViT was given images of shape {dims:?}; it takes [batch, {channels}, {size}, {size}]"
            ),
        };
        // Patches do not overlap, so their convolution is one product of rearranged pixels.
        let across = size / patch;
        let patches = images
            .permute((0, 2, 3, 1))?
            .fused_reshape((batch * across, patch, across, patch * channels))?
            .transpose(1, 2)?
            .fused_reshape((batch, across * across, patch * patch * channels))?;
        let weight = self
            .projection
            .permute((0, 2, 3, 1))?
            .fused_reshape((width, ()))?;
        let tokens = Linear::new(weight, Some(self.bias.clone())).forward(&patches)?;
        let class_tokens = self.class_token.broadcast_as((batch, 1, width))?;
        Tensor::fused_cat(&[class_tokens, tokens], 1)?.fused_add(&self.positions)
    }
}

struct Layer {
    attention_norm: LayerNorm,
    qkv: [Linear; 3],
    attention_output: Linear,
    mlp_norm: LayerNorm,
    mlp: [Linear; 2],
}

impl Layer {
    fn new(config: &VitConfig, vb: VarBuilder) -> Result<Self> {
        let VitConfig {
            width,
            mlp_width,
            norm_eps,
            ..
        } = *config;
        let projection = |name| {
            linear_b(
                width,
                width,
                config.qkv_bias,
                vb.pp("attention.attention").pp(name),
            )
        };
        Ok(Self {
            attention_norm: layer_norm(width, norm_eps, vb.pp("layernorm_before"))?,
            qkv: [
                projection("query")?,
                projection("key")?,
                projection("value")?,
            ],
            attention_output: linear(width, width, INIT_STDEV, vb.pp("attention.output.dense"))?,
            mlp_norm: layer_norm(width, norm_eps, vb.pp("layernorm_after"))?,
            mlp: [
                linear(width, mlp_width, INIT_STDEV, vb.pp("intermediate.dense"))?,
                linear(mlp_width, width, INIT_STDEV, vb.pp("output.dense"))?,
            ],
        })
    }

    /// Takes the stream, and its form after `attention_norm`. Returns the MLP's branch, and the
    /// stream that it is still to be added to.
    fn forward(
        &self,
        normalized: &Tensor,
        stream: &Tensor,
        attention: &Attention,
        drop: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let [q, k, v] = Linear::forward_all(self.qkv.each_ref(), normalized)?;
        let branch = drop(
            self.attention_output
                .forward(&attention.forward(&q, &k, &v)?)?,
        )?;
        let (normalized, stream) = self.mlp_norm.forward_residual(&branch, stream)?;
        let branch = Linear::forward_mlp(self.mlp.each_ref(), &normalized, Gelu::Erf)?;
        Ok((drop(branch)?, stream))
    }
}
