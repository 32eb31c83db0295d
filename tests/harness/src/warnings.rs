//! Catches the warnings that Telpher gives and, on request, all that it traces.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use crate::fabric::wait_until;

static RECORDED: Mutex<Vec<String>> = Mutex::new(Vec::new());
static CATCHES_ALL: AtomicBool = AtomicBool::new(false);

pub fn start() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    CATCHES_ALL.store(false, Ordering::Relaxed);
    RECORDED.lock().unwrap().clear();
}

/// For the rest of the test, records every span and event as if it were a warning.
pub fn catch_all() {
    CATCHES_ALL.store(true, Ordering::Relaxed);
}

/// How many warnings since the test started have mentioned `text`. A field reads ` name=value`.
pub fn count(text: &str) -> usize {
    RECORDED.lock().unwrap().iter().filter(|warning| warning.contains(text)).count()
}

/// Waits for `times` warnings that mention `text`, and checks that there are no more. A thread logs only once it has
/// released the lock, so a test may see what happened before the warning of it.
pub async fn expect(text: &str, times: usize) {
    wait_until(&format!("\"{text}\" is logged"), || count(text) >= times).await;
    assert_eq!(count(text), times, "{text}");
}

struct Recorder;

fn writer(line: &mut String) -> impl FnMut(&Field, &dyn Debug) {
    move |field, value| match field.name() {
        "message" => write!(line, "{value:?}").unwrap(),
        name => write!(line, " {name}={value:?}").unwrap(),
    }
}

impl Subscriber for Recorder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN || CATCHES_ALL.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut writer(&mut line));
        eprintln!("{line}");
        RECORDED.lock().unwrap().push(line);
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut line = format!("span {}", span.metadata().name());
        span.record(&mut writer(&mut line));
        RECORDED.lock().unwrap().push(line);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
