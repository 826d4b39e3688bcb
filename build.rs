//! Compiles each `cuda/FAMILY/*.cu` to a fat binary that the library embeds.

#[path = "src/kernels/runtime/toolkit.rs"]
mod toolkit;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use toolkit::{OLDEST_GPU, TOOLKIT_VARIABLES, Target};

/// Tells cudarc which toolkit to assume, in place of the one that it would find.
const CUDARC_VERSION: &str = "CUDARC_CUDA_VERSION";

/// If this variable is set, Hopper gets the attention and product kernels of other GPUs, so that
/// those can be tested on it.
const PORTABLE_ATTENTION: &str = "CANDLE_APEX_PORTABLE_ATTENTION";

/// The sources that have kernels for Hopper's own instructions.
const WGMMA_SOURCES: [&str; 4] = [
    "cuda/attention/flash.cu",
    "cuda/matmul/fused.cu",
    "cuda/moe/grouped.cu",
    "cuda/recurrent/delta_rule.cu",
];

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
    let settings = [
        "NVCC",
        "NVCC_CCBIN",
        "CUDA_COMPUTE_CAP",
        CUDARC_VERSION,
        PORTABLE_ATTENTION,
    ];
    for variable in TOOLKIT_VARIABLES.iter().chain(&settings) {
        println!("cargo::rerun-if-env-changed={variable}");
    }

    let nvcc = find_nvcc()?;
    let target = find_target()?;
    let name_nvcc = |problem: String| format!("{}: {problem}", nvcc.path.display());
    target.check_toolkit(nvcc.version).map_err(name_nvcc)?;
    if env::var_os(CUDARC_VERSION).is_none() {
        toolkit::check_known_to_cudarc(nvcc.version).map_err(name_nvcc)?;
    }

    println!("cargo::rustc-env=CANDLE_APEX_TOOLKIT={}", nvcc.version);
    println!("cargo::rustc-env=CANDLE_APEX_TARGET={target}");
    let uses_wgmma = target.sm == 90 && env::var_os(PORTABLE_ATTENTION).is_none();
    if uses_wgmma {
        println!("cargo::rustc-env=CANDLE_APEX_HOPPER=1");
    }

    // All sources are compiled at once.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let mut jobs = Vec::new();
    for source in kernel_sources().map_err(|e| format!("cannot list cuda/: {e}"))? {
        let has_wgmma = WGMMA_SOURCES.iter().any(|path| source == Path::new(path));
        let output = out_dir.join(&source).with_extension("fatbin");
        let folder = output.parent().unwrap_or(&out_dir);
        std::fs::create_dir_all(folder)
            .map_err(|e| format!("cannot create {}: {e}", folder.display()))?;
        let job = nvcc
            .command()
            .arg(gencode(target.sm, uses_wgmma && has_wgmma))
            .arg(&source)
            .arg("-o")
            .arg(output)
            .spawn()
            .map_err(|e| format!("cannot run {}: {e}", nvcc.path.display()))?;
        jobs.push((source, job));
    }
    for (source, mut job) in jobs {
        if !job.wait().is_ok_and(|status| status.success()) {
            return Err(format!(
                "nvcc failed on {}; its messages are above",
                source.display()
            ));
        }
    }
    Ok(())
}

/// The `.cu` files in each family's folder.
fn kernel_sources() -> std::io::Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for family in std::fs::read_dir("cuda")? {
        let family = family?.path();
        if !family.is_dir() {
            continue;
        }
        for file in std::fs::read_dir(family)? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == "cu") {
                sources.push(path);
            }
        }
    }
    Ok(sources)
}

/// Asks for machine code for the GPU, and for PTX for the newer GPUs that candle's kernels may run
/// on. Hopper's own instructions need a target that runs nowhere else, but so does candle's build
/// for Hopper.
fn gencode(sm: u32, uses_wgmma: bool) -> String {
    if uses_wgmma {
        "-gencode=arch=compute_90a,code=sm_90a".into()
    } else {
        format!("-gencode=arch=compute_{sm},code=[sm_{sm},compute_{sm}]")
    }
}

struct Nvcc {
    path: PathBuf,
    /// Its toolkit's version as the driver counts versions: 13000 for 13.0.
    version: u32,
}

impl Nvcc {
    /// `None` if no nvcc runs at `path`.
    fn at(path: PathBuf) -> Option<Self> {
        let release = toolkit::release(&path)?;
        let (major, minor) = release.split_once('.')?;
        let version = 1000 * major.parse::<u32>().ok()? + 10 * minor.parse::<u32>().ok()?;
        Some(Self { path, version })
    }

    /// A command with the flags that all sources share.
    fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.args([
            "-fatbin",
            "-std=c++17",
            "-O3",
            "--expt-relaxed-constexpr",
            "-Icuda",
        ]);
        // candle's build does the same, for a default compiler that is too new for the toolkit.
        if let Some(host_compiler) = env::var_os("NVCC_CCBIN") {
            command.args(["-allow-unsupported-compiler", "-ccbin"]);
            command.arg(host_compiler);
        }
        // On Windows nvcc preprocesses with MSVC, which by default hands `__VA_ARGS__` to another
        // macro as one argument. The macros that declare the kernels need the standard behaviour.
        if cfg!(windows) {
            command.arg("-Xcompiler=/Zc:preprocessor");
        }
        command
    }
}

/// Tries `NVCC`, then the path, then the toolkit's usual folders.
fn find_nvcc() -> Result<Nvcc, String> {
    let mut candidates = Vec::new();
    if let Some(named) = env::var_os("NVCC") {
        candidates.push(PathBuf::from(named));
    }
    candidates.push(PathBuf::from("nvcc"));
    candidates.extend(toolkit::toolkit_bins().map(|bin| bin.join("nvcc")));
    candidates.into_iter().find_map(Nvcc::at).ok_or_else(|| {
        "the `cuda` feature needs nvcc, which is neither on PATH nor under CUDA_HOME: \
         install the CUDA toolkit and put its bin folder on PATH, or build without the feature"
            .into()
    })
}

/// Reads `CUDA_COMPUTE_CAP`, or else asks for this machine's first GPU. candle compiles for that
/// GPU, so our kernels need run on no other.
fn find_target() -> Result<Target, String> {
    let named = match env::var("CUDA_COMPUTE_CAP") {
        Ok(named) => named,
        Err(_) => first_gpu_capability().unwrap_or_default(),
    };
    match Target::parse(&named) {
        Some(target) if target.sm >= OLDEST_GPU => Ok(target),
        _ => Err(format!(
            "found no GPU of compute capability 7.5 or newer to compile for (saw {named:?}): \
             set CUDA_COMPUTE_CAP to one number, for example to 90 for an H100"
        )),
    }
}

/// The compute capability of this machine's first GPU, such as "90".
fn first_gpu_capability() -> Option<String> {
    let output = Command::new("nvidia-smi")
        .args(["--query-gpu=compute_cap", "--format=csv,noheader"])
        .output()
        .ok()?;
    if !output.status.success() {
        return None;
    }
    let text = String::from_utf8_lossy(&output.stdout);
    Some(text.lines().next()?.replace('.', ""))
}
