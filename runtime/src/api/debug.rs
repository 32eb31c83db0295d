//! `Debug` for the handles, which show a few facts and none of their internals.

/// Takes the implementation's generics, its type, and what to print, written as a closure that returns a struct:
/// `impl_debug!([T: Plain] Window<T>, |window| Window { len: window.len(), .. })`.
/// The `..` is optional, and is printed.
macro_rules! impl_debug {
    ([$($generics:tt)*] $type:ty, |$this:pat_param| $name:ident { $($field:ident: $value:expr,)* .. }) => {
        impl_debug!(finish_non_exhaustive [$($generics)*] $type, $this, $name $(, $field: $value)*);
    };
    ([$($generics:tt)*] $type:ty, |$this:pat_param| $name:ident { $($field:ident: $value:expr),* }) => {
        impl_debug!(finish [$($generics)*] $type, $this, $name $(, $field: $value)*);
    };
    ($finish:ident [$($generics:tt)*] $type:ty, $this:pat_param, $name:ident $(, $field:ident: $value:expr)*) => {
        impl<$($generics)*> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.$finish()
            }
        }
    };
}

pub(super) use impl_debug;
