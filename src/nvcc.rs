//! Finding nvcc, for the diagnosis and for `build.rs`, which includes this file.

use std::path::Path;
use std::process::Command;

/// Each may name the toolkit's folder.
pub const TOOLKIT_VARIABLES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];

/// The release of its toolkit, such as "13.0", if `nvcc` runs.
pub fn release(nvcc: &Path) -> Option<String> {
    let text = String::from_utf8(Command::new(nvcc).arg("--version").output().ok()?.stdout).ok()?;
    Some(text.split_once("release ")?.1.split(',').next()?.into())
}
