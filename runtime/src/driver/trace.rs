//! Starting and ending the spans of a traced rank, and the thread that writes their file.

use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use super::{Endpoint, exit};
use crate::trace::{Label, Recorder, SpanId, TraceFile};
use crate::warning::warn;
use crate::{Error, Result};

/// How much of its timeline a rank can lose by being killed.
const PERIOD: Duration = Duration::from_millis(100);

/// The ranks of a large job write less often, since they share one lock.
const PERIOD_PER_RANK: Duration = Duration::from_millis(2);

/// Its lock keeps the batches in order.
pub(super) struct TraceWriter(Mutex<TraceFile>);

impl Endpoint {
    /// Starts to trace one of so many `ranks`, which has yet to be used.
    pub fn start_tracing(&self, file: TraceFile, ranks: u32) -> Result<()> {
        static THREAD: Once = Once::new();
        let recorder = Box::new(Recorder::new(ranks as usize));
        self.with(|core| *core.recorder() = Some(recorder));
        _ = self.trace.set(TraceWriter(Mutex::new(file)));
        let (period, mut started) = (PERIOD.max(PERIOD_PER_RANK * ranks), Ok(()));
        THREAD.call_once(|| {
            let thread = std::thread::Builder::new().name("telpher-trace".into());
            let write = move || loop {
                std::thread::sleep(period);
                exit::open_endpoints().iter().for_each(|it| it.write_trace(false));
            };
            started = thread.spawn(write).map(drop);
        });
        started.map_err(|cause| Error::system("start the thread that writes the trace", cause))
    }

    #[inline(always)]
    pub fn is_traced(&self) -> bool {
        self.trace.get().is_some()
    }

    /// The caller must [end](Self::end_span) the span. `label` is called only if the endpoint is traced.
    #[inline(always)]
    pub fn begin_span(&self, label: impl FnOnce() -> Option<Label>) -> Option<SpanId> {
        if self.is_traced() { self.begin(label()?) } else { None }
    }

    #[inline(never)]
    fn begin(&self, label: Label) -> Option<SpanId> {
        self.lock().core.recorder().as_mut().map(|recorder| recorder.begin(label))
    }

    #[inline(never)]
    pub fn end_span(&self, span: SpanId) {
        if !self.is_forked_child()
            && let Some(recorder) = self.lock().core.recorder()
        {
            recorder.end(span);
        }
    }

    /// Appends what is new to the file. Recording ends with the last batch, or when a write fails.
    pub(super) fn write_trace(&self, is_last: bool) {
        let Some(TraceWriter(file)) = self.trace.get() else { return };
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        let batch = self.lock().core.recorder().as_mut().map(|it| it.take_batch(PERIOD, is_last));
        let Some(written) = batch.map(|batch| file.append(&batch)) else { return };
        if is_last || written.is_err() {
            *self.lock().core.recorder() = None;
        }
        drop(file);
        if let Err(error) = written {
            warn(format_args!("{error}; the rest of this rank's timeline is lost"));
        }
    }
}
