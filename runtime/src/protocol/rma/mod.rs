//! One-sided operations.
//!
//! What the origin's CPU or device cannot do directly goes as a *request*: a frame that the target applies and
//! answers. Accesses, batches, layouts, locks and the release of a window share one stream of requests on each link.
//! The target applies them in order, so nothing overtakes, and a response needs no id.

pub(crate) mod origin;
pub(crate) mod target;
