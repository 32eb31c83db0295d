//! The collectives that outlive deaths and revocation. The protocol runs them, so that they go on without their futures.

use super::{Comm, digest};
use crate::driver::{Boxed, OpFuture, Operation, SlowPath};
use crate::protocol::{
    Agreed, AgreementCall, AgreementRequest, Core, Group, OpId, Recipient, WaiterId,
};
use crate::trace::Label;
use crate::{Error, Result};

impl Comm {
    pub fn agree(&self, flags: u64) -> Boxed<'_, Result<Agreed>> {
        Box::pin(self.run_agreement(AgreementCall::Agree, None, flags))
    }

    pub fn shrink(&self) -> Boxed<'_, Result<Self>> {
        Box::pin(self.join(AgreementCall::Shrink, None))
    }

    pub fn subset(&self, ranks: Vec<usize>) -> Boxed<'_, Result<Self>> {
        Box::pin(async move {
            let mut sorted = ranks.clone();
            sorted.sort_unstable();
            let call = AgreementCall::Subset(digest(ranks.iter().copied()) as u64);
            if let Err(error) = self.check_subset(&sorted) {
                self.spoil_subset(call, sorted);
                return Err(error);
            }
            self.join(call, Some((self.group_of(&ranks), digest(sorted) as u64))).await
        })
    }

    fn check_subset(&self, sorted: &[usize]) -> Result<()> {
        sorted.iter().try_for_each(|&rank| self.member(rank).map(drop))?;
        let refuse = |cause| Err(Error::Arguments { collective: "subset", cause });
        if let Some(&[twice, _]) = sorted.array_windows().find(|[a, b]| a == b) {
            return refuse(format!("rank {twice} is listed twice"));
        } else if sorted.binary_search(&self.rank()).is_err() {
            return refuse(format!("rank {} calls it, and is not listed", self.rank()));
        }
        Ok(())
    }

    /// Takes part with a bad list, and without waiting, so that the ranks which it does name get an error too.
    fn spoil_subset(&self, call: AgreementCall, mut sorted: Vec<usize>) {
        sorted.dedup();
        sorted.retain(|&rank| rank < self.size());
        if sorted.contains(&self.rank()) {
            let request =
                self.request(call, Some((self.group_of(&sorted), digest(sorted) as u64)), 0);
            self.shared.endpoint.with(|core| {
                let waiter = core.waiters().add();
                let id = core.start_agreement(request, waiter.into());
                core.cancel_agreement(id);
                core.waiters().remove(waiter);
            });
        }
    }

    fn group_of(&self, ranks: &[usize]) -> Group {
        Group::new(ranks.iter().map(|&rank| self.state.group.member(rank)).collect())
    }

    async fn join(&self, call: AgreementCall, subset: Option<(Group, u64)>) -> Result<Self> {
        let agreed = self.run_agreement(call, subset, 0).await?;
        if let (AgreementCall::Shrink, Some(tell)) = (call, self.shared.endpoint.on_shrink.get()) {
            // A rank that has only dropped the communicator is still part of the job.
            let missing = agreed.missing.iter().map(|&rank| self.peer(rank));
            tell(self.shared.endpoint.with(|core| {
                missing.filter(|&peer| core.check_open(peer).is_err()).map(|peer| peer.0).collect()
            }));
        }
        let (group, hosts) = agreed.communicator.expect("the call makes a communicator");
        let rank = group.rank_of(self.shared.me).expect("this rank is a member");
        Ok(Self::new(self.shared.clone(), group, rank, &hosts))
    }

    fn run_agreement(
        &self,
        call: AgreementCall,
        subset: Option<(Group, u64)>,
        flags: u64,
    ) -> OpFuture<'_, AgreementOp> {
        let request = Some(self.request(call, subset, flags));
        OpFuture::new(&self.shared.endpoint, AgreementOp { request, id: OpId::UNSET })
    }

    fn request(
        &self,
        call: AgreementCall,
        subset: Option<(Group, u64)>,
        flags: u64,
    ) -> AgreementRequest {
        let (parent, host) = (self.state.group.clone(), self.state.host);
        AgreementRequest { call, parent, subset, flags, host }
    }
}

struct AgreementOp {
    request: Option<AgreementRequest>,
    id: OpId,
}

impl Recipient for AgreementOp {}

impl SlowPath for AgreementOp {}

impl Operation for AgreementOp {
    type Output = Result<Agreed>;

    fn label(&self) -> Option<Label> {
        Some(Label::collective(self.request.as_ref()?.call.name(), None))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let request = self.request.take().expect("it is posted once");
        self.id = core.start_agreement(request, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        core.step_agreement(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_agreement(self.id);
    }
}
