//! The kinds of model that classify images.

use candle_apex::data::Batch;
use candle_apex::models::{ResNet, ResNetConfig, Vit, VitConfig};
use candle_core::{Module, ModuleT, Result, Tensor};
use candle_nn::VarBuilder;

#[derive(Clone, Copy)]
pub enum Sizes {
    ResNet(ResNetConfig),
    Vit(VitConfig),
}

impl Sizes {
    /// The number of classes. It is 0 for a pretrained model that has no output layer.
    pub fn classes(self) -> usize {
        match self {
            Self::ResNet(config) => config.classes,
            Self::Vit(config) => config.classes,
        }
    }

    /// The name of the output layer.
    pub fn head(self) -> &'static str {
        match self {
            Self::ResNet(_) => "fc",
            Self::Vit(_) => "classifier",
        }
    }

    /// The default learning rate for pretrained weights.
    pub fn tuning_lr(self) -> f64 {
        match self {
            Self::ResNet(_) => 3e-4,
            Self::Vit(_) => 1e-4,
        }
    }

    pub fn build(self, classes: usize, vb: VarBuilder) -> Result<Model> {
        Ok(match self {
            Self::ResNet(config) => {
                Model::ResNet(Box::new(ResNet::new(config.classes(classes), vb)?))
            }
            Self::Vit(config) => Model::Vit(Box::new(Vit::new(config.classes(classes), vb)?)),
        })
    }
}

pub enum Model {
    ResNet(Box<ResNet>),
    Vit(Box<Vit>),
}

impl Model {
    /// The logits for an evaluation.
    pub fn logits(&self, images: &Tensor) -> Result<Tensor> {
        match self {
            Self::ResNet(model) => model.forward_t(images, false),
            Self::Vit(model) => model.forward(images),
        }
    }

    /// The logits for training on the `images` of a `batch`, from which any dropout draws.
    pub fn training_logits(&self, images: &Tensor, batch: &Batch) -> Result<Tensor> {
        match self {
            Self::ResNet(model) => model.forward_t(images, true),
            Self::Vit(model) => model.with_dropout(&batch.generator()).forward(images),
        }
    }
}
