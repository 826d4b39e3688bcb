//! How each of attention's kernels is launched. It must agree with the lists of kernels in
//! `cuda/attention/flash.cu`.

use crate::kernels::IS_HOPPER;
use crate::kernels::attention::flash::Scoring;
use crate::kernels::runtime::cuda::tensor_map::{TILE, TILE_BYTES};

/// The forward kernel, or one of the backward kernels, named by the gradients that it computes.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    Forward,
    Queries,
    KeysAndValues,
    Keys,
    Values,
}

impl Kernel {
    /// The backward kernels that follow `Queries`. For the largest heads, the registers cannot hold
    /// the gradients of both keys and values.
    pub fn for_keys(size: usize) -> &'static [Self] {
        match panels(size) {
            4 => &[Self::Keys, Self::Values],
            _ => &[Self::KeysAndValues],
        }
    }

    /// Whether a block keeps some keys and walks over the queries, rather than the reverse.
    pub fn owns_keys(self) -> bool {
        !matches!(self, Self::Forward | Self::Queries)
    }
}

/// The number of tiles, side by side, that hold a head.
fn panels(size: usize) -> usize {
    size.div_ceil(TILE).next_power_of_two()
}

pub struct Plan {
    kernel: Kernel,
    panels: usize,
    /// Whether there is a mask, a soft cap or dropout.
    has_options: bool,
    /// The number of tiles in a step.
    height: usize,
    /// The size of an element of the mask, if there is one.
    mask_bytes: Option<usize>,
    pub warpgroups: usize,
    /// The length of the ring buffer.
    pub slots: usize,
}

impl Plan {
    /// Shortens the ring, and then takes fewer warpgroups, until the plan fits in shared memory.
    /// Returns `None` if it never does.
    pub fn new(
        kernel: Kernel,
        scoring: &Scoring,
        size: usize,
        max_shared_bytes: usize,
    ) -> Option<Self> {
        let mask_bytes = scoring
            .mask
            .as_ref()
            .map(|mask| mask.dtype().size_in_bytes());
        let panels = panels(size);
        let has_options =
            mask_bytes.is_some() || scoring.cap.is_some() || scoring.dropout.is_some();
        let mut plan = Self {
            kernel,
            panels,
            has_options,
            height: 1,
            mask_bytes,
            warpgroups: 1,
            slots: 4,
        };
        if IS_HOPPER {
            plan.tune_for_hopper();
        }
        while plan.shared_bytes() > max_shared_bytes {
            if plan.slots > plan.fewest_slots() {
                plan.slots -= 1;
            } else if plan.warpgroups > 1 {
                plan.warpgroups -= 1;
                plan.slots = 4;
            } else {
                return None;
            }
        }
        Some(plan)
    }

    fn fewest_slots(&self) -> usize {
        match (self.kernel, self.panels) {
            // The ring of the smallest heads has a fixed length.
            (_, 1) => 4,
            // This kernel takes both items of a step before it releases the last item of the step
            // before.
            (Kernel::KeysAndValues, _) => 3,
            _ => 2,
        }
    }

    fn tune_for_hopper(&mut self) {
        let (height, warpgroups, slots) = match (self.kernel, self.panels, self.has_options) {
            (_, 1, _) => (1, 1, 4),
            (Kernel::Forward, 2, false) => (2, 3, 4),
            (Kernel::Forward, 2, true) => (1, 3, 4),
            (Kernel::Queries, 2, false) => (2, 2, 4),
            (Kernel::Queries, 2, true) => (1, 3, 3),
            _ => (1, 2, 4),
        };
        self.height = height;
        self.warpgroups = warpgroups;
        self.slots = slots;
    }

    pub fn kernel_name(&self, dtype: &str) -> String {
        let name = match self.kernel {
            Kernel::Forward => "forward",
            Kernel::Queries => "backward_q",
            Kernel::KeysAndValues => "backward_kv",
            Kernel::Keys => "backward_k",
            Kernel::Values => "backward_v",
        };
        let suffix = if self.has_options { "_options" } else { "" };
        format!("{name}_{dtype}_{}{suffix}", self.panels)
    }

    /// A block's shared memory, as `cuda/attention/flash/block.cuh` lays it out.
    pub fn shared_bytes(&self) -> usize {
        const ALIGNMENT: usize = 1024;
        let head_bytes = self.panels * TILE_BYTES;
        let owned_operands = if matches!(self.kernel, Kernel::Forward | Kernel::Values) {
            1
        } else {
            2
        };
        let stats_bytes = if self.kernel.owns_keys() {
            TILE * size_of::<[f32; 3]>()
        } else {
            0
        };
        // Each of a warpgroup's four warps has a part of the mask for each tile of a step.
        let mask_bytes = match self.mask_bytes {
            Some(element_bytes) => 4 * self.height * (element_bytes + 1) * 1024,
            None => 0,
        };
        let warpgroup_bytes = owned_operands * head_bytes + mask_bytes;
        let slot_bytes = self.height * head_bytes + stats_bytes;
        ALIGNMENT + self.warpgroups * warpgroup_bytes + self.slots * slot_bytes
    }
}
