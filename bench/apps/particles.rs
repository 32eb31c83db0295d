//! Moves N particles for each rank along a periodic line, and sends those that leave to the neighbours.
//!
//! `particles/N` has a struct with padding, which it receives after a probe. `particles/N+vec` has a struct without
//! padding, which it receives by `recv_vec`.

use telpher::datatype::{Element, Plain};
use telpher::{Communicator, Peer, Result};
use telpher_apps::{is_wanted, mix, print_checksum, run, time, unit};

#[derive(Element, Clone, Copy, Default)]
#[repr(C)]
struct Padded {
    x: [f64; 3],
    v: [f64; 3],
    id: u64,
    kind: u8,
}

#[derive(Plain, Clone, Copy, Default)]
#[repr(C)]
struct Dense {
    x: [f64; 3],
    v: [f64; 3],
    id: u64,
    kind: u64,
}

async fn append_padded(from: &Peer, tag: u64, particles: &mut Vec<Padded>) -> Result<()> {
    let (old, new) = (particles.len(), from.probe(tag).await?.count::<Padded>());
    particles.resize(old + new, Padded::default());
    from.recv(tag, &mut particles[old..]).await.map(drop)
}

async fn append_dense(from: &Peer, tag: u64, particles: &mut Vec<Dense>) -> Result<()> {
    particles.extend(from.recv_vec::<Dense>(tag).await?.0);
    Ok(())
}

/// Defines the case for one kind of particle.
macro_rules! case {
    ($case:ident, $Particle:ident, $suffix:literal, $append:ident) => {
        async fn $case(world: &Communicator, n: usize, calls: usize) -> Result<()> {
            let name = format!("particles/{n}{}", $suffix);
            if !is_wanted(&name) {
                return Ok(());
            }
            let (me, size) = (world.rank(), world.size());
            let (left, right) = (world.peer((me + size - 1) % size)?, world.peer((me + 1) % size)?);
            let particle = |id: u64| $Particle {
                x: [unit(id * 2), 0.0, 0.0],
                v: [0.8 * (unit(id * 2 + 1) - 0.5), 1.0, 2.0],
                id,
                kind: (id % 5) as _,
            };
            let mut particles: Vec<_> = (0..n).map(|i| particle((me * n + i) as u64)).collect();
            let (mut to_left, mut to_right) = (vec![], vec![]);

            time(world, &name, calls, 1, async || {
                to_left.clear();
                to_right.clear();
                let mut i = 0;
                while let Some(p) = particles.get_mut(i) {
                    for axis in 0..3 {
                        p.x[axis] += p.v[axis];
                    }
                    if p.x[0] < 0.0 {
                        p.x[0] += 1.0;
                        to_left.push(particles.swap_remove(i));
                    } else if p.x[0] >= 1.0 {
                        p.x[0] -= 1.0;
                        to_right.push(particles.swap_remove(i));
                    } else {
                        i += 1;
                    }
                }
                let mut sends = world.requests();
                sends.send(&left, 0, &to_left);
                sends.send(&right, 1, &to_right);
                let receives = async {
                    $append(&right, 0, &mut particles).await?;
                    $append(&left, 1, &mut particles).await
                };
                tokio::try_join!(sends, receives).map(drop)
            })
            .await?;

            let hash =
                |p: &$Particle| mix(p.id ^ p.x[0].to_bits() ^ mix(me as u64 + u64::from(p.kind)));
            let checksum = particles.iter().map(hash).fold(0, u64::wrapping_add);
            print_checksum(world, &name, checksum).await
        }
    };
}

case!(padded, Padded, "", append_padded);
case!(dense, Dense, "+vec", append_dense);

fn main() -> Result<()> {
    run(async |world| {
        for (n, calls) in [(64, 2000), (2048, 400), (65536, 10)] {
            padded(world, n, calls).await?;
            dense(world, n, calls).await?;
        }
        Ok(())
    })
}
