//! Chooses cuBLASLt's algorithm for a product, and remembers it.
//!
//! The algorithm is the heuristic's first choice that has no known fault. It is never chosen by
//! timing, so that every run gives the same bits.

use super::faults;
use super::problem::{Descriptors, Problem, Status};
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as Handle, cublasLtMatmulHeuristicResult_t as Choice,
};
use foldhash::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{LazyLock, Mutex, PoisonError};

/// The cache is emptied at this size, or sequence lengths that keep changing would fill memory.
const MAX_CACHED: usize = 4096;

/// How many of the heuristic's choices are examined for one that has no known fault.
const MAX_CHOICES: usize = 8;

#[derive(Default)]
struct Library {
    /// The address of each GPU's handle, which any thread may use and which is never destroyed.
    handles: HashMap<usize, usize>,
    algorithms: HashMap<Problem, Choice>,
}

static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(Mutex::default);

/// Returns the GPU's handle and the algorithm. The problem's GPU must be current on this thread.
pub fn choose(problem: &Problem, descriptors: &Descriptors) -> Status<(Handle, Choice)> {
    let mut library = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
    let address = match library.handles.entry(problem.ordinal) {
        Entry::Occupied(entry) => *entry.get(),
        Entry::Vacant(entry) => *entry.insert(result::create_handle()?.expose_provenance()),
    };
    let handle = with_exposed_provenance_mut(address);
    if let Some(&choice) = library.algorithms.get(problem) {
        return Ok((handle, choice));
    }
    let choice = first_sound_choice(handle, problem, descriptors)?;
    if library.algorithms.len() >= MAX_CACHED {
        library.algorithms.clear();
    }
    library.algorithms.insert(*problem, choice);
    Ok((handle, choice))
}

/// The heuristic's best algorithm that has no known fault. Some products in FP8 are offered only
/// faulty ones, and the best of those is then split fewer ways.
fn first_sound_choice(
    handle: Handle,
    problem: &Problem,
    descriptors: &Descriptors,
) -> Status<Choice> {
    let choices = offered_choices(handle, problem, descriptors)?;
    let depth = problem.a.matrices.columns;
    for choice in &choices {
        if !faults::loses_terms(&choice.algo, depth)? {
            return Ok(*choice);
        }
    }
    for mut choice in choices {
        while faults::drop_one_split(&mut choice.algo)? {
            if !faults::loses_terms(&choice.algo, depth)?
                && let Some(checked) = check(handle, descriptors, &choice.algo)
            {
                return Ok(checked);
            }
        }
    }
    Err(CublasError(
        sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED,
    ))
}

/// The algorithm with the workspace that it needs, or `None` if the library cannot run it.
fn check(
    handle: Handle,
    descriptors: &Descriptors,
    algorithm: &sys::cublasLtMatmulAlgo_t,
) -> Option<Choice> {
    // SAFETY: a choice is plain numbers, and zero is a valid state.
    let mut choice: Choice = unsafe { std::mem::zeroed() };
    // SAFETY: the handle and all descriptors are alive, and the library writes only to `choice`.
    let status = unsafe {
        sys::cublasLtMatmulAlgoCheck(
            handle,
            descriptors.operation.raw,
            descriptors.b.raw,
            descriptors.a.raw,
            descriptors.out.raw,
            descriptors.out.raw,
            algorithm,
            &raw mut choice,
        )
    };
    // The library fills in everything but the algorithm.
    choice.algo = *algorithm;
    status.result().is_ok().then_some(choice)
}

/// What the heuristic offers, best first.
fn offered_choices(
    handle: Handle,
    problem: &Problem,
    descriptors: &Descriptors,
) -> Status<Vec<Choice>> {
    let preference = problem.preference()?;
    let mut choices: Vec<Choice> = Vec::with_capacity(MAX_CHOICES);
    let mut count = 0;
    // SAFETY: the handle and all descriptors are alive. The library fills `count` entries of the
    // list, which has room for as many as it is asked for.
    unsafe {
        sys::cublasLtMatmulAlgoGetHeuristic(
            handle,
            descriptors.operation.raw,
            descriptors.b.raw,
            descriptors.a.raw,
            descriptors.out.raw,
            descriptors.out.raw,
            preference.raw,
            MAX_CHOICES as i32,
            choices.as_mut_ptr(),
            &raw mut count,
        )
        .result()?;
        choices.set_len(count as usize);
    }
    choices.retain(|choice| choice.state.result().is_ok());
    Ok(choices)
}
