//! The algorithms of the collectives, built on sends and receives in their communicator's internal context.
//!
//! Each runs as a [`Collective`], which numbers it and tags its messages, and takes its steps through [`exchange`]. The
//! algorithms work on a [`Subgroup`], so that those for several hosts are composed of those for one host. Making
//! a communicator, a window or a halo plan is a collective too.

mod agreement;
mod allgather;
mod alltoall;
mod barrier;
mod blocks;
pub(crate) mod brief;
mod broadcast;
mod buffers;
mod collective;
mod combine;
mod comm;
mod edges;
mod exchange;
mod gather;
mod graph;
pub(crate) mod grid;
pub(crate) mod halo;
mod memory;
mod packed_blocks;
mod partition;
mod reduce;
mod reduce_scatter;
mod reductions;
mod scan;
mod split;
mod subgroup;
mod tree;
mod wide_tree;
pub(crate) mod window;

pub(crate) use self::allgather::allgather;
pub(crate) use self::alltoall::alltoall;
pub(crate) use self::barrier::barrier;
use self::blocks::{Blocks, digest};
pub(crate) use self::buffers::Buffers;
use self::buffers::elements;
use self::collective::Collective;
pub(crate) use self::combine::Fold;
use self::combine::{Combiner, FusedReduction, Side};
pub(crate) use self::comm::{Comm, CommState};
pub(crate) use self::gather::gather_or_scatter;
pub(crate) use self::graph::GraphState;
use self::memory::{Duplex, Load, PIECE, Ranges, Store, copy};
use self::packed_blocks::BlockFormat;
pub(crate) use self::partition::Partition;
use self::partition::{DisjointLayouts, Parts};
use self::reduce::PartialResult;
pub(crate) use self::reductions::{reduce_one, reduce_scatter_varying, reduction};
use self::subgroup::{Hosts, RankOrder, Subgroup};
use self::tree::Tree;
