//! Checks `src/ordering.rs`, compiled against loom's fence.

#[path = "../src/ordering.rs"]
mod ordering;

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::{AtomicU32, fence};

/// Two puts to a window, and two gets from it.
#[test]
fn get_that_sees_a_flag_is_followed_by_one_that_sees_its_data() {
    loom::model(|| {
        let window = Rc::new([(); 2].map(|()| AtomicU32::new(0)));
        let origin = window.clone();
        loom::thread::spawn(move || {
            for word in &*origin {
                word.store(1, Relaxed);
                ordering::finish_stores();
            }
        });
        let get = |index: usize| (window[index].load(Relaxed), ordering::finish_loads()).0;
        assert!(get(1) == 0 || get(0) == 1);
    });
}
