//! A rank's conversation with its launcher's PMIx server. The library's calls block, so a thread makes them.

use std::sync::mpsc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::oneshot;

use super::LauncherStore;
use crate::clock::timeout;
use crate::libpmix::Pmix;
use crate::{Error, Result};

type Call = Box<dyn FnOnce(&mut Result<Pmix, String>) + Send>;

pub(crate) struct PmixClient {
    calls: mpsc::Sender<Call>,
    time_limit: Duration,
}

impl PmixClient {
    /// Connects to the server. Returns this process's rank, and the number of ranks.
    pub async fn start(time_limit: Duration) -> Result<(Self, u32, u32)> {
        let (calls, queue) = mpsc::channel::<Call>();
        let serve = move || {
            let mut pmix = Pmix::init();
            queue.into_iter().for_each(|call| call(&mut pmix));
        };
        let thread = std::thread::Builder::new().name("telpher-pmix".into()).spawn(serve);
        thread.map_err(|cause| Error::system("start a thread for PMIx", cause))?;
        let client = Self { calls, time_limit };
        let (rank, ranks) = client.call(SILENT, |pmix| Ok((pmix.rank(), pmix.size()?))).await?;
        Ok((client, rank, ranks))
    }

    /// `late` is what a time-out means.
    async fn call<T: Send + 'static>(
        &self,
        late: &str,
        call: impl FnOnce(&mut Pmix) -> Result<T, String> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        _ = self.calls.send(Box::new(move |pmix| {
            _ = answer.send(pmix.as_mut().map_err(|cause| cause.clone()).and_then(call));
        }));
        let Ok(Ok(result)) = timeout(self.time_limit, answered).await else {
            let waited = humantime::format_duration(self.time_limit);
            return Err(Error::startup(format!(
                "{late} within {waited} (TELPHER_START_TIMEOUT sets the limit)"
            )));
        };
        result.map_err(Error::startup)
    }
}

const SILENT: &str = "the launcher's PMIx server did not answer";

#[async_trait]
impl LauncherStore for PmixClient {
    async fn put(&mut self, name: &'static str, value: &str) -> Result<()> {
        let value = value.to_owned();
        self.call(SILENT, move |pmix| pmix.put(name, &value)).await
    }

    async fn get(&mut self, name: &'static str) -> Result<String> {
        self.call(SILENT, move |pmix| pmix.get_from_rank_0(name)).await
    }

    async fn barrier(&mut self) -> Result<()> {
        self.call("some rank, which PMIx does not name, did not join", |pmix| pmix.fence()).await
    }

    async fn finalize(&mut self) -> Result<()> {
        self.call(SILENT, Pmix::finalize).await
    }
}
