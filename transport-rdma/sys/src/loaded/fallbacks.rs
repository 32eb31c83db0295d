//! Stand-ins for the functions that an old rdma-core lacks. Each answers as the real one does on an old kernel.

use std::ffi::{c_int, c_uint, c_void};

use super::{IBV_FORK_DISABLED, ibv_fork_status, ibv_reg_mr};
use super::{ibv_access_flags, ibv_ece, ibv_mr, ibv_pd, ibv_qp, rdma_cm_id};

/// Before version 28. Telpher always passes the memory's own address as `_iova`.
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    _iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    let access = access & !ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
    // SAFETY: the caller's promise.
    unsafe { ibv_reg_mr(domain, address, len, access as c_int) }
}

/// Before version 35.
pub extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    IBV_FORK_DISABLED
}

/// This and the other three came with version 31.
pub extern "C" fn ibv_query_ece(_: *mut ibv_qp, _: *mut ibv_ece) -> c_int {
    libc::EOPNOTSUPP
}

pub extern "C" fn rdma_set_local_ece(_: *mut rdma_cm_id, _: *mut ibv_ece) -> c_int {
    libc::EOPNOTSUPP
}

pub use self::{ibv_query_ece as ibv_set_ece, rdma_set_local_ece as rdma_get_remote_ece};
