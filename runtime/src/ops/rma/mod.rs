//! One-sided operations, at the origin.
//!
//! An access is first checked ([`check`]). If this rank has mapped the target's part, this CPU does the access
//! ([`mapped`]). Otherwise it is posted to the core ([`posted`]), which has the RDMA device do it or sends RMA
//! requests. [`put_get`] and [`accumulate`] make that choice.

mod accumulate;
mod batch;
mod check;
mod counters;
mod fast_first;
pub(crate) mod flush;
mod lock;
mod mapped;
mod part;
mod posted;
mod put_get;
pub(crate) mod region;
mod rounds;
mod update_order;

pub(crate) use self::accumulate::Scaled;
pub(crate) use self::batch::Operations;
pub(crate) use self::check::Locate;
pub(crate) use self::fast_first::FastFirst;
pub(crate) use self::flush::Flush;
pub(crate) use self::lock::{HeldLock, LockOp};
use self::mapped::{LockWait, MappedPart, perform, publish};
use self::part::{NO_DATA, nowhere};
pub(crate) use self::part::{PartView, WindowPart};
pub(crate) use self::rounds::Rounds;
use self::update_order::UpdateOrder;
