//! The attributes of a loopback queue pair (QP), which is connected to itself without rdma_cm.

use std::{io, mem};

use telpher_rdma_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as state};

use super::{Device, checked};

impl Device {
    /// The attributes that move the QP `qpn` to `state` with itself as the destination, and their mask.
    pub(super) fn loopback_attributes(
        &self,
        qpn: u32,
        state: state::Type,
    ) -> io::Result<(sys::ibv_qp_attr, i32)> {
        // SAFETY: it holds only numbers.
        let mut attr: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attr.qp_state = state;
        let mask = match state {
            state::IBV_QPS_INIT => {
                (attr.port_num, attr.pkey_index) = (self.port().number, self.pkey_index()?);
                Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS
            }
            state::IBV_QPS_RTR => {
                (attr.ah_attr, attr.dest_qp_num) = (self.own_address()?, qpn);
                attr.path_mtu = self.port().mtu.into();
                Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN
                    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | Mask::IBV_QP_MIN_RNR_TIMER
            }
            _ => {
                Mask::IBV_QP_SQ_PSN
                    | Mask::IBV_QP_MAX_QP_RD_ATOMIC
                    | Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY
            }
        };
        Ok((attr, (mask | Mask::IBV_QP_STATE).0 as i32))
    }

    fn pkey_index(&self) -> io::Result<u16> {
        let port = self.port();
        if port.ethernet {
            return Ok(0);
        }
        // SAFETY: the context is open.
        let index = unsafe { sys::ibv_get_pkey_index(self.context(), port.number, port.pkey) };
        index
            .try_into()
            .map_err(|_| io::Error::other("the P_Key is no longer in the port's partition table"))
    }

    /// InfiniBand names a port by its LID, and RoCE by the GID of the endpoint's IP address. Some InfiniBand ports, such
    /// as those of virtual functions, need both: they require a global route header (GRH) on every packet.
    fn own_address(&self) -> io::Result<sys::ibv_ah_attr> {
        let (context, port) = (self.context(), self.port());
        // SAFETY: both hold only numbers.
        let (mut now, mut address): (sys::ibv_port_attr, sys::ibv_ah_attr) =
            unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the attributes are valid for writes.
        checked(unsafe { sys::ibv_query_port(context, port.number, (&raw mut now).cast()) })?;
        self.hooks().after_port_query(&mut now);
        (address.port_num, address.dlid) = (port.number, now.lid);
        if now.link_layer == sys::IBV_LINK_LAYER_ETHERNET
            || now.flags & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0
        {
            let is_own = |&index: &u8| {
                let mut gid = sys::ibv_gid { raw: [0; 16] };
                // SAFETY: the context is open, and any bytes are a valid GID.
                unsafe {
                    sys::ibv_query_gid(context, port.number, index.into(), &mut gid) == 0
                        && gid.raw == port.gid
                }
            };
            let index = (0..=u8::MAX).take(now.gid_tbl_len as usize).find(is_own);
            address.grh.sgid_index = index.ok_or(io::ErrorKind::AddrNotAvailable)?;
            address.grh.dgid.raw = port.gid;
            (address.is_global, address.grh.hop_limit) = (1, u8::MAX);
        }
        Ok(address)
    }
}
