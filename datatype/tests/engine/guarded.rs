//! Memory between two inaccessible pages, so that a stray read faults too.
#![allow(unsafe_code)]

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

/// `pages` zeroed pages. They are never unmapped.
pub fn pages(pages: usize) -> &'static mut [u8] {
    let page = rustix::param::page_size();
    // SAFETY: the mapping is new, and nothing else refers to it.
    unsafe {
        let all = mmap_anonymous(
            std::ptr::null_mut(),
            (pages + 2) * page,
            ProtFlags::empty(),
            MapFlags::PRIVATE,
        )
        .unwrap();
        mprotect(all.byte_add(page), pages * page, MprotectFlags::READ | MprotectFlags::WRITE)
            .unwrap();
        std::slice::from_raw_parts_mut(all.byte_add(page).cast(), pages * page)
    }
}

/// Makes any access to `bytes`, which are whole pages from [`pages`], a fault.
pub fn forbid(bytes: &mut [u8]) {
    // SAFETY: the pages are this test's own, and a fault is how it reports that they were touched.
    unsafe { mprotect(bytes.as_mut_ptr().cast(), bytes.len(), MprotectFlags::empty()).unwrap() }
}
