//! `AsyncRead` and `AsyncWrite` over a connection.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::pin::pin;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use telpher::Error;
use telpher_harness::fabric::{Fabric, post, spawn, wait_until};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::service;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::{join, try_join};

service!(
    hyper_serves_http_over_it,
    bytes_cross_both_ways_in_pieces_of_any_size,
    writer_waits_for_a_reader_that_is_behind,
    dropped_stream_ends_after_what_was_written,
    lost_peer_is_a_reset,
    panic_of_the_writer_is_no_clean_end,
    panic_with_the_last_handle_is_no_clean_close,
    dropped_stream_breaks_the_pipe_and_leaves_its_tag_clean,
    streams_of_one_tag_pair_up_in_order,
    stream_can_be_replaced_by_assignment,
);

async fn hyper_serves_http_over_it(fabric: &Fabric) {
    let (client, server) = fabric.unaudited_pair(fabric.config()).await;
    let reverse = service_fn(async |request: Request<Incoming>| {
        let response = Response::builder().header("x-path", request.uri().path());
        let mut body = request.collect().await.unwrap().to_bytes().to_vec();
        body.reverse();
        Ok::<_, Infallible>(response.body(Full::new(Bytes::from(body))).unwrap())
    });
    let http = hyper::server::conn::http1::Builder::new();
    let serving = spawn(http.serve_connection(TokioIo::new(client.byte_stream(80)), reverse));

    let stream = TokioIo::new(server.byte_stream(80));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    let connection = spawn(connection);
    for len in fabric.lengths() {
        let (mut body, path) = (pattern(len, len), format!("/reverse/{len}"));
        let request = Request::post(&path).body(Full::new(Bytes::from(body.clone()))).unwrap();
        sender.ready().await.unwrap();
        let response = sender.send_request(request).await.unwrap();
        assert_eq!(response.headers()["x-path"], path);
        body.reverse();
        assert_same(&response.collect().await.unwrap().to_bytes(), &body);
    }
    drop(sender);
    try_join!(connection, serving).unwrap();
}

