//! Sums down columns and over whole tensors, running sums, and the largest values of rows.

pub mod columns;
pub mod l2norm;
pub mod sample;
pub mod scan;
pub mod top_k;
