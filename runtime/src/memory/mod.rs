//! Memory that the runtime owns, and that peers and devices may therefore touch.

mod pages;

pub(crate) use pages::{Pages, Registrar, Registration, Rights};
