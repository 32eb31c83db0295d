//! The libraries as they are loaded at run time, once, and never unloaded.

mod fallbacks;
mod library;

use std::sync::LazyLock;

use libc::{pthread_cond_t, pthread_mutex_t};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use self::library::Library;

/// Defines a table of one library's functions, and for each a function that calls through the table.
macro_rules! library {
    (
        static $table:ident = $file:literal;
        $(
            #[version = $version:literal $(, or = $fallback:path)?]
            pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;
        )*
    ) => {
        #[allow(clippy::upper_case_acronyms)]
        struct $table {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        static $table: LazyLock<Result<$table, String>> = LazyLock::new(|| {
            let library = Library::open($file)?;
            Ok($table {
                $($name: {
                    // SAFETY: the field has the type that the header gives this version of the function.
                    let found = unsafe { library.function(stringify!($name), $version) };
                    $(let found = found.or(Ok::<_, String>($fallback as _));)?
                    found?
                },)*
            })
        });

        $(pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            let table = $table.as_ref().expect("`load` has succeeded");
            // SAFETY: the caller's promise.
            unsafe { (table.$name)($($argument),*) }
        })*
    };
}

include!("../generated/types.rs");
include!("../generated/verbs.rs");
include!("../generated/cm.rs");

/// Loads both libraries, unless that has been tried before.
///
/// # Errors
/// Which library or function is missing.
pub fn load() -> Result<(), &'static str> {
    VERBS.as_ref().map(drop).and_then(|()| CM.as_ref().map(drop)).map_err(String::as_str)
}
