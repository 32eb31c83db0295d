//! What releases a part whose window is being made, and what must not.

use super::actor::turn;
use super::pair::Pair;
use crate::peer::PeerId;
use crate::protocol::{CollectiveKind, CollectiveTag, Context, Group, Member};
use crate::{Error, Result};

const MAKING: u64 = 5;
const PEER: PeerId = PeerId(1);

impl Pair {
    fn share(&mut self) -> Result<()> {
        self.cores[0].share(
            self.window,
            Context::WORLD,
            CollectiveTag::new(MAKING, CollectiveKind::Window.into()),
        )
    }

    fn shared() -> Self {
        let mut pair = Self::unshared();
        pair.share().unwrap();
        pair
    }

    fn give_up(&mut self, context: Context, serial: u64) {
        let stamp = CollectiveTag::new(serial, CollectiveKind::Window.into());
        let cause = Error::CollectiveAbandoned { rank: 1 };
        turn(&mut self.cores[1], |core| core.break_collectives(context, stamp, &cause));
        self.deliver();
    }

    fn is_held(&self) -> bool {
        self.cores[0].parts[&self.window].admits(PEER)
    }
}

#[test]
fn failure_releases_a_part_unless_it_came_after_the_making() {
    for (serial, is_held) in [(MAKING, false), (MAKING + 1, true)] {
        let mut pair = Pair::shared();
        pair.give_up(Context::WORLD, serial);
        assert_eq!(pair.is_held(), is_held, "collective {serial}");
    }
}

#[test]
fn failure_in_another_communicator_releases_nothing() {
    let mut pair = Pair::shared();
    let context = pair.cores[0].choose_context();
    let members = pair.cores[1].world().members().map(|m| Member { context, ..m }).collect();
    pair.cores[1].open_scope(context, Group::new(members).into());
    pair.give_up(context, MAKING);
    assert!(pair.is_held());
}

#[test]
fn finished_window_is_not_released_when_serial_numbers_come_round() {
    let mut pair = Pair::shared();
    pair.cores[0].finish_making(pair.window);
    pair.give_up(Context::WORLD, MAKING + (1 << 24));
    assert!(pair.is_held());
}

#[test]
fn part_is_not_shared_with_a_rank_that_has_given_up() {
    let mut pair = Pair::unshared();
    pair.give_up(Context::WORLD, MAKING);
    assert!(matches!(pair.share(), Err(Error::CollectiveAbandoned { rank: 1 })));
}

#[test]
fn release_that_comes_before_the_sharing_counts() {
    let mut pair = Pair::unshared();
    turn(&mut pair.cores[1], |core| core.release(PeerId(0), pair.window));
    pair.deliver();
    pair.share().unwrap();
    assert!(!pair.is_held());
}

#[test]
fn owner_alone_frees_a_part_until_it_is_shared() {
    for (mut pair, is_kept) in [(Pair::unshared(), false), (Pair::shared(), true)] {
        turn(&mut pair.cores[0], |core| core.on_release(PeerId(0), pair.window));
        assert_eq!(pair.cores[0].parts.contains_key(&pair.window), is_kept);
    }
}

#[test]
fn id_is_not_used_again_when_its_context_is() {
    let core = &mut super::pair::Pair::new().cores[0];
    let (first, _) = super::network::expose(core, 8);
    core.withdraw(first);
    core.next_window += (1 << 30) - 1;
    let (second, _) = super::network::expose(core, 8);
    assert!(Context::notifications(first) == Context::notifications(second) && first != second);
}
