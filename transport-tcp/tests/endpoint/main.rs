//! Endpoints on the loopback interface, against each other and against plain sockets.

mod connecting;
mod ending;
mod frames;
mod node;
mod strangers;
