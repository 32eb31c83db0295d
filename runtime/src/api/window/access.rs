//! Choosing the way that an access goes, and the futures of those that go through the core.

use telpher_datatype::Plain;

use super::Target;
use super::mapped::{Mapped, publish};
use crate::Result;
use crate::driver::{Driven, Operation, Outline, outline_operations};
use crate::protocol::{
    AccessDescriptor, AccessPath, AnyDestination, AnySource, Core, Destination, OpId, PartAccess,
    Recipient, Stage, WaiterId,
};

/// From this mean length on, each run of a target's layout gets a work request of its own, and the
/// target's CPU has no part. Shorter runs are packed into frames. It is where the two ways cross on
/// soft-RoCE in an emulated machine: a put takes as long either way, and at half this length both a
/// put and a get are faster packed. `docs/performance.md` has the figures. No card has been measured.
const OFFLOADED_RUN: usize = 2 << 10;

impl<'a, T: Plain> Target<'a, T> {
    #[inline(always)]
    pub(super) fn mapped(self) -> Option<Mapped<'a>> {
        let PartAccess::Mapped(memory, open_flag) = &self.part.reach else { return None };
        Some(Mapped { shared: self.shared, memory, open_flag })
    }

    /// The way of a put or get to a part that is not mapped.
    pub(super) fn way(self, span: &AccessDescriptor<'_>) -> AccessPath {
        let runs = span.site.layout.map_or(0, |layout| layout.runs().max_count());
        match self.part.reach {
            PartAccess::Device(start) if runs <= span.len / OFFLOADED_RUN => {
                AccessPath::Device(start)
            }
            _ => AccessPath::Orders,
        }
    }

    /// Does a short access to a mapped part without waiting, if it can. Whatever stands in the way is
    /// left for the long way to wait for or report.
    #[inline(always)]
    pub(super) fn try_now(
        self,
        span: &AccessDescriptor<'_>,
        data: &[u8],
        fetched: &mut [u8],
    ) -> Option<()> {
        let mapped =
            self.mapped().filter(|_| !span.verb.is_atomic() || self.part.turn.is_free())?;
        mapped.try_now(span, data, fetched).then(|| publish(span))
    }

    /// The same part, for what does not depend on the type of its values.
    #[inline(always)]
    pub(super) fn untyped(self) -> Target<'a, u8> {
        Target::new(self.shared, self.part, self.base)
    }
}

impl<'a> Target<'a, u8> {
    /// Does a put or get.
    #[inline(never)]
    pub(super) fn transfer(
        self,
        span: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        into: AnyDestination<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            match self.mapped() {
                Some(mapped) => mapped.copy(span, from, into).await,
                None => self.start(span, self.way(span), 0, from, into).finish().await,
            }
        })
    }

    /// Does an accumulate or atomic, in its turn.
    #[inline(never)]
    pub(super) fn update(
        self,
        span: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        into: AnyDestination<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            let turn = self.part.turn.take().await;
            let Some(mapped) = self.mapped() else {
                let mut access = self.start(span, AccessPath::Orders, 0, from, into);
                access.issue().await?;
                drop(turn);
                return access.finish().await;
            };
            // The turn lasts until the owner has answered, since the next may not go by way of it.
            let done = mapped.try_long(span, from, into, true).await?;
            if done < span.len {
                self.start(span, AccessPath::Orders, done, from, into).finish().await?;
            }
            Ok(())
        })
    }

    pub(super) fn start<'s>(
        self,
        span: &'s AccessDescriptor<'s>,
        way: AccessPath,
        done: usize,
        from: AnySource<'s>,
        into: AnyDestination<'s>,
    ) -> Travel<'a, 's> {
        let (key, pauses, has_ended) = (OpId::UNSET, false, false);
        let access = Access { span, way, done, from, into, key, pauses, has_ended };
        Travel(Driven::new(&self.shared.endpoint, access))
    }
}

/// An access that goes through the core.
pub(super) struct Travel<'a, 's>(Driven<'a, Access<'s>>);

impl Travel<'_, '_> {
    /// Waits until all of it is on its way.
    pub async fn issue(&mut self) -> Result<()> {
        self.0.operation.pauses = true;
        (&mut self.0).await
    }

    pub async fn finish(mut self) -> Result<()> {
        self.0.operation.pauses = false;
        if self.0.operation.has_ended { Ok(()) } else { (&mut self.0).await }
    }
}

struct Access<'s> {
    span: &'s AccessDescriptor<'s>,
    way: AccessPath,
    done: usize,
    from: AnySource<'s>,
    into: AnyDestination<'s>,
    key: OpId,
    /// It gives an output once it has been issued, and goes on.
    pauses: bool,
    has_ended: bool,
}

outline_operations!(Access<'_>);

impl Recipient for Access<'_> {
    fn destination(&mut self, _member: u32) -> Option<&mut dyn Destination> {
        Some(self.into)
    }
}

impl Operation for Access<'_> {
    type Output = Result<()>;

    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.has_ended = self.span.len == 0;
        self.has_ended.then(|| core.refusal(self.span.peer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_access(self.span, self.done, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        match core.step_access(self.key, self.span, self.way, &self.from, self.into) {
            Stage::Issuing => None,
            Stage::Issued => self.pauses.then_some(Ok(())),
            Stage::Done(result) => {
                self.has_ended = true;
                Some(result)
            }
        }
    }

    fn goes_on(&self) -> bool {
        !self.has_ended
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_access(self.key, self.span, self.way);
    }
}
