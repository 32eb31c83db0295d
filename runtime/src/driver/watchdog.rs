//! The hang report that comes after a set time.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Endpoint;
use crate::protocol::OpRef;
use crate::warning::warn;

/// How often the watchdog checks within that time. Operations read no clock, so their age is counted in checks.
const CHECKS: u32 = 4;

/// Warns, once for each operation that has waited for `timeout`, until the endpoint has closed.
pub(super) async fn watch(endpoint: Option<Arc<Endpoint>>, timeout: Duration) {
    let Some(endpoint) = endpoint else { return };
    let mut ages: HashMap<OpRef, u32> = HashMap::default();
    while tokio::time::timeout(timeout / CHECKS, endpoint.closed.wait()).await.is_err() {
        let unfinished = endpoint.with(|core| core.unfinished());
        let age = |operation| ages.get(&operation).map_or(0, |age| age.saturating_add(1));
        ages = unfinished.into_iter().map(|operation| (operation, age(operation))).collect();
        if ages.values().any(|&age| age == CHECKS) {
            let report = endpoint.with(|core| core.hang_report());
            warn(format_args!("after {}, {report}", humantime::format_duration(timeout)));
        }
    }
}
