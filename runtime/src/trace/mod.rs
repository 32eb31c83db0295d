//! A rank's timeline, in the Chrome trace format, and the totals of its profile.
//!
//! The [`Recorder`] lives under the endpoint's lock, and only notes events in memory. From time to time the driver
//! takes a [`Batch`] from it, and appends that to the [`TraceFile`], which all ranks share. So no step has to merge
//! anything at the end, and a job that is killed leaves what it had written.

#![forbid(unsafe_code)]

mod clock;
mod event;
mod file;
mod json;
mod names;
mod recorder;
mod totals;

pub(crate) use self::event::{Label, Message};
pub(crate) use self::file::TraceFile;
pub(crate) use self::names::phase_name;
pub(crate) use self::recorder::{Batch, Recorder, SpanId};
