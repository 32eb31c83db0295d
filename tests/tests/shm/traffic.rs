//! What the ranks of these tests send.

use std::cell::Cell;
use std::pin::pin;
use std::thread;
use std::time::Duration;

use telpher::Communicator;
use telpher_harness::payload::pattern;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The places of two flags in a sender's window.
const POSTED: usize = 0;
const GO_ON: usize = 1;

/// Sends an owned 4 MiB each way between two ranks. The sender does not poll until the receiver has
/// either read it all by itself or found that it cannot. Returns whether this rank read by itself.
pub async fn exchange_with_busy_senders(world: &Communicator) -> bool {
    let (me, len) = (world.rank(), 4 << 20);
    let peer = world.peer(1 - me).unwrap();
    // A window would start the progress thread, which would send the message for a busy sender.
    world.disable_progress_thread();
    let flags = world.window::<u8>(2).await.unwrap();
    let mut read_alone = false;
    for sender in [0, 1] {
        let (at_sender, mut flag) = (flags.on(sender).unwrap(), [0_u8]);
        if me == sender {
            let mut send = pin!(peer.send_owned(0, pattern(me, len)));
            assert!(futures::poll!(&mut send).is_pending());
            flags.write(POSTED, &[1_u8]).unwrap();
            while flag == [0] {
                thread::sleep(POLL_INTERVAL);
                flags.read(GO_ON, &mut flag).unwrap();
            }
            send.await.0.unwrap();
        } else {
            while flag == [0] {
                tokio::time::sleep(POLL_INTERVAL).await;
                at_sender.get(POSTED, &mut flag).await.unwrap();
            }
            let received = Cell::new(false);
            let receive = async {
                assert!(peer.recv_vec::<u8>(0).await.unwrap().0 == pattern(sender, len));
                received.set(true);
            };
            let release = async {
                while !received.get() && peer.is_memory_readable() {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                read_alone = received.get();
                at_sender.put(GO_ON, &[1_u8]).await.unwrap();
            };
            tokio::join!(receive, release);
        }
        world.barrier().await.unwrap();
    }
    read_alone
}

/// Moves `len` bytes between every two ranks: borrowed, in a pool buffer, and through a window.
pub async fn use_every_path(world: &Communicator, len: usize) -> telpher::Result<()> {
    let (me, size) = (world.rank(), world.size());
    let (ours, mut into) = (pattern(me, len), vec![0_u8; len]);
    let mut buffer = world.buffer::<u8>(len)?;
    buffer.copy_from_slice(&ours);
    let window = world.window::<u8>(len).await?;
    window.write(0, &ours)?;
    world.barrier().await?;

    for distance in 1..size {
        let (to, from) =
            (world.peer((me + distance) % size)?, world.peer((me + size - distance) % size)?);
        let theirs = pattern(from.rank(), len);
        let check = |into: &mut Vec<u8>| {
            assert!(*into == theirs);
            into.fill(0);
        };
        tokio::try_join!(to.send(1, &ours), from.recv(1, &mut into))?;
        check(&mut into);
        let ((sent, back), received) =
            tokio::join!(to.send_owned(2, buffer), from.recv(2, &mut into));
        buffer = sent.and(received).map(|_| back)?;
        check(&mut into);
        window.on(from.rank())?.get(0, &mut into).await?;
        check(&mut into);
    }
    world.barrier().await
}
