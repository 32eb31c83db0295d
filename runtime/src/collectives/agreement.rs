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
            let members = ranks.iter().map(|&rank| self.member(rank)).collect::<Result<_>>()?;
            let mut sorted = ranks.clone();
            sorted.sort_unstable();
            let refuse = |cause| Err(Error::Arguments { collective: "subset", cause });
            if let Some(&[twice, _]) = sorted.array_windows().find(|[a, b]| a == b) {
                return refuse(format!("rank {twice} is listed twice"));
            } else if sorted.binary_search(&self.rank()).is_err() {
                return refuse(format!("rank {} calls it, and is not listed", self.rank()));
            }
            let call = AgreementCall::Subset(digest(ranks) as u64);
            self.join(call, Some((Group::new(members), digest(sorted) as u64))).await
        })
    }

    async fn join(&self, call: AgreementCall, subset: Option<(Group, u64)>) -> Result<Self> {
        let agreed = self.run_agreement(call, subset, 0).await?;
        if let (AgreementCall::Shrink, Some(tell)) = (call, self.shared.endpoint.on_shrink.get()) {
            tell(agreed.missing.iter().map(|&rank| self.peer(rank).0).collect());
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
        let (parent, host) = (self.state.group.clone(), self.state.host);
        let request = Some(AgreementRequest { call, parent, subset, flags, host });
        OpFuture::new(&self.shared.endpoint, AgreementOp { request, id: OpId::UNSET })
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
