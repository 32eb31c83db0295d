//! A shared library, and the lookup of its functions by name and version.

use std::ffi::{CString, c_void};
use std::mem;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

pub(super) struct Library {
    handle: *mut c_void,
    file: &'static str,
}

impl Library {
    pub fn open(file: &'static str) -> Result<Self, String> {
        // SAFETY: rdma-core's initialisers have no preconditions, and the library is never unloaded.
        let library = unsafe { unix::Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
        Ok(Self { handle: library.map_err(|error| error.to_string())?.into_raw(), file })
    }

    /// Finds a function. `dlsym` would give its newest version, which a later release may make a different function.
    ///
    /// # Safety
    /// `F` is a pointer to a function of that name and version.
    pub unsafe fn function<F>(&self, name: &str, version: &str) -> Result<F, String> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let missing = || format!("{} is too old to have {name}@{version}", self.file);
        let text = |text| CString::new(text).map_err(|_| missing());
        // SAFETY: the handle is open, and the strings outlive the call.
        let address = unsafe {
            cfg_select! {
                target_env = "gnu" => libc::dlvsym(self.handle, text(name)?.as_ptr(), text(version)?.as_ptr()),
                // Other C libraries have no symbol versions.
                _ => libc::dlsym(self.handle, text(name)?.as_ptr()),
            }
        };
        if address.is_null() {
            return Err(missing());
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { mem::transmute_copy(&address) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_library_or_version_is_named() {
        let missing = Library::open("libtelpher-none.so.1").err().unwrap();
        assert!(missing.starts_with("libtelpher-none.so.1: "), "{missing}");

        let libc = Library::open("libc.so.6").unwrap();
        // SAFETY: nothing is called.
        let missing = unsafe { libc.function::<fn()>("getpid", "GLIBC_0.1") };
        assert_eq!(missing.unwrap_err(), "libc.so.6 is too old to have getpid@GLIBC_0.1");
    }
}
