//! Sorts the tokens' picks by expert, so that each expert gets one run of rows. The host never
//! learns the runs' lengths from a GPU.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;

use crate::kernels::dense;
use candle_core::{Result, Tensor, bail};

/// A GPU counts the picks of all experts in one block's shared memory.
pub const MAX_EXPERTS: usize = 8192;

/// Kernels count rows in signed 32 bits, and may add a tile to the count.
const MAX_ROWS: usize = 1 << 30;

/// The order of the rows that the experts take. There is one row for each pick of each token, and
/// an expert's rows keep the order of their tokens. All tensors are u32.
#[derive(Clone)]
pub struct Dispatch {
    /// The row of each pick, as `[tokens, picks]`.
    pub rows: Tensor,
    /// The pick of each row, counting all tokens' picks. It undoes `rows`.
    pub picks: Tensor,
    /// The token of each row.
    pub tokens: Tensor,
    /// The expert of each row.
    pub experts: Tensor,
    /// The first row of each expert, and then the number of rows.
    pub offsets: Tensor,
    #[cfg(feature = "cuda")]
    pub(super) schedule: Option<cuda::Schedule>,
}

impl Dispatch {
    /// Sorts `picked`, which are checked indices `[tokens, picks]` below `expert_count`.
    pub fn new(picked: &Tensor, expert_count: usize) -> Result<Self> {
        if picked.elem_count() > MAX_ROWS {
            bail!(
                "Experts: the tokens make {} picks; give at most 2^30 at a time",
                picked.elem_count()
            );
        }
        on_device!(picked.device(), dispatch(&dense(picked)?, expert_count))
    }

    pub fn row_count(&self) -> usize {
        self.rows.elem_count()
    }

    pub fn expert_count(&self) -> usize {
        self.offsets.elem_count() - 1
    }
}
