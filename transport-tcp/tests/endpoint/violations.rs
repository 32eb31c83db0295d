//! A peer that breaks the protocol of transfers loses its link, and harms nothing else.

use std::io::Write;
use std::net::Shutdown;

use telpher_memory::Direction;
use telpher_tcp::Options;

use crate::node::*;
use crate::pages::*;

/// Checks that node 0 has closed the link to `peer` for a cause that contains `why`, and still serves node 1.
#[track_caller]
fn expect_loss(nodes: &mut [Node], peer: u32, why: &str) {
    let cause = lost(nodes, 0);
    assert!(cause.contains(why), "{peer}: {cause}");
    exchange(nodes);
}

fn crowd() -> [Node; 2] {
    pair_with(|me| Options { depth: Some(1), ..options(me, 300) })
}

#[test]
fn malformed_or_unasked_record_ends_the_link() {
    let nodes = &mut crowd();
    let cases = [
        (record(0x85, [0; 3], &[]), "malformed"),
        (record(STATUS, [2, 0, 0], &[]), "malformed"),
        (record(STATUS, [1, 0, 0], &[[0, 1]]), "malformed"),
        (record(WRITE, [GRANT.0, 2, 0], &[[0, 1]]), "malformed"),
        ((READ << 56 | 8).to_le_bytes().to_vec(), "malformed"),
        (request(READ, &[[0, 1]; 257]), "malformed"),
        (request(READ, &[[0, 0]]), "empty or overflows"),
        (request(WRITE, &[[u64::MAX, 2]]), "empty or overflows"),
        (request(READ, &[[1, u64::MAX]]), "empty or overflows"),
        (request(WRITE, &[[0, u64::MAX], [0, 2]]), "bytes in one request"),
        (request(READ, &[[0, 200 << 10]; 2]), "bytes in one request"),
        (data(b"unasked"), "data that was not asked for"),
        (status(true), "request that was not made"),
    ];
    for (peer, (bytes, why)) in (2..).zip(cases) {
        let (mut stream, granted) = (plain_peer(nodes, peer), lent(vec![0; 8]));
        assert!(nodes[0].endpoint.grant(peer, GRANT, &granted));
        stream.write_all(&bytes).unwrap();
        assert!(refusal(nodes, 0).contains(why));
        expect_loss(nodes, peer, why);
        assert_eq!(granted.reclaim().unwrap()[..], [0; 8]);
    }
}

#[test]
fn answer_that_does_not_fit_the_request_ends_the_transfer_and_the_link() {
    let nodes = &mut crowd();
    let cases = [
        (Direction::Read, 4, data(b"12345"), "not asked for"),
        (Direction::Read, 4, data(b"123"), "not asked for"),
        (Direction::Read, 4, [data(b"1234"), data(b"1234")].concat(), "not asked for"),
        (Direction::Read, 4, status(true), "without sending the data"),
        (Direction::Write, 4, data(b"1234"), "not asked for"),
        (Direction::Write, 4, data(b""), "not asked for"),
        // The socket is full before it has taken the last of these requests.
        (Direction::Write, 4 * MIB, status(true).repeat(16), "request that was not made"),
    ];
    for (peer, (direction, len, bytes, why)) in (2..).zip(cases) {
        let (mut stream, local) = (plain_peer(nodes, peer), lent(vec![0; len]));
        nodes[0].begin(peer, direction, &page(0, &local), 1);
        stream.write_all(&bytes).unwrap();
        assert!(refusal(nodes, 0).contains(why));
        assert_eq!(next(nodes, 0), Seen::Transferred(peer, [1; 2], false));
        assert!(local.reclaim().is_ok());
        expect_loss(nodes, peer, why);
    }
}

#[test]
fn peer_that_asks_without_reading_the_answers_is_cut_off() {
    let nodes = &mut crowd();
    let mut stream = plain_peer(nodes, 2);
    assert!(nodes[0].endpoint.grant(2, GRANT, &lent(vec![0; MIB])));
    stream.write_all(&request(READ, &[[0, 256 << 10]]).repeat(200)).unwrap();
    refusal(nodes, 0);
    expect_loss(nodes, 2, "more than 64 requests unanswered");
}

#[test]
fn corrupted_stream_reaches_nothing_outside_the_grant_and_the_pages() {
    let (nodes, mut rng) = (&mut crowd(), fastrand::Rng::with_seed(1));
    let valid = [
        request(WRITE, &[[3, 5], [20, 12]]),
        vec![9; 17],
        data(&[9; 32]),
        status(true),
        encode([0; 3], b"frame"),
        request(READ, &[[0, 32]]),
    ];
    for peer in 2..300 {
        let (mut stream, memory) = (plain_peer(nodes, peer), lent(vec![0; 128]));
        assert!(nodes[0].endpoint.grant(peer, GRANT, &memory.slice(32..64)));
        nodes[0].begin(peer, Direction::Read, &page(0, &memory.slice(64..96)), 1);
        let mut bytes = valid.concat();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        }
        stream.write_all(&bytes).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        drive(nodes, |nodes| matches!(nodes[0].seen.back(), Some(Seen::Lost(..))));
        let ends = nodes[0].seen.drain(..).filter(|seen| matches!(seen, Seen::Transferred(..)));
        assert_eq!(ends.count(), 1);
        let memory = memory.reclaim().unwrap();
        assert_eq!([&memory[..32], &memory[96..]], [[0; 32]; 2]);
    }
    exchange(nodes);
}
