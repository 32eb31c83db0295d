//! Programs whose tokio runtime stops running, is paused or unwinds, and `tracing` subscribers that call into Telpher.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use telpher::{Config, Error, Peer};
use telpher_harness::fabric::{Fabric, Links, Variant, ends, spawn};
use telpher_harness::{assert_err, block_on, current_thread, variants};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::try_join;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

variants!(run, { in_process: Links::InProcess, shm: Links::Shm, tcp: Links::Tcp }, [
    sends_that_need_no_wait_are_delivered_from_another_runtime,
    rank_works_on_another_runtime_while_its_own_is_not_running,
    subscriber_may_use_the_rank,
]);
variants!(run, { connection_shm: Links::Shm, connection_tcp: Links::Tcp }, [
    listener_works_on_another_runtime_while_its_own_is_not_running,
    paused_client_waits_for_a_slow_listener,
    panic_of_main_is_no_clean_end_while_a_task_has_a_handle,
    handled_panic_does_not_spoil_a_later_clean_end,
]);
#[cfg(feature = "rdma")]
variants!(run, { rdma: Links::Rdma }, [
    rank_works_on_another_runtime_while_its_own_is_not_running,
    listener_works_on_another_runtime_while_its_own_is_not_running,
    subscriber_may_use_the_rank,
]);

/// Gives `test` the harness's deadline, and a thread that is in no runtime.
fn run(links: Links, test: fn(&Fabric)) {
    Fabric::of_ranks(links, Variant::Default).run(async |fabric| {
        thread::scope(|scope| scope.spawn(|| test(fabric)).join().unwrap());
    });
}

fn one_worker() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// Long enough for a future that waits to have stopped spinning.
async fn pause() {
    tokio::time::sleep(Duration::from_millis(50)).await;
}

async fn late_message_arrives(a: &Peer, b: &Peer) {
    let (a, b) = (a.clone(), b.clone());
    let received = spawn(async move { b.recv_vec::<u8>(0).await.unwrap().0 });
    pause().await;
    a.send(0, &vec![7u8; 1 << 20]).await.unwrap();
    assert_eq!(received.await, vec![7; 1 << 20]);
}

fn rank_works_on_another_runtime_while_its_own_is_not_running(fabric: &Fabric) {
    let own = current_thread();
    let (used, closed) =
        own.block_on(async { (fabric.unaudited().await, fabric.unaudited::<2>().await) });
    let (a, b) = ends(&used);
    block_on(async {
        late_message_arrives(&a, &b).await;
        try_join!(closed[0].close(), closed[1].close()).unwrap();
    });
    futures::executor::block_on(async { try_join!(a.send_sync(0, ""), b.recv_vec::<u8>(0)) })
        .unwrap();
    drop(own);
    assert_err!(block_on(a.send(0, "")), Error::RuntimeShutDown);
}

fn sends_that_need_no_wait_are_delivered_from_another_runtime(fabric: &Fabric) {
    let own = current_thread();
    let ranks: [_; 4] = own.block_on(fabric.unaudited());
    block_on(async {
        ranks[0].peer(1).unwrap().send_buffered(0, &vec![7u8; 1 << 20]).await.unwrap();
        assert_eq!(ranks[1].recv_vec::<u8>(0).await.unwrap().0.len(), 1 << 20);
        ranks[0].peer(2).unwrap().send(0, "needs a link").await.unwrap();
    });
}

fn handled_panic_does_not_spoil_a_later_clean_end(fabric: &Fabric) {
    let server = one_worker();
    let listener = server.block_on(fabric.listen(Config::new()));
    block_on(async {
        let server = fabric.client(&listener).await;
        let clone = server.clone();
        let panic = move || {
            let _clone = clone;
            std::panic::resume_unwind(Box::new(()))
        };
        thread::spawn(panic).join().unwrap_err();
        tokio::spawn(async move { server.closed().await });
    });
    let end = server.block_on(async { listener.accept().await.unwrap().closed().await });
    assert!(matches!(end, Error::PeerClosed { .. }), "{end}");
}

fn listener_works_on_another_runtime_while_its_own_is_not_running(fabric: &Fabric) {
    let own = current_thread();
    let listener = own.block_on(fabric.listen(Config::new()));
    block_on(async {
        let (client, server) = tokio::join!(listener.accept(), fabric.client(&listener));
        late_message_arrives(&server, &client.unwrap()).await;
        listener.close().await.unwrap();
    });
}

fn paused_client_waits_for_a_slow_listener(fabric: &Fabric) {
    let (tell, address) = mpsc::channel();
    let paused = || Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            paused().block_on(async {
                let listener = fabric.listen(Config::new()).await;
                tell.send(listener.address()).unwrap();
                thread::sleep(Duration::from_millis(200));
                listener.accept().await.unwrap().recv_vec::<u8>(0).await.unwrap();
            });
        });
        paused().block_on(async {
            let config = fabric.for_service(Config::new());
            let server = config.connect(address.recv().unwrap()).await.unwrap();
            server.send_sync(0, "").await.unwrap();
        });
    });
}

fn panic_of_main_is_no_clean_end_while_a_task_has_a_handle(fabric: &Fabric) {
    let server = one_worker();
    let listener = server.block_on(fabric.listen(Config::new()));
    let main = || {
        let runtime = one_worker();
        runtime.block_on(async {
            let server = fabric.client(&listener).await;
            let mut stream = server.byte_stream(0);
            stream.write_all(b"half").await.unwrap();
            tokio::spawn(async move { stream.read_u8().await });
            std::panic::resume_unwind(Box::new(()))
        })
    };
    thread::scope(|scope| scope.spawn(main).join().unwrap_err());
    server.block_on(async {
        let client = listener.accept().await.unwrap();
        client.byte_stream(0).read_to_end(&mut Vec::new()).await.unwrap_err();
        let end = client.closed().await;
        assert!(matches!(end, Error::PeerLost { .. }), "{end}");
    });
}

/// A subscriber that asks `peers` for their statistics whenever it is called.
#[derive(Default)]
struct Reentrant {
    peers: Mutex<Vec<Peer>>,
    events: AtomicUsize,
}

impl Reentrant {
    fn ask(&self) {
        let peers = self.peers.lock().unwrap().clone();
        peers.iter().for_each(|peer| _ = peer.stats());
    }
}

impl Subscriber for Reentrant {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        self.ask();
        true
    }

    fn event(&self, _: &Event<'_>) {
        self.ask();
        self.events.fetch_add(1, Ordering::Relaxed);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn subscriber_may_use_the_rank(fabric: &Fabric) {
    let subscriber = std::sync::Arc::new(Reentrant::default());
    let _default = tracing::subscriber::set_default(subscriber.clone());
    block_on(async {
        let ranks: [_; 4] = fabric.unaudited().await;
        let (a, b) = (ranks[0].peer(2).unwrap(), ranks[2].peer(0).unwrap());
        *subscriber.peers.lock().unwrap() = vec![a.clone(), b.clone()];
        subscriber.events.store(0, Ordering::Relaxed);
        late_message_arrives(&a, &b).await;
        ranks[2].close().await.unwrap();
        a.closed().await;
        subscriber.peers.lock().unwrap().clear();
    });
    assert!(subscriber.events.load(Ordering::Relaxed) >= 4);
}
