use crate::{Handshake, Key, Parameters, Refusal};

type Outcomes = [Option<Result<u32, Refusal>>; 2];

const SECRET: [u8; 16] = *b"sixteen bytes!!!";

fn parameters(me: u32) -> Parameters {
    Parameters { key: SECRET.into(), version: 3, purpose: *b"test", me }
}

/// Carries bytes one at a time, through `tamper`, which is told how many have gone before. Returns
/// the outcomes, and what each side sent.
fn converse(
    mut sides: [Handshake; 2],
    tamper: impl Fn(usize, u8) -> u8,
) -> (Outcomes, [Vec<u8>; 2]) {
    let mut sent = [vec![], vec![]];
    for from in [0, 1, 0, 1] {
        for byte in sides[from].take_output() {
            sides[1 - from].receive(&[tamper(sent[0].len() + sent[1].len(), byte)]);
            sent[from].push(byte);
        }
    }
    (sides.map(|side| side.outcome()), sent)
}

/// Rank 1 dials rank 0, and is answered with these parameters.
fn dial(acceptor: Parameters) -> (Outcomes, [Vec<u8>; 2]) {
    converse([Handshake::connect(parameters(1), 0), Handshake::accept(acceptor)], |_, byte| byte)
}

#[test]
fn holders_of_a_key_learn_each_others_names_without_sending_it() {
    let (outcomes, sent) = dial(parameters(0));
    assert_eq!(outcomes, [Some(Ok(0)), Some(Ok(1))]);
    assert_eq!(sent.each_ref().map(Vec::len), [50, 50]);
    assert!(!sent.concat().windows(16).any(|bytes| bytes == SECRET));
    assert_eq!(format!("{:?}", parameters(0).key), "Key(..)");
}

#[test]
fn both_sides_learn_why_they_do_not_fit() {
    let both = |refusal| [Some(Err(refusal)); 2];
    assert_eq!(dial(Parameters { key: Key::random(), ..parameters(0) }).0, both(Refusal::Key));
    assert_eq!(dial(Parameters { purpose: *b"else", ..parameters(0) }).0, both(Refusal::Purpose));
    assert_eq!(dial(parameters(2)).0, both(Refusal::Name { wanted: 0, found: 2 }));
    let versions =
        [(3, 4), (4, 3)].map(|(ours, theirs)| Some(Err(Refusal::Version { ours, theirs })));
    assert_eq!(dial(Parameters { version: 4, ..parameters(0) }).0, versions);
}

#[test]
fn stranger_is_known_by_its_first_four_bytes_and_is_told_nothing() {
    for mut side in [Handshake::connect(parameters(1), 0), Handshake::accept(parameters(0))] {
        side.take_output();
        assert_eq!(side.receive(b"GET / HTTP/1.1\r\n"), 4);
        assert_eq!(side.outcome(), Some(Err(Refusal::Stranger)));
        assert_eq!((side.wants(), side.take_output()), (0, vec![]));
    }
}

#[test]
fn connector_with_another_key_gets_no_proof() {
    let (_, [_, answer]) = dial(Parameters { key: Key::random(), ..parameters(0) });
    assert_eq!(answer[34..], [0; 16]);
}

#[test]
fn change_to_any_byte_is_noticed() {
    for changed in 0..100 {
        let sides = [Handshake::connect(parameters(1), 0), Handshake::accept(parameters(0))];
        let ([connector, acceptor], _) = converse(sides, |at, byte| byte ^ u8::from(at == changed));
        assert!(!matches!(connector, Some(Ok(_))), "byte {changed}");
        // The last proof is sent by an acceptor that is already satisfied.
        assert_eq!(matches!(acceptor, Some(Ok(_))), changed >= 84, "byte {changed}");
    }
}

#[test]
fn recording_of_either_side_is_refused() {
    let (_, [dialled, answered]) = dial(parameters(0));
    let sides = [
        (Handshake::accept(parameters(0)), dialled),
        (Handshake::connect(parameters(1), 0), answered),
    ];
    for (mut side, recording) in sides {
        side.receive(&recording);
        assert_eq!(side.outcome(), Some(Err(Refusal::Key)));
    }
}

#[test]
fn echo_is_refused_even_between_equal_names() {
    let mut connector = Handshake::connect(parameters(0), 0);
    for _ in 0..2 {
        let output = connector.take_output();
        connector.receive(&output);
    }
    assert_eq!(connector.outcome(), Some(Err(Refusal::Key)));
}

#[test]
fn handshake_that_is_relayed_to_another_rank_is_refused() {
    // The relay rewrites whom the first hello is to, and whom the second is from.
    let rename = |at, byte| if at == 14 || at == 34 + 10 { byte ^ 2 } else { byte };
    let sides = [Handshake::connect(parameters(1), 0), Handshake::accept(parameters(2))];
    assert_eq!(converse(sides, rename).0, [Some(Err(Refusal::Key)); 2]);
}

#[test]
fn what_follows_the_handshake_is_left_alone() {
    let (mut connector, mut acceptor) =
        (Handshake::connect(parameters(1), 0), Handshake::accept(parameters(0)));
    acceptor.receive(&connector.take_output());
    connector.receive(&acceptor.take_output());
    assert_eq!(acceptor.wants(), 16);
    assert_eq!(acceptor.receive(&[&connector.take_output()[..], b"more"].concat()), 16);
    assert_eq!(acceptor.outcome(), Some(Ok(1)));
}

/// The value is from Python's `hmac`. Ranks of different builds must agree on it.
#[test]
fn passphrase_gives_a_fixed_key() {
    let key = u128::from_be_bytes(Key::from_passphrase(b"correct horse").into());
    assert_eq!(key, 0x073e97dc67609f83237ae1655e5a0d5b);
}

#[test]
fn different_passphrases_and_contexts_give_different_keys() {
    let long = vec![b'x'; 10_000];
    let phrases = [&b""[..], b"\0", b"a", &long, &long[1..]].map(Key::from_passphrase);
    let derived = phrases.iter().flat_map(|key| [*key, key.derive(b"1"), key.derive(b"2")]);
    let keys: std::collections::HashSet<[u8; 16]> = derived.map(Into::into).collect();
    assert_eq!(keys.len(), 15);
    assert_ne!(phrases[0].mac(&[b"ab", b"c"]), phrases[0].mac(&[b"a", b"bc"]));
}
