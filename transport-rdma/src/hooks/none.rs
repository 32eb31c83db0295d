//! The hooks of a build that is not under test: every one compiles to nothing.

#![forbid(unsafe_code)]

use std::io;

use rdma_sys as sys;

use crate::verbs::Limits;

/// Does nothing, unless the `test-hooks` feature is on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hooks {}

impl Hooks {
    pub(crate) fn before_step(&self) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn lower_limits(&self, limits: Limits) -> Limits {
        limits
    }

    pub(crate) fn before_create(&self, _inline: u32) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn after_create(&self, _pair: u32, _depth: usize, inline: usize) -> usize {
        inline
    }

    pub(crate) fn before_modify(&self, _attr: &sys::ibv_qp_attr) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn before_grant(&self, _rights: u32) -> io::Result<()> {
        Ok(())
    }

    pub(crate) fn before_destroy(&self) -> io::Result<()> {
        Ok(())
    }

    #[inline]
    pub(crate) fn allows_probes(&self) -> bool {
        true
    }

    #[inline]
    pub(crate) fn before_post(
        &self,
        _pair: u32,
        _chain: &[sys::ibv_send_wr],
        _entries: &[sys::ibv_sge],
    ) -> io::Result<()> {
        Ok(())
    }

    #[inline]
    pub(crate) fn after_completion(&self, _pair: u32, _id: u64) {}

    #[inline]
    pub(crate) fn after_atomic(&self, result: u64) -> u64 {
        result
    }
}
