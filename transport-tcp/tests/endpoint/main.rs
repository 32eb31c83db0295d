//! Endpoints on the loopback interface, against each other and against plain sockets.

mod connecting;
mod ending;
mod frames;
mod interleaving;
mod node;
mod pages;
mod revoking;
mod strangers;
mod transfers;
mod violations;
