//! Driving one transport through its handshakes, before there is a protocol to do it.

#![forbid(unsafe_code)]

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::card::Attempts;
use crate::transport::watch::Watch;
use crate::transport::{Event, PeerId, Transport};
use crate::{Error, Result};

pub(super) struct Connecting {
    /// `None` on a rank that takes part in the exchanges without this transport.
    transport: Option<Box<dyn Transport>>,
    descriptor: Option<Watch>,
    /// For each rank, the last that was heard of the link to it.
    links: Vec<Option<Result<(), String>>>,
    timeout: Duration,
}

impl Connecting {
    pub fn new(
        transport: Option<Box<dyn Transport>>,
        ranks: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let descriptor = transport.as_deref().map(Watch::new).transpose()?.flatten();
        Ok(Self { transport, descriptor, links: vec![None; ranks], timeout })
    }

    /// Connects to these peers, and waits until every attempt has ended.
    pub async fn connect(&mut self, peers: impl Iterator<Item = (PeerId, &[u8])>) -> Attempts {
        let mut attempts = Attempts::default();
        let Some(transport) = &mut self.transport else { return attempts };
        let start = |(peer, address): (PeerId, _)| {
            transport.connect(peer, address);
            peer.index()
        };
        let ranks: Vec<_> = peers.map(start).collect();
        self.hear_from(&ranks).await;
        ranks.into_iter().for_each(|rank| attempts.record(rank, self.outcome(rank)));
        attempts
    }

    /// Waits for the links that the other side has reported as made.
    pub async fn expect(&mut self, ranks: &[usize]) -> Result<()> {
        self.hear_from(ranks).await;
        self.check(ranks)
    }

    /// Answers other ranks' handshakes until `future` is done.
    pub async fn during<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            self.drive(cx);
            future.as_mut().poll(cx)
        })
        .await
    }

    /// Gives up the transport, with links to `ranks` and no others.
    pub fn finish(mut self, ranks: &[usize]) -> Result<Option<Box<dyn Transport>>> {
        self.check(ranks)?;
        ranks.iter().for_each(|&rank| self.links[rank] = None);
        if let Some(transport) = &mut self.transport {
            let strays = (0..).zip(&self.links).filter(|(_, link)| link.is_some());
            strays.for_each(|(rank, _)| transport.disconnect(PeerId(rank)));
        }
        Ok(self.transport)
    }

    fn outcome(&self, rank: usize) -> Result<(), String> {
        let timed_out = || Err("there was no answer within TELPHER_START_TIMEOUT".to_owned());
        self.links[rank].clone().unwrap_or_else(timed_out)
    }

    fn check(&self, ranks: &[usize]) -> Result<()> {
        let check = |&rank| self.outcome(rank).map_err(|cause| Error::PeerLost { rank, cause });
        ranks.iter().try_for_each(check)
    }

    async fn hear_from(&mut self, ranks: &[usize]) {
        let timeout = self.timeout;
        let all_heard = poll_fn(|cx| {
            self.drive(cx);
            let is_done = ranks.iter().all(|&rank| self.links[rank].is_some());
            if is_done { Poll::Ready(()) } else { Poll::Pending }
        });
        // Those that stay silent are reported one by one.
        let _ = tokio::time::timeout(timeout, all_heard).await;
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        let Some(transport) = &mut self.transport else { return };
        while self.descriptor.as_ref().is_some_and(|watch| watch.poll(cx, || transport.service())) {
        }
        let mut on_event = |event: Event<'_>| {
            match event {
                Event::Connected(peer) => self.links[peer.index()] = Some(Ok(())),
                Event::Lost { peer, cause } => self.links[peer.index()] = Some(Err(cause)),
                _ => {}
            }
            ControlFlow::Continue(())
        };
        loop {
            transport.submit();
            transport.arm(cx.waker());
            if !transport.poll(&mut on_event) {
                return;
            }
        }
    }
}
