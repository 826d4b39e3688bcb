//! Distillation from a teacher's logits.

use super::packing::{PackedSequences, checksum};
use super::reference::check_reference;
use super::sampling::sample;
use crate::autograd::no_grad;
use crate::data::Sequence;
use crate::device::check;
use crate::models::{Decoder, OutputLayer, Prompt, SamplingConfig};
use crate::ops::Fused;
use crate::train::loss::Loss;
use crate::train::objective::{Draw, Objective};
use candle_core::{Result, Tensor};

/// Trains a student to have a teacher's distribution at each token of the [`Sequence`]s' answers. The
/// two share a tokenizer, and may differ in all else. Only a chunk of their logits exists at a time.
///
/// Its metric is the student's `entropy`.
#[derive(Clone, Debug)]
pub struct Distillation {
    student: Decoder,
    teacher: Decoder,
    beta: f64,
    temperature: f64,
    sampling: Option<SamplingConfig>,
}

impl Distillation {
    /// Trains `student`. The `teacher` is on the same device.
    pub fn new(student: &Decoder, teacher: &Decoder) -> Self {
        Self {
            student: student.clone(),
            teacher: teacher.clone(),
            beta: 1.0,
            temperature: 1.0,
            sampling: None,
        }
    }

    setters! {
        /// At 0 the loss is KL(teacher ‖ student), and at 1, the default, KL(student ‖ teacher). In
        /// between, it is the Jensen-Shannon divergence that gives the teacher this weight.
        beta: f64,
        /// Both models' logits are divided by it. The default is 1.
        temperature: f64,
        /// With this, the student learns on answers that it samples itself, in the place of those
        /// that the examples have.
        sampling: Option<SamplingConfig>,
    }
}

impl Objective for Distillation {
    type Example = Sequence;
    type Row = Sequence;

    fn describe(&self, sequences: &[Sequence]) -> String {
        let mut text = format!(
            "distillation with beta {} at temperature {} on {} sequences (CRC {:08x})",
            self.beta,
            self.temperature,
            sequences.len(),
            checksum(sequences)
        );
        if let Some(sampling) = &self.sampling {
            text += &format!(", sampling {sampling}");
        }
        text
    }

    fn prepare(&self, draw: &Draw<Sequence>) -> Result<Vec<Sequence>> {
        let is_valid = (0.0..=1.0).contains(&self.beta);
        check::number("Distillation: beta", self.beta, "from 0 to 1", is_valid)?;
        check::positive("Distillation: temperature", self.temperature)?;
        check_reference("Distillation", &self.student, &self.teacher)?;
        let Some(sampling) = &self.sampling else {
            return Ok(draw.examples().cloned().collect());
        };
        let mut prompts = Vec::new();
        for (example, &seed) in draw.examples().zip(&draw.seeds) {
            prompts.push(Prompt::new(example.prompt(), seed));
        }
        let completions = sample(&self.student, &prompts, sampling, draw.world)?;
        let mut rows = Vec::new();
        for (prompt, completion) in prompts.iter().zip(completions) {
            rows.push(Sequence::new(&prompt.tokens, &completion.tokens)?);
        }
        Ok(rows)
    }

    fn targets(&self, row: &Sequence) -> usize {
        row.answer_len()
    }

    fn loss(&self, rows: &[Sequence]) -> Result<Loss> {
        let sequences = PackedSequences::new(rows, self.student.device())?;
        let teacher_hidden = no_grad(|| sequences.forward(&self.teacher)?.hidden())?.detach();
        let mut stream = sequences.forward(&self.student)?;
        let hidden = [&stream.hidden()?, &teacher_hidden];

        let settings = self.clone();
        let per_token = move |hidden: &[Tensor], _: &Tensor| {
            let student = settings.log_probs(settings.student.output_layer(), &hidden[0])?;
            let teacher =
                no_grad(|| settings.log_probs(settings.teacher.output_layer(), &hidden[1]))?;
            let divergence = divergence(&student, &teacher.detach(), settings.beta)?;
            let entropy = expectation(&student.detach(), &student.detach())?.neg()?;
            Ok(vec![divergence, entropy])
        };
        let output_layer = self.student.output_layer();
        let results = output_layer.in_chunks(&hidden, &sequences.targets, per_token)?;
        let loss = stream.with_side_loss(results[0].fused_mean_all()?)?;
        Ok(Loss::from(loss).metric("entropy", results[1].clone()))
    }
}

impl Distillation {
    fn log_probs(&self, layer: &OutputLayer, hidden: &Tensor) -> Result<Tensor> {
        let logits = layer.logits(hidden)?;
        logits
            .fused_affine(self.temperature.recip(), 0.0)?
            .fused_log_softmax(1)
    }
}

/// Each token's divergence, from log-probabilities `[tokens, vocabulary]`.
fn divergence(student: &Tensor, teacher: &Tensor, beta: f64) -> Result<Tensor> {
    let kl = |from: &Tensor, to: &Tensor| expectation(from, &from.fused_sub(to)?);
    if beta == 0.0 {
        return kl(teacher, student);
    }
    if beta == 1.0 {
        return kl(student, teacher);
    }
    // ln(eᵃ + eᵇ) is a + softplus(b − a), which does not underflow.
    let student_share = student.fused_affine(1.0, (1.0 - beta).ln())?;
    let teacher_share = teacher.fused_affine(1.0, beta.ln())?;
    let excess = teacher_share.fused_sub(&student_share)?.fused_softplus()?;
    let mixture = student_share.fused_add(&excess)?;
    let of_teacher = kl(teacher, &mixture)?.fused_affine(beta, 0.0)?;
    let of_student = kl(student, &mixture)?.fused_affine(1.0 - beta, 0.0)?;
    of_teacher.fused_add(&of_student)
}

/// Each row's mean of `values` under the distribution that has these `log_probs`.
fn expectation(log_probs: &Tensor, values: &Tensor) -> Result<Tensor> {
    log_probs.fused_exp()?.fused_mul(values)?.fused_sum(1)
}
