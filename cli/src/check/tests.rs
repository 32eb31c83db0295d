//! Tests that the check fails when it should.

use futures::future::{join_all, select_all};

use super::payload::{GUARD, blank, payload, verify_guarded};
use super::*;

async fn checkers(ranks: usize) -> Vec<Checker> {
    let worlds = telpher::in_process(ranks).unwrap();
    join_all(worlds.iter().map(Checker::new)).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn every_operation_notices_wrong_data() {
    for operation in Operation::ALL {
        let mut checkers = checkers(2).await;
        // With different seeds, each rank receives data that it does not expect from the other.
        checkers[1].seed = 1;
        let ranks = checkers.iter_mut().map(|checker| Box::pin(checker.verify(operation, 0)));
        let Err(error) = select_all(ranks).await.0 else { panic!("{} passed", operation.name()) };
        let error = format!("{error:#}");
        assert!(error.starts_with(operation.name()) && error.contains("wrong data"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn message_that_never_comes_fails_the_check() {
    let mut checkers = checkers(2).await;
    let error = checkers[0].verify(Operation::Send, 0).await.unwrap_err();
    assert!(format!("{error:#}").contains("from rank 1: it has not finished"), "{error:#}");
}

#[test]
fn one_wrong_bit_anywhere_is_noticed() {
    let expected = payload([1, 2, 3], 100);
    let mut buffer = blank(expected.len());
    buffer[GUARD..][..expected.len()].copy_from_slice(&expected);
    verify_guarded(&buffer, &expected).unwrap();
    for at in 0..buffer.len() {
        buffer[at] ^= 1;
        assert!(verify_guarded(&buffer, &expected).is_err(), "byte {at}");
        buffer[at] ^= 1;
    }
}
