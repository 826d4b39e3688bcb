//! When a backward pass and its averaging ran.

use super::reduction::Timing;
use crate::kernels::clock::Mark;
use candle_core::Result;
use serde_json::json;

/// What [`DataParallel::trace`](super::DataParallel::trace) measured on this rank.
#[derive(Clone, Debug)]
pub struct Trace {
    rank: usize,
    /// In seconds from the start of the pass, as are the buckets' starts and ends.
    pass_end: f64,
    buckets: Vec<(usize, f64, f64)>,
}

impl Trace {
    /// Waits for the device to reach the marks.
    pub(super) fn new(rank: usize, origin: &Mark, pass_end: &Mark, buckets: &[Timing]) -> Result<Self> {
        let read = |Timing { bytes, start, end }: &Timing| {
            Ok((*bytes, start.seconds_since(origin)?, end.seconds_since(origin)?))
        };
        Ok(Self {
            rank,
            pass_end: pass_end.seconds_since(origin)?,
            buckets: buckets.iter().map(read).collect::<Result<_>>()?,
        })
    }

    /// JSON in the Trace Event format, which Perfetto opens, with a track for the pass and one for the buckets.
    pub fn to_trace_json(&self) -> String {
        let event = |name: &str, track: usize, (bytes, start, end): (usize, f64, f64)| {
            json!({
                "name": name, "ph": "X", "pid": self.rank, "tid": track,
                "ts": start * 1e6, "dur": (end - start) * 1e6, "args": {"bytes": bytes},
            })
        };
        let mut events = vec![event("backward", 1, (0, 0.0, self.pass_end))];
        events.extend(self.buckets.iter().map(|&bucket| event("reduce", 2, bucket)));
        json!({"traceEvents": events, "displayTimeUnit": "ms"}).to_string()
    }
}
