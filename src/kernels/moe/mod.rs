//! The kernels of a mixture of experts: sorting the picks, the grouped products, and the steps
//! between them.

pub mod dispatch;
pub mod glu;
pub mod grouped;
pub mod sum_picks;
