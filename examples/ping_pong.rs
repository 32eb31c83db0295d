//! Two ranks pass a counter back and forth.

#[tokio::main]
async fn main() -> telpher::Result<()> {
    let world = telpher::launch(2).await?; // runs this program as two ranks
    let peer = world.peer(world.rank() ^ 1)?;
    let mut count = [0u64];

    for turn in 0..1000 {
        if turn % 2 == world.rank() {
            peer.send(0, &[count[0] + 1]).await?;
        } else {
            peer.recv(0, &mut count).await?;
        }
    }
    if world.rank() == 0 {
        println!("counted to {} over {}", count[0], peer.route().await?);
    }
    world.close().await
}
