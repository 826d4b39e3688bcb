//! The LoRA adapters of layers that share an input.
//!
//! Each adds `hidden · bᵀ` to its layer's result, where `hidden = scale · dropout(x) · aᵀ`.

use crate::kernels::elementwise::random::Dropout;
use crate::kernels::layout::join::join_rows;
use crate::kernels::matmul::fused::{FusedProduct, Right, STRETCH_ALIGNMENT, Stretch, Term};
use crate::kernels::matmul::operand::Operand;
use crate::kernels::matmul::product::{narrowed, operand, scaled_product_into};
use crate::kernels::matmul::thin::{self, Job, Part};
use crate::kernels::runtime::device::empty;
use crate::ops::pointwise::draw_dropout;
use crate::param::Adapter;
use candle_core::{DType, Result, Tensor};

pub struct LowRank {
    /// An entry for each layer, which is `None` if the layer has no adapter.
    branches: Vec<Option<Branch>>,
    /// Every adapter's `a`, one below the other, so that one pass over the input serves all.
    a: Tensor,
    /// Every adapter's hidden values, side by side. This and `a` have the dtype of products.
    hidden: Tensor,
    /// Whether there are zeros between the adapters, in both of those.
    has_gaps: bool,
}

/// One layer's adapter.
struct Branch {
    b: Tensor,
    scale: f64,
    /// Backward applies the same dropout again, so that only the input itself is kept.
    dropout: Option<Dropout>,
    /// The adapter's first row in the joint `a`.
    start: usize,
}

/// What one pass over the gradients of the layers' results gives.
pub struct ResultGrads {
    /// The gradient of every adapter's `dropout(x) · aᵀ`, side by side.
    pub hidden: Tensor,
    /// For each layer, the gradient of its adapter's `b`, if those were asked for.
    pub b: Vec<Option<Tensor>>,
}

impl Branch {
    fn rank(&self) -> usize {
        self.b.dims()[1]
    }

    /// This adapter's rows of the joint `a`, or of its gradient.
    fn rows_of(&self, joint: &Tensor) -> Result<Tensor> {
        joint.narrow(0, self.start, self.rank())
    }

    /// This adapter's columns of the joint hidden values, or of their gradient.
    fn columns_of(&self, joint: &Tensor) -> Result<Tensor> {
        joint.narrow(1, self.start, self.rank())
    }
}

impl LowRank {
    /// Computes the hidden values. At least one layer must have an adapter.
    pub fn new(adapters: &[Option<&Adapter>], x: &Tensor) -> Result<Self> {
        let x = operand(x)?;
        let mut branches = Vec::new();
        let mut all_a = Vec::new();
        let mut total_rank = 0;
        let mut has_gaps = false;
        for adapter in adapters {
            let Some(Adapter { a, b, rules, .. }) = adapter else {
                branches.push(None);
                continue;
            };
            let dropout = match rules.generator()? {
                Some(generator) => draw_dropout(rules.dropout, &generator)?,
                None => None,
            };
            let rank = a.var.dim(0)?;
            all_a.push(operand(&a.var)?);
            let gap = rank.next_multiple_of(STRETCH_ALIGNMENT) - rank;
            let start = total_rank;
            total_rank += rank;
            if dropout.is_some() && gap != 0 && FusedProduct::has_kernels(&x) {
                all_a.push(Tensor::zeros((gap, x.dim(1)?), x.dtype(), x.device())?);
                total_rank += gap;
                has_gaps = true;
            }
            branches.push(Some(Branch {
                b: b.var.as_detached_tensor(),
                scale: rules.scale,
                dropout,
                start,
            }));
        }
        let low_rank = Self {
            branches,
            a: join_rows(&all_a)?,
            hidden: new_joint(&x, total_rank, has_gaps)?,
            has_gaps,
        };
        low_rank.compute_hidden(&x)?;
        Ok(low_rank)
    }

    fn compute_hidden(&self, x: &Tensor) -> Result<()> {
        let scales = Vec::from_iter(self.branches().map(|branch| branch.scale));
        let share_a_scale = scales.iter().all(|&scale| scale == scales[0]);
        if share_a_scale && !self.has_dropout() {
            return scaled_product_into(&self.hidden, x, &self.a.t()?, scales[0]);
        }
        let mut jobs = Vec::new();
        for branch in self.branches() {
            jobs.push(Job {
                x: x.clone(),
                dropout: branch.dropout.as_ref(),
                by_row: Some(Part {
                    factor: branch.rows_of(&self.a)?.t()?,
                    out: branch.columns_of(&self.hidden)?,
                    scale: branch.scale,
                }),
                by_column: None,
            });
        }
        thin::run(&jobs)
    }

    fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.branches.iter().flatten()
    }

    fn has_dropout(&self) -> bool {
        self.branches().any(|branch| branch.dropout.is_some())
    }

    /// The term that the adapters add to the layers' results.
    pub fn term(&self) -> Result<Term> {
        let mut rights = Vec::new();
        for branch in &self.branches {
            rights.push(match branch {
                Some(branch) => Some(Right {
                    operand: Operand::unscaled(operand(&branch.b)?),
                    start: branch.start,
                }),
                None => None,
            });
        }
        let left = Operand::unscaled(self.hidden.clone());
        Ok(Term { left, rights })
    }

    /// Takes the gradient of each layer's result.
    pub fn result_grads(&self, dys: &[Tensor], wants_b: bool) -> Result<ResultGrads> {
        let dhidden = new_joint(&self.hidden, self.hidden.dim(1)?, self.has_gaps)?;
        let mut dbs = vec![None; dys.len()];
        let mut jobs = Vec::new();
        for (index, branch) in self.branches.iter().enumerate() {
            let Some(branch) = branch else { continue };
            let b = operand(&branch.b)?;
            let mut by_column = None;
            if wants_b {
                let db = empty(b.shape(), b.dtype(), b.device())?;
                dbs[index] = Some(db.clone());
                by_column = Some(Part {
                    factor: branch.columns_of(&self.hidden)?,
                    out: db,
                    scale: 1.0,
                });
            }
            jobs.push(Job {
                x: operand(&dys[index])?,
                dropout: None,
                by_row: Some(Part {
                    factor: b,
                    out: branch.columns_of(&dhidden)?,
                    scale: branch.scale,
                }),
                by_column,
            });
        }
        thin::run(&jobs)?;
        for db in dbs.iter_mut().flatten() {
            *db = narrowed(db.clone(), dys[0].dtype())?;
        }
        Ok(ResultGrads {
            hidden: dhidden,
            b: dbs,
        })
    }

    /// Adds the adapters' share to `dx`, the product that gives the input's gradient.
    pub fn add_input_grad(&self, dhidden: &Tensor, dx: &mut FusedProduct) -> Result<()> {
        dx.terms.push(Term {
            left: Operand::unscaled(dhidden.clone()),
            rights: vec![Some(Right::whole(Operand::unscaled(self.a.t()?)))],
        });
        for branch in self.branches() {
            if let Some(dropout) = &branch.dropout {
                dx.dropped.push(Stretch {
                    depth: branch.start..branch.start + branch.rank(),
                    dropout: dropout.clone(),
                });
            }
        }
        Ok(())
    }

    /// For each layer, the gradient of its adapter's `a`, in `dtype`.
    pub fn a_grads(
        &self,
        x: &Tensor,
        dhidden: &Tensor,
        dtype: DType,
    ) -> Result<Vec<Option<Tensor>>> {
        let x = operand(x)?;
        let joint = new_joint(&self.a, x.dim(1)?, self.has_gaps)?;
        if self.has_dropout() {
            let mut jobs = Vec::new();
            for branch in self.branches() {
                jobs.push(Job {
                    x: x.clone(),
                    dropout: branch.dropout.as_ref(),
                    by_row: None,
                    by_column: Some(Part {
                        factor: branch.columns_of(dhidden)?,
                        out: branch.rows_of(&joint)?.t()?,
                        scale: 1.0,
                    }),
                });
            }
            thin::run(&jobs)?;
        } else {
            // All adapters saw the same input, so one product serves every `a`.
            scaled_product_into(&joint, &dhidden.t()?, &x, 1.0)?;
        }
        let joint = narrowed(joint, dtype)?;
        let mut grads = Vec::new();
        for branch in &self.branches {
            grads.push(
                branch
                    .as_ref()
                    .map(|branch| branch.rows_of(&joint))
                    .transpose()?,
            );
        }
        Ok(grads)
    }
}

/// Room for a matrix of all adapters, with the rows, the dtype and the device of `like`.
fn new_joint(like: &Tensor, columns: usize, has_gaps: bool) -> Result<Tensor> {
    let shape = (like.dim(0)?, columns);
    if has_gaps {
        Tensor::zeros(shape, like.dtype(), like.device())
    } else {
        empty(shape, like.dtype(), like.device())
    }
}
