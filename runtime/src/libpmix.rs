//! The few calls of the PMIx client library that joining a job needs. The library is loaded at run time.
//!
//! The types and constants are those of the PMIx Standard's ABI, which every release of `libpmix.so.2` keeps.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const FILE: &str = "libpmix.so.2";

const WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

/// `pmix_key_t`
type Key = [u8; 512];

/// `pmix_proc_t`
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *mut c_char,
    uint32: u32,
    /// The library's union has the size of its largest member, `pmix_envar_t`.
    largest: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: Key,
    flags: u32,
    value: Value,
}

struct Functions {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const Key, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const Key,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// A connection to the PMIx server of the launcher that has started this process. Every call blocks. An error is a
/// sentence for the user.
pub(crate) struct Pmix {
    functions: Functions,
    me: Process,
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers have no preconditions, and it is never unloaded. Each function has the
        // type that `pmix.h` gives it. Older releases have plug-ins that need the library's symbols to be global.
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(Library::open(Some(FILE), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

impl Pmix {
    pub fn init() -> Result<Self, String> {
        let functions = Functions::load().map_err(|cause| {
            format!(
                "the launcher offers PMIx, but its library cannot be loaded: {cause} (put the directory of the \
                 launcher's {FILE} in LD_LIBRARY_PATH, or set TELPHER_MEETING to a host:port of rank 0)"
            )
        })?;
        let mut pmix = Self { functions, me: Process { namespace: [0; _], rank: 0 } };
        // SAFETY: it fills in the process, and is given no directives.
        let status = unsafe { (pmix.functions.init)(&raw mut pmix.me, ptr::null_mut(), 0) };
        let advice = " (has the launcher ended, or is this not its own release of the library?)";
        pmix.check("PMIx_Init", status).map_err(|error| error + advice).map(|()| pmix)
    }

    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    pub fn size(&self) -> Result<u32, String> {
        self.get(WILDCARD, "pmix.job.size", |value| match value.kind {
            // SAFETY: the kind says which member is set.
            UINT32 => Some(unsafe { value.data.uint32 }),
            _ => None,
        })
    }

    /// Other ranks can get the value after the next fence.
    pub fn put(&mut self, name: &str, text: &str) -> Result<(), String> {
        let text = CString::new(text).map_err(|error| error.to_string())?;
        let mut value = Value { kind: STRING, data: Data { largest: [0; _] } };
        value.data.string = text.as_ptr().cast_mut();
        // SAFETY: the key and the string end with a zero and outlive the call, which copies them.
        self.check("PMIx_Put", unsafe {
            (self.functions.put)(SCOPE_GLOBAL, &key(name), &raw mut value)
        })?;
        // SAFETY: it takes nothing.
        self.check("PMIx_Commit", unsafe { (self.functions.commit)() })
    }

    /// Waits for every rank of the job, and brings what they have put to each host.
    pub fn fence(&mut self) -> Result<(), String> {
        let mut value = Value { kind: BOOL, data: Data { largest: [0; _] } };
        value.data.flag = true;
        let collect = Info { key: key("pmix.collect"), flags: 0, value };
        let all = Process { rank: WILDCARD, ..self.me };
        // SAFETY: each pointer is to one value, which the call only reads.
        self.check("PMIx_Fence", unsafe {
            (self.functions.fence)(&raw const all, 1, &raw const collect, 1)
        })
    }

    pub fn get_from_rank_0(&self, name: &str) -> Result<String, String> {
        self.get(0, name, |value| {
            // SAFETY: the kind says which member is set. A string ends with a zero, and is the caller's to free.
            unsafe {
                if value.kind != STRING || value.data.string.is_null() {
                    return None;
                }
                let string = value.data.string;
                let text = CStr::from_ptr(string).to_string_lossy().into_owned();
                libc::free(string.cast());
                Some(text)
            }
        })
    }

    fn get<T>(
        &self,
        rank: u32,
        name: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T, String> {
        let (process, mut value) = (Process { rank, ..self.me }, ptr::null_mut());
        // SAFETY: the pointers are valid for the call, which is given no directives.
        let status = unsafe {
            (self.functions.get)(&raw const process, &key(name), ptr::null(), 0, &raw mut value)
        };
        self.check("PMIx_Get", status)?;
        // SAFETY: after a success, it points to a value from `malloc` that is the caller's to free.
        let read = unsafe { value.as_ref() }.and_then(read);
        // SAFETY: likewise, and nothing refers to it any more.
        unsafe { libc::free(value.cast::<c_void>()) };
        read.ok_or_else(|| {
            format!("the launcher's PMIx server has another type of value for `{name}`")
        })
    }

    /// The library refuses any later call.
    pub fn finalize(&mut self) -> Result<(), String> {
        // SAFETY: it is given no directives.
        self.check("PMIx_Finalize", unsafe { (self.functions.finalize)(ptr::null(), 0) })
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        /// `PMIX_OPERATION_SUCCEEDED`, for a call that needed no reply.
        const DONE_AT_ONCE: c_int = -157;
        if matches!(status, 0 | DONE_AT_ONCE) {
            return Ok(());
        }
        // SAFETY: for any status it returns a static string.
        let cause = unsafe { CStr::from_ptr((self.functions.error_string)(status)) };
        Err(format!("`{call}` has failed with {}", cause.to_string_lossy()))
    }
}

fn key(name: &str) -> Key {
    let mut key: Key = [0; _];
    key[..511][..name.len()].copy_from_slice(name.as_bytes());
    key
}
