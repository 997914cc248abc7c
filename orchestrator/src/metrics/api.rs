//! Metrics of the calls to the daemon's API, counted since the daemon started.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tonic::Code;

type Histograms<Labels> = Family<Labels, Histogram, fn() -> Histogram>;

/// Counts and durations of API calls, by method.
pub struct ApiCalls {
    counts: Family<[(&'static str, String); 2], Counter>,
    times: Histograms<[(&'static str, &'static str); 1]>,
}

impl Default for ApiCalls {
    fn default() -> Self {
        Self {
            counts: Family::default(),
            times: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.00025, 4.0, 9))
            }),
        }
    }
}

impl ApiCalls {
    /// Counts one call. For a stream, `time` is how long it took to open.
    pub fn note(&self, method: &'static str, code: Code, time: Duration) {
        self.counts
            .get_or_create(&[("method", method.into()), ("code", format!("{code:?}"))])
            .inc();
        self.times.get_or_create(&[("method", method)]).observe(time.as_secs_f64());
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "bulkhead_api_calls",
            "Calls of the API, by how they ended",
            self.counts.clone(),
        );
        registry.register(
            "bulkhead_api_call_seconds",
            "How long calls of the API took",
            self.times.clone(),
        );
    }
}
