//! Counters, hang reports and traces.

use std::time::Duration;

use telpher_harness::conformance;
use telpher_harness::fabric::{Fabric, posted};
use telpher_harness::payload::pattern;
use telpher_harness::warnings;
use tokio::try_join;

conformance!(
    pairs:
    stats_count_messages_paths_queues_and_stalls,
    hang_report_shows_a_mistyped_tag,
    hang_report_comes_once_after_the_set_time,
);

mod of_connections {
    use super::connection_is_traced_from_start_to_end;
    telpher_harness::service!(connection_is_traced_from_start_to_end);
}

async fn stats_count_messages_paths_queues_and_stalls(fabric: &Fabric) {
    let (a, b) = fabric.pair_with(fabric.config().unexpected_messages(2)).await;
    let (sent, came, long) = (a.stats(), b.stats(), pattern(0, 100_000));
    let mut sends = a.requests();
    sends.send(&a, 0, &long[..100]);
    sends.send(&a, 1, &long);
    sends.send(&a, 2, &long[..1]);
    b.probe(1).await.unwrap();
    let (here, there) = (a.stats(), b.stats());
    assert_eq!((here.queued_sends, here.unacknowledged_sends, here.credit_stalls), (1, 1, 1));
    assert_eq!((there.unexpected_messages, there.unexpected_bytes), (2, 128));

    let receive = futures::future::try_join_all((0..3).map(|tag| b.recv_vec::<u8>(tag)));
    try_join!(sends, receive).unwrap();
    let (here, there) = (a.stats(), b.stats());
    let counts = [
        [here.messages_sent - sent.messages_sent, there.messages_received - came.messages_received],
        [here.bytes_sent - sent.bytes_sent, there.bytes_received - came.bytes_received],
        [here.rendezvous_sent, there.rendezvous_received],
    ];
    assert_eq!(counts, [[3; 2], [100_101; 2], [1; 2]]);
    assert_eq!((here.queued_sends, here.unacknowledged_sends, there.unexpected_bytes), (0, 0, 0));
    assert_eq!(here.transport, Some(fabric.transport()));
}

async fn hang_report_shows_a_mistyped_tag(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    assert!(b.hang_report().ends_with(" is waiting for: nothing"), "{}", b.hang_report());
    let send = posted(a.send_sync(71, "")).await;
    let _receive = posted(b.recv_vec::<u8>(17)).await;
    b.probe(71).await.unwrap();
    let report = b.hang_report();
    let [_, waiting, _, unasked] = report.lines().collect::<Vec<_>>()[..] else {
        panic!("{report}")
    };
    let on = if report.starts_with("rank") { " on the world" } else { "" };
    assert!(
        waiting.contains("a message from") && waiting.ends_with(&format!("with tag 17{on}")),
        "{report}"
    );
    assert!(unasked.ends_with(&format!("with tag 71{on}, whose sender is waiting")), "{report}");
    assert!(a.hang_report().contains(&format!("with tag 71{on}, which it has not received")));
    try_join!(send, b.recv_vec::<u8>(71)).unwrap();
}

async fn hang_report_comes_once_after_the_set_time(fabric: &Fabric) {
    let (a, b) = fabric.pair_with(fabric.config().hang_report(Duration::from_millis(40))).await;
    let receive = posted(b.recv_vec::<u8>(17)).await;
    warnings::expect("with tag 17", 1).await;
    tokio::time::sleep(Duration::from_millis(150)).await;
    assert_eq!(warnings::count("with tag 17"), 1);
    try_join!(a.send(17, ""), receive).unwrap();
}

async fn connection_is_traced_from_start_to_end(fabric: &Fabric) {
    warnings::catch_all();
    let (a, b) = fabric.unaudited_pair(fabric.config()).await;
    try_join!(a.send_sync(5, "x"), b.recv_vec::<u8>(5)).unwrap();
    b.crash();
    a.closed().await;
    let address = b.address().unwrap();
    for line in [
        format!("span connect address={address}"),
        format!("span accept from={}", a.address().unwrap()),
        format!("link made peer=1 route={}", fabric.transport()),
        "announced peer=1 tag=5 len=1".to_owned(),
        "acknowledged peer=1 tag=5".to_owned(),
        "link ended peer=1 error=peer 1 at".to_owned(),
    ] {
        warnings::expect(&line, 1).await;
    }
}
