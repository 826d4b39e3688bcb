//! How ranks find and talk to each other.
//!
//! Hosts exchange small messages over a [`channel`], with a time limit. Tensors go by a [`Transport`]. Ranks
//! agree there on what they are about to do before they give it to the transport, so that a
//! disagreement is an error and not a hang. Collectives within a layer only tell a neighbour, by [`calls`].

mod calls;
mod channel;
mod failed;
mod group;
mod host;
mod launch;
mod mesh;
#[cfg(feature = "nccl")]
mod nccl;
mod objects;
mod release;
mod rendezvous;
mod star;
mod start;
mod transport;
mod world;

pub use failed::RankFailed;
pub use group::Group;
pub use mesh::{Axis, Mesh};
pub use start::WorldConfig;
pub use transport::{Op, Pending, parts_of};
pub use world::{World, or_fail, zero_with_graph};

use transport::Transport;
