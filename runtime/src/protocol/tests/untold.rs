//! What a new link's peer is told by a rank that has forgotten some of its breaks.

use std::sync::Arc;

use super::actor::turn;
use super::pair::Pair;
use crate::peer::PeerId;
use crate::protocol::untold::OwnBreak;
use crate::protocol::{CollectiveTag, Fault, Group, Member};

const LEAVER: PeerId = PeerId(1);

#[test]
fn only_a_dropped_communicator_counts_as_deserted() {
    let mut pair = Pair::new();
    let [dropped, unopened, being_made, kept] = [(); 4].map(|()| {
        let member =
            |peer: PeerId| Member { peer, context: pair.cores[peer.index()].choose_context() };
        Arc::new(Group::new([PeerId(0), LEAVER].map(member).into()))
    });
    for group in [&dropped, &being_made, &kept] {
        pair.cores[0].open_scope(group.member(0).context, group.clone());
    }
    let leaver = &mut pair.cores[1];
    leaver.open_scope(kept.member(1).context, kept.clone());
    for made in [&dropped, &unopened, &kept] {
        leaver.end_choice(made.member(1).context);
    }
    for _ in 0..300 {
        let context = leaver.choose_context();
        leaver.end_choice(context);
        let group = Arc::new(Group::new([Member { peer: LEAVER, context }].into()));
        leaver.tell_later(OwnBreak {
            group,
            context,
            stamp: CollectiveTag::numbered(0),
            fault: Fault::Left(LEAVER),
        });
    }
    turn(leaver, |core| {
        core.tell_of_breaks(PeerId(0));
        core.schedule(PeerId(0));
    });
    pair.deliver_all();
    pair.cores[0].open_scope(unopened.member(0).context, unopened.clone());

    let fails = |group: &Arc<Group>, partner| {
        pair.cores[0]
            .check_collective(group.member(0).context, CollectiveTag::numbered(0), |rank| {
                rank == partner
            })
            .is_err()
    };
    let groups = [dropped, unopened, being_made, kept];
    assert_eq!(groups.each_ref().map(|group| fails(group, 1)), [true, true, false, false]);
    assert!(!groups.iter().any(|group| fails(group, 0)), "a step without the deserter has failed");
}