async fn bytes_cross_both_ways_in_pieces_of_any_size(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let len = fabric.long() / 4;
    let side = |peer: telpher::Peer, seed: usize| async move {
        let (mut reader, mut writer) = tokio::io::split(peer.byte_stream(0));
        let write = async {
            let (data, mut random) = (pattern(seed, len), fastrand::Rng::with_seed(1));
            let mut rest = &data[..];
            while !rest.is_empty() {
                let most = 1 << random.u32(0..18);
                let piece = random.usize(0..=rest.len().min(most));
                writer.write_all(rest.split_off(..piece).unwrap()).await?;
            }
            writer.shutdown().await
        };
        let read = async {
            let (mut all, mut random) = (Vec::new(), fastrand::Rng::with_seed(2));
            loop {
                let mut piece = vec![0; 1 << random.u32(0..17)];
                match reader.read(&mut piece).await? {
                    0 => break Ok(all),
                    len => all.extend(&piece[..len]),
                }
            }
        };
        assert_same(&try_join!(write, read).unwrap().1, &pattern(1 - seed, len));
        assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(writer.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    };
    join!(spawn(side(a, 0)), spawn(side(b, 1)));
}

async fn writer_waits_for_a_reader_that_is_behind(fabric: &Fabric) {
    let (a, b) = fabric.unaudited_pair(fabric.config().unexpected_bytes(32 << 10)).await;
    let (data, mut writer) = (pattern(0, 256 << 10), a.byte_stream(0));
    let mut write = pin!(async { writer.write_all(&data).await.and(writer.shutdown().await) });
    for _ in 0..5 {
        post(write.as_mut()).await;
        fabric.settle().await;
    }
    assert!(b.stats().unexpected_bytes <= 32 << 10);
    let (mut reader, mut all) = (b.byte_stream(0), Vec::new());
    try_join!(write, reader.read_to_end(&mut all)).unwrap();
    assert_same(&all, &data);
}

async fn dropped_stream_ends_after_what_was_written(fabric: &Fabric) {
    // With a budget of 0, each write's message is still in flight when the write returns.
    for budget in [0, 1 << 20] {
        let (a, b) = fabric.unaudited_pair(fabric.config().unexpected_bytes(budget)).await;
        let (data, mut all) = (pattern(0, 60), Vec::new());
        a.byte_stream(0).write_all(&data).await.unwrap();
        b.byte_stream(0).read_to_end(&mut all).await.unwrap();
        assert_same(&all, &data);
    }
}

async fn lost_peer_is_a_reset(fabric: &Fabric) {
    let (a, b) = fabric.unaudited_pair(fabric.config()).await;
    let mut stream = a.byte_stream(0);
    b.crash();
    let error = stream.read(&mut [0]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    assert!(matches!(error.downcast(), Ok(telpher::Error::PeerLost { rank: 1, .. })));
    assert_eq!(stream.write(b"x").await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

async fn panic_of_the_writer_is_no_clean_end(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut writer = a.byte_stream(0);
    let task = tokio::spawn(async move {
        writer.write_all(b"half of it").await.unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    let (mut reader, mut read) = (b.byte_stream(0), Vec::new());
    for _ in 0..2 {
        let error = reader.read_to_end(&mut read).await.unwrap_err();
        assert_eq!((error.kind(), &read[..]), (ErrorKind::ConnectionReset, &b"half of it"[..]));
    }
    task.await.unwrap_err();
}

async fn panic_with_the_last_handle_is_no_clean_close(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    for is_server in [true, false] {
        let (client, server) = crate::accepted(fabric, &listener).await;
        let (failing, other) = if is_server { (client, server) } else { (server, client) };
        let task = tokio::spawn(async move {
            let _last = failing;
            std::panic::resume_unwind(Box::new(()));
        });
        task.await.unwrap_err();
        let end = other.closed().await;
        assert!(matches!(end, Error::PeerLost { .. }), "{end}");
    }
}

async fn dropped_stream_breaks_the_pipe_and_leaves_its_tag_clean(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (mut writer, mut reader) = (a.byte_stream(0), b.byte_stream(0));
    let old = vec![1; fabric.times(64 << 20).max(16 << 20)];
    let (written, ()) = join!(writer.write_all(&old), async {
        reader.read_exact(&mut [0; 10]).await.unwrap();
        fabric.settle().await;
        drop(reader);
    });
    assert_eq!(written.unwrap_err().kind(), ErrorKind::BrokenPipe);
    a.send(1, "other tags go on").await.unwrap();
    b.recv_vec::<u8>(1).await.unwrap();
    wait_until("the old stream's messages are freed", || b.audit().messages == 0).await;

    let (mut reader, mut read) = (b.byte_stream(0), Vec::new());
    drop(writer);
    a.byte_stream(0).write_all(b"new").await.unwrap();
    reader.read_to_end(&mut read).await.unwrap();
    assert_eq!(read, b"new");
}

async fn streams_of_one_tag_pair_up_in_order(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for (index, text) in ["first", "second", "third", "fourth"].into_iter().enumerate() {
        let mut writer = a.byte_stream(0);
        writer.write_all(text.as_bytes()).await.unwrap();
        if index % 2 == 0 {
            writer.shutdown().await.unwrap();
        }
    }
    crate::assert_works((&a, &b)).await;
    for expected in [None, Some("second"), Some("third"), None] {
        let (mut reader, mut text) = (b.byte_stream(0), String::new());
        assert_eq!(reader.write(b"reply").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        if let Some(expected) = expected {
            reader.read_to_string(&mut text).await.unwrap();
            assert_eq!(text, expected);
        }
    }
}

async fn stream_can_be_replaced_by_assignment(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (mut writer, mut reader) = (a.byte_stream(0), b.byte_stream(0));
    for expected in ["first", "second", "third"] {
        writer.write_all(expected.as_bytes()).await.unwrap();
        writer = a.byte_stream(0);
        let mut text = String::new();
        reader.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, expected);
        reader = b.byte_stream(0);
    }
}
