//! Catches the warnings that Telpher gives.

use std::fmt::Debug;
use std::sync::{Mutex, Once};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static GIVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn start() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing::subscriber::set_global_default(Catcher).unwrap());
    GIVEN.lock().unwrap().clear();
}

/// How many warnings since the test started have mentioned `text`.
pub fn count(text: &str) -> usize {
    GIVEN.lock().unwrap().iter().filter(|warning| warning.contains(text)).count()
}

struct Catcher;

impl Subscriber for Catcher {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            GIVEN.lock().unwrap().push(format!("{value:?}"))
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
