//! Checks every generated type, field and constant against those that `rdma-sys` makes from this machine's headers.

use std::mem::offset_of;

/// The size of the field that `_pick` points to.
fn size_of_field<T, F>(_pick: fn(&T) -> *const F) -> usize {
    size_of::<F>()
}

/// Asserts that `$facts` is the same with either set of bindings as `$sys`.
macro_rules! same {
    ($sys:ident => $facts:expr) => {
        let loaded = {
            use crate as $sys;
            $facts
        };
        let linked = {
            use rdma_sys as $sys;
            $facts
        };
        assert_eq!(loaded, linked, "{}", stringify!($facts));
    };
}

macro_rules! agree {
    (type $type:ident) => {
        same!(sys => (size_of::<sys::$type>(), align_of::<sys::$type>()));
    };
    (field $type:ident.$field:ident) => {
        same!(sys => (offset_of!(sys::$type, $field), size_of_field(|it: &sys::$type| &raw const it.$field)));
    };
    (const $($path:tt)*) => {
        same!(sys => sys::$($path)* as i64);
    };
}

#[test]
fn both_bindings_agree_on_every_layout_and_constant() {
    include!("generated/agreement.rs");
}
