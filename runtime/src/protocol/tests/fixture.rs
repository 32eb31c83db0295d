//! What one component needs to be tested alone: a [`Cx`] whose frames the test can read.

use std::ops::{Deref, DerefMut};

use super::network::{Capability, Network};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Waiter};
use crate::protocol::link::{Links, Role};
use crate::protocol::wire::{Control, Frame};

pub const RANKS: u32 = 4;
pub const ME: PeerId = PeerId(0);
/// The one other rank whose link is up.
pub const PEER: PeerId = PeerId(1);

pub(crate) struct Fixture {
    cx: Cx,
    network: Network,
}

impl Fixture {
    pub fn new(settings: &Settings) -> Self {
        let mut fixture = Self::unlinked(Role::Rank, settings);
        [ME, PEER].into_iter().for_each(|peer| fixture.bring_up(peer));
        fixture
    }

    /// It has two transports, on one network.
    pub fn unlinked(role: Role, settings: &Settings) -> Self {
        let network = Network::new(RANKS as usize, 1000);
        let transports = [(); 2].map(|()| network.port(0, Capability::Frames));
        let mut cx = Cx::new(Links::new(transports.into(), ME, RANKS, role, settings));
        cx.budget.reset();
        Self { cx, network }
    }

    pub fn bring_up(&mut self, peer: PeerId) {
        let links = &mut self.cx.links;
        if links.get(peer).is_none() {
            links.add(peer, peer.0, None);
        }
        links.send_hello(peer, 0);
        links.bring_up(peer, 0, links.initial_credit());
        self.sent(peer);
    }

    pub fn waiter(&mut self) -> Waiter {
        self.waiters.add().into()
    }

    /// Takes the frames that have been sent to `peer` or are queued for it, with their bodies.
    pub fn sent(&mut self, peer: PeerId) -> Vec<(Frame, Vec<u8>)> {
        self.cx.links.send_queued_control(&mut self.cx.budget, peer).unwrap();
        let frames = self.network.lock().take_frames(0, peer.index());
        frames
            .into_iter()
            .map(|(header, body)| (Frame::decode(header, &body).unwrap(), body))
            .collect()
    }

    /// The same, where they must all be control frames.
    pub fn controls(&mut self, peer: PeerId) -> Vec<Control> {
        let control = |(frame, _)| {
            if let Frame::Control(control) = frame { control } else { panic!("{frame:?}") }
        };
        self.sent(peer).into_iter().map(control).collect()
    }
}

impl Deref for Fixture {
    type Target = Cx;

    fn deref(&self) -> &Cx {
        &self.cx
    }
}

impl DerefMut for Fixture {
    fn deref_mut(&mut self) -> &mut Cx {
        &mut self.cx
    }
}
