//! The core on a simulated network, where a seed decides every delay, drop and death.

mod actor;
mod network;
mod race;
mod simulation;
