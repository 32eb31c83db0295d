//! Memory layouts, packers and vectorised reductions.
