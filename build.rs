//! Compiles each `cuda/*.cu` to a fat binary that the library embeds.

#[path = "src/nvcc.rs"]
mod nvcc;

use nvcc::{TOOLKIT_VARIABLES, release};
use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const OLDEST_GPU: u32 = 75;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_some()
        && let Err(message) = compile_kernels()
    {
        eprintln!("{message}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compile_kernels() -> Result<(), String> {
    println!("cargo::rerun-if-changed=cuda");
    for variable in TOOLKIT_VARIABLES.iter().chain(&["NVCC", "CUDA_COMPUTE_CAP"]) {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let (nvcc, toolkit) = find_nvcc()?;
    let capabilities = compute_capabilities()?;
    println!("cargo::rustc-env=CANDLE_APEX_TOOLKIT={toolkit}");
    println!("cargo::rustc-env=CANDLE_APEX_OLDEST_GPU={}", capabilities.first().unwrap_or(&OLDEST_GPU));

    let sources = std::fs::read_dir("cuda").map_err(|e| format!("cannot list cuda/: {e}"))?;
    let mut jobs = Vec::new();
    for source in sources.flatten().map(|entry| entry.path()) {
        let (Some(name), Some("cu")) = (source.file_name(), source.extension().and_then(|e| e.to_str()))
        else {
            continue;
        };
        let job = Command::new(&nvcc)
            .args(["-fatbin", "-std=c++17", "-O3", "--expt-relaxed-constexpr"])
            .args(capabilities.iter().flat_map(|&sm| targets(sm, name == "attention.cu")))
            .arg(&source)
            .arg("-o")
            .arg(out_dir.join(name).with_extension("fatbin"))
            .spawn()
            .map_err(|e| format!("cannot run {}: {e}", nvcc.display()))?;
        jobs.push((source, job));
    }
    for (source, mut job) in jobs {
        if !job.wait().is_ok_and(|status| status.success()) {
            return Err(format!("nvcc failed on {}; its messages are above", source.display()));
        }
    }
    Ok(())
}

/// Machine code for the GPU, and PTX so that a newer one can still run the program. Hopper's own
/// matrix instructions need a target whose PTX runs nowhere else.
fn targets(sm: u32, uses_wgmma: bool) -> Vec<String> {
    if sm == 90 && uses_wgmma {
        return vec![
            "-gencode=arch=compute_90a,code=sm_90a".into(),
            "-gencode=arch=compute_90,code=compute_90".into(),
        ];
    }
    vec![format!("-gencode=arch=compute_{sm},code=[sm_{sm},compute_{sm}]")]
}

/// As the driver counts them: 13000 for 13.0.
fn toolkit_version(nvcc: &Path) -> Option<u32> {
    let release = release(nvcc)?;
    let (major, minor) = release.split_once('.')?;
    Some(1000 * major.parse::<u32>().ok()? + 10 * minor.parse::<u32>().ok()?)
}

/// With its toolkit's version.
fn find_nvcc() -> Result<(PathBuf, u32), String> {
    let in_toolkits = TOOLKIT_VARIABLES
        .iter()
        .filter_map(env::var_os)
        .chain(["/usr/local/cuda".into()])
        .map(|root| Path::new(&root).join("bin/nvcc"));
    env::var_os("NVCC")
        .map(PathBuf::from)
        .into_iter()
        .chain(["nvcc".into()])
        .chain(in_toolkits)
        .find_map(|nvcc| toolkit_version(&nvcc).map(|version| (nvcc, version)))
        .ok_or_else(|| {
            "the `cuda` feature needs nvcc, which is neither on PATH nor under CUDA_HOME: \
             install the CUDA toolkit and put its bin folder on PATH, or build without the feature"
                .into()
        })
}

/// `CUDA_COMPUTE_CAP`, which candle reads too, or else every GPU in this machine.
fn compute_capabilities() -> Result<BTreeSet<u32>, String> {
    let listed = env::var("CUDA_COMPUTE_CAP").unwrap_or_else(|_| {
        let query =
            Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]).output();
        let answer = query.ok().filter(|output| output.status.success());
        answer.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into())
    });
    let capabilities: BTreeSet<u32> = listed
        .split_whitespace()
        .filter_map(|word| word.replace(|c: char| !c.is_ascii_digit(), "").parse().ok())
        .filter(|&sm| sm >= OLDEST_GPU)
        .collect();
    if capabilities.is_empty() {
        return Err(format!(
            "found no GPU of compute capability 7.5 or newer to compile for (saw {:?}): \
             set CUDA_COMPUTE_CAP, for example to 90 for an H100",
            listed.trim()
        ));
    }
    Ok(capabilities)
}
