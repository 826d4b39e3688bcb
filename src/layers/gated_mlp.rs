//! The gated MLP of a Llama and its relatives.

use super::linear::Linear;
use crate::ops::{GatedActivation, Gelu};
use candle_core::{Module, Result, Tensor};

/// `down(activation(gate(xs), up(xs)))`, in the fastest form that its activation has.
#[derive(Clone, Debug)]
pub struct GatedMlp {
    gate_up: GateUp,
    down: Linear,
    activation: GatedActivation,
}

#[derive(Clone, Debug)]
enum GateUp {
    Apart { gate: Linear, up: Linear },
    Joined(Linear),
}

impl GatedMlp {
    /// The MLP of these three layers.
    pub fn new(gate: Linear, up: Linear, down: Linear, activation: GatedActivation) -> Self {
        Self {
            gate_up: GateUp::Apart { gate, up },
            down,
            activation,
        }
    }

    /// An MLP in which one layer gives both the gate and `up`, as in Phi-3.
    pub fn joined(gate_up: Linear, down: Linear, activation: GatedActivation) -> Self {
        Self {
            gate_up: GateUp::Joined(gate_up),
            down,
            activation,
        }
    }

    /// The width of its hidden layer, on this rank.
    pub fn hidden_width(&self) -> Result<usize> {
        self.down.weight().dim(1)
    }
}

impl Module for GatedMlp {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let down = &self.down;
        match (&self.gate_up, self.activation) {
            (GateUp::Apart { gate, up }, GatedActivation::Silu) => {
                Linear::forward_swiglu([gate, up, down], xs)
            }
            (GateUp::Apart { gate, up }, GatedActivation::Gelu(Gelu::Tanh)) => {
                Linear::forward_geglu([gate, up, down], xs)
            }
            (GateUp::Apart { gate, up }, activation) => {
                let [gate, up] = Linear::forward_all([gate, up], xs)?;
                down.forward(&activation.apply(&gate, &up)?)
            }
            (GateUp::Joined(gate_up), activation) => {
                down.forward(&activation.apply_joined(&gate_up.forward(xs)?)?)
            }
        }
    }
}
