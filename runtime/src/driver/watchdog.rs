//! The hang report that comes after a set time.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Endpoint;
use crate::protocol::Unfinished;
use crate::warning::warn;

/// How often it looks within that time. Operations read no clock, so their age is counted in looks.
const LOOKS: u32 = 4;

/// Warns, once for each operation that has waited for `patience`, until the endpoint has closed.
pub(super) async fn watch(endpoint: Option<Arc<Endpoint>>, patience: Duration) {
    let Some(endpoint) = endpoint else { return };
    let mut ages: HashMap<Unfinished, u32> = HashMap::default();
    while tokio::time::timeout(patience / LOOKS, endpoint.closed.wait()).await.is_err() {
        let unfinished = endpoint.with(|core| core.unfinished());
        let age = |operation| ages.get(&operation).map_or(0, |age| age.saturating_add(1));
        ages = unfinished.map(|operation| (operation, age(operation))).collect();
        if ages.values().any(|&age| age == LOOKS) {
            let report = endpoint.with(|core| core.hang_report());
            warn(format_args!("after {}, {report}", humantime::format_duration(patience)));
        }
    }
}
