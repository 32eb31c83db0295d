// Written by `generate`, from libibverbs 1.14.44.0. Do not edit.
library! {
    static CM = "librdmacm.so.1";
    #[version = "RDMACM_1.0"]
    pub fn rdma_create_event_channel() -> *mut rdma_event_channel;
    #[version = "RDMACM_1.0"]
    pub fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
    #[version = "RDMACM_1.0"]
    pub fn rdma_create_id(
        channel: *mut rdma_event_channel,
        id: *mut *mut rdma_cm_id,
        context: *mut ::core::ffi::c_void,
        ps: rdma_port_space::Type,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_destroy_id(id: *mut rdma_cm_id) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_bind_addr(id: *mut rdma_cm_id, addr: *mut sockaddr) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_resolve_addr(
        id: *mut rdma_cm_id,
        src_addr: *mut sockaddr,
        dst_addr: *mut sockaddr,
        timeout_ms: ::core::ffi::c_int,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_resolve_route(
        id: *mut rdma_cm_id,
        timeout_ms: ::core::ffi::c_int,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_connect(
        id: *mut rdma_cm_id,
        conn_param: *mut rdma_conn_param,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.2"]
    pub fn rdma_establish(id: *mut rdma_cm_id) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_listen(id: *mut rdma_cm_id, backlog: ::core::ffi::c_int) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_accept(id: *mut rdma_cm_id, conn_param: *mut rdma_conn_param)
    -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_reject(
        id: *mut rdma_cm_id,
        private_data: *const ::core::ffi::c_void,
        private_data_len: u8,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_disconnect(id: *mut rdma_cm_id) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_get_cm_event(
        channel: *mut rdma_event_channel,
        event: *mut *mut rdma_cm_event,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.0"]
    pub fn rdma_get_src_port(id: *mut rdma_cm_id) -> __be16;
    #[version = "RDMACM_1.0"]
    pub fn rdma_event_str(event: rdma_cm_event_type::Type) -> *const ::core::ffi::c_char;
    #[version = "RDMACM_1.0"]
    pub fn rdma_set_option(
        id: *mut rdma_cm_id,
        level: ::core::ffi::c_int,
        optname: ::core::ffi::c_int,
        optval: *mut ::core::ffi::c_void,
        optlen: usize,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.2"]
    pub fn rdma_init_qp_attr(
        id: *mut rdma_cm_id,
        qp_attr: *mut ibv_qp_attr,
        qp_attr_mask: *mut ::core::ffi::c_int,
    ) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.3", or = fallbacks::rdma_set_local_ece]
    pub fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> ::core::ffi::c_int;
    #[version = "RDMACM_1.3", or = fallbacks::rdma_get_remote_ece]
    pub fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> ::core::ffi::c_int;
}
