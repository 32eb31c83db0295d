//! Safe verbs and rdma_cm for Telpher.
