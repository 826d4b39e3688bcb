//! Cuts a thread's work into segments: this crate's ops, and the gaps between them.
//!
//! candle's ops cannot be watched. A gap counts as theirs if a tensor or a gradient passes to or from
//! candle at one of its ends.

use crate::kernels::runtime::capture::is_capturing;
use crate::kernels::runtime::clock::Mark;
use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use std::cell::RefCell;

pub const STOCK_OPS: &str = "candle's ops";
pub const STOCK_SUM: &str = "candle's sum for a weight";
pub const OTHER: &str = "other";

/// The row of a profile that a segment belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub name: &'static str,
    pub is_backward: bool,
    pub shape: Shape,
}

/// A stretch of time, which lasts until the next segment starts.
pub struct Segment {
    pub start: Mark,
    pub label: Label,
    pub bytes: usize,
}

struct Recorder {
    device: Device,
    segments: Vec<Segment>,
    /// How many spans are open. An op that is made of others counts as one.
    depth: usize,
    failure: Option<Error>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

impl Recorder {
    fn begin(&mut self, name: &'static str, is_backward: bool, shape: Shape) {
        match Mark::now(&self.device) {
            Ok(start) => self.segments.push(Segment {
                start,
                label: Label {
                    name,
                    is_backward,
                    shape,
                },
                bytes: 0,
            }),
            Err(error) => self.failure = Some(error),
        }
    }

    fn begin_gap(&mut self) {
        self.begin(OTHER, false, ().into());
    }

    /// Names the latest gap after a tensor at one of its ends, unless it has a name already.
    fn name_gap(&mut self, name: &'static str, is_backward: bool, tensor: &Tensor) {
        let gap = self.segments.iter_mut().nth_back(self.depth.min(1));
        if let Some(gap) = gap.filter(|gap| gap.label.name == OTHER) {
            gap.label = Label {
                name,
                is_backward,
                shape: tensor.shape().clone(),
            };
            gap.bytes = tensor.elem_count() * tensor.dtype().size_in_bytes();
        }
    }
}

/// Runs `action` if this thread is taking a profile. A capture runs no kernel, so it has nothing to time.
fn with<R>(action: impl FnOnce(&mut Recorder) -> R) -> Option<R> {
    RECORDER.with_borrow_mut(|recorder| recorder.as_mut().filter(|_| !is_capturing()).map(action))
}

/// Runs `work` and returns its segments, of which the last only marks the end.
pub fn record<R>(device: &Device, work: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Segment>)> {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            RECORDER.take();
        }
    }
    if RECORDER.with_borrow(Option::is_some) {
        bail!("profile: this thread is taking a profile already; take one at a time");
    }
    RECORDER.set(Some(Recorder {
        device: device.clone(),
        segments: Vec::new(),
        depth: 0,
        failure: None,
    }));
    let _leave = Leave;
    with(Recorder::begin_gap);
    let result = work()?;
    with(Recorder::begin_gap);
    let Some(recorder) = RECORDER.take() else {
        return Ok((result, Vec::new()));
    };
    match recorder.failure {
        Some(error) => Err(error),
        None => Ok((result, recorder.segments)),
    }
}

/// An op's segment, which ends when this is dropped.
#[must_use]
pub struct Span {
    is_open: bool,
}

impl Span {
    fn open(name: &'static str, is_backward: bool, shape: &Shape) -> Self {
        let opened = with(|recorder| {
            recorder.depth += 1;
            if recorder.depth == 1 {
                recorder.begin(name, is_backward, shape.clone());
            }
        });
        Self {
            is_open: opened.is_some(),
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if self.is_open {
            with(|recorder| {
                recorder.depth -= 1;
                if recorder.depth == 0 {
                    recorder.begin_gap();
                }
            });
        }
    }
}

/// Opens the segment of an op's forward pass. The shape of `tensor` tells the op's calls apart.
pub fn span(name: &'static str, tensor: &Tensor) -> Span {
    Span::open(name, false, tensor.shape())
}

/// Opens the segment of an op's backward pass.
pub fn backward_span(name: &'static str, shape: &Shape) -> Span {
    Span::open(name, true, shape)
}

/// Opens the segment of an optimizer's step.
pub fn step_span() -> Span {
    Span::open("optimizer step", false, &().into())
}

/// The label of the op that is running.
pub fn current() -> Option<Label> {
    let label = with(|recorder| match recorder.segments.last() {
        Some(segment) if recorder.depth > 0 => Some(segment.label.clone()),
        _ => None,
    });
    label.flatten()
}

/// Adds results or gradients to the bytes of the op that is running.
pub fn count<'a>(tensors: impl Iterator<Item = (&'a Shape, DType)>) {
    with(|recorder| {
        if let Some(segment) = recorder.segments.last_mut().filter(|_| recorder.depth > 0) {
            segment.bytes += tensors
                .map(|(shape, dtype)| shape.elem_count() * dtype.size_in_bytes())
                .sum::<usize>();
        }
    });
}

/// Notes that the op which is running has taken the result of an op of candle's.
pub fn took_from_candle(tensor: &Tensor) {
    with(|recorder| recorder.name_gap(STOCK_OPS, false, tensor));
}

/// candle is about to add a variable's gradient to its store.
pub fn gave_to_candle(grad: &Tensor) {
    with(|recorder| {
        if recorder.depth == 0 {
            recorder.begin_gap();
            recorder.name_gap(STOCK_SUM, true, grad);
        }
    });
}

/// Backward comes back from candle, with the gradient of `tensor`.
pub fn got_from_candle(tensor: &Tensor) {
    with(|recorder| {
        if recorder.depth == 0 {
            // A sum for a weight is one addition, so whatever else came before this was an op's backward.
            if let Some(gap) = recorder
                .segments
                .last_mut()
                .filter(|gap| gap.label.name == STOCK_SUM)
            {
                gap.label.name = OTHER;
            }
            recorder.name_gap(STOCK_OPS, true, tensor);
            recorder.begin_gap();
        }
    });
}
