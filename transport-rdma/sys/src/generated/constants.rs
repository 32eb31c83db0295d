// Written by `generate`, from libibverbs 1.14.44.0. Do not edit.
pub const IB_UVERBS_QPF_GRH_REQUIRED: u8 = 1;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const RDMA_OPTION_ID: u8 = 0;
pub const RDMA_OPTION_ID_TOS: u8 = 0;
