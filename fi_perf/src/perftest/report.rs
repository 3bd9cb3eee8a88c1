//! Results as table rows, as JSON and as a plot.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use plotters::prelude::*;
use serde::Serialize;

use super::plan::{Plan, Test};

/// What all rows of a run have in common.
#[derive(Serialize)]
pub struct Heading {
    test: Test,
    provider: String,
    domain: Option<String>,
    endpoint_type: String,
    endpoints: usize,
    depth: usize,
    bidirectional: bool,
}

#[derive(Serialize)]
pub struct Row {
    bytes: usize,
    iterations: u64,
    seconds: f64,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Figures {
    Latency { min_us: f64, median_us: f64, mean_us: f64, p99_us: f64, p99_9_us: f64, max_us: f64 },
    Bandwidth { megabytes_per_second: f64, million_operations_per_second: f64 },
}

impl Heading {
    pub fn new(plan: &Plan, domain: Option<String>) -> Self {
        let &Plan { test, endpoints, depth, bidirectional, .. } = plan;
        let (provider, endpoint_type) = (plan.provider.clone(), plan.endpoint_type.clone());
        Self { test, provider, domain, endpoint_type, endpoints, depth, bidirectional }
    }

    fn title(&self) -> String {
        let Self { provider, endpoint_type, endpoints, depth, .. } = self;
        let (test, domain) = (self.test.name(), self.domain.as_deref().unwrap_or("no domain"));
        let ways = if self.bidirectional { ", both ways" } else { "" };
        format!(
            "{test} on {provider} ({domain}), {endpoints} x {endpoint_type}, depth {depth}{ways}"
        )
    }

    pub fn text(&self) -> String {
        let columns: &[&str] = match self.test.is_latency() {
            true => &["min us", "median us", "mean us", "99% us", "99.9% us", "max us"],
            false => &["MB/s", "Mops/s"],
        };
        let columns: String = columns.iter().map(|name| format!(" {name:>11}")).collect();
        format!("# {}\n#{:>9} {:>11}{columns}", self.title(), "bytes", "iterations")
    }

    pub fn json(&self, row: &Row) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            heading: &'a Heading,
            #[serde(flatten)]
            row: &'a Row,
        }
        serde_json::to_string(&Line { heading: self, row })
    }

    /// The figures against the size, on logarithmic axes.
    pub fn svg(&self, rows: &[Row]) -> Result<String> {
        let (unit, curves): (_, &[(&str, usize)]) = match self.test.is_latency() {
            true => ("microseconds", &[("minimum", 0), ("median", 1), ("99%", 3), ("99.9%", 4)]),
            false => ("MB/s", &[("bandwidth", 0)]),
        };
        let points =
            |column: usize| rows.iter().map(move |row| (row.bytes as f64, row.values()[column]));
        let all: Vec<_> = curves.iter().flat_map(|curve| points(curve.1)).collect();
        let (sizes, size_labels) = whole_powers(2.0, all.iter().map(|point| point.0));
        let (figures, _) = whole_powers(10.0, all.iter().map(|point| point.1));

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title(), ("sans-serif", 18))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(sizes.log_scale().base(2.0), figures.log_scale())?;
        let plain = |value: &f64| format!("{}", *value as f32);
        (chart.configure_mesh().x_desc("bytes").y_desc(unit).max_light_lines(0))
            .x_labels(size_labels.min(13))
            .x_label_formatter(&|&bytes| size_label(bytes))
            .y_label_formatter(&plain)
            .draw()?;
        for &(name, column) in curves {
            let style = Palette99::pick(column).filled().stroke_width(2);
            (chart.draw_series(LineSeries::new(points(column), style).point_size(3))?.label(name))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        (chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft))
            .background_style(WHITE.mix(0.7))
            .draw()?;
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}

/// An axis that starts and ends at a power, so that it has labels, and how many powers it covers.
fn whole_powers(base: f64, values: impl Iterator<Item = f64> + Clone) -> (Range<f64>, usize) {
    let exponents = values.map(|value| value.max(1e-6).log(base));
    let low = exponents.clone().fold(f64::MAX, f64::min).floor();
    let high = exponents.fold(f64::MIN, f64::max).floor() + 1.0;
    // The margin keeps rounding from dropping the label at either end.
    (base.powf(low) / 1.1..base.powf(high) * 1.1, (high - low) as usize + 1)
}

fn size_label(bytes: f64) -> String {
    let unit = (bytes.round().log2() as usize / 10).min(3);
    format!("{}{}", (bytes / 1024_f64.powi(unit as i32)) as f32, ["", "k", "m", "g"][unit])
}

impl Row {
    /// `iterations` counts one endpoint's operations in one direction.
    pub fn new(
        plan: &Plan,
        bytes: usize,
        iterations: u64,
        elapsed: Duration,
        laps: Option<Histogram<u64>>,
    ) -> Self {
        let seconds = elapsed.as_secs_f64();
        let figures = match laps {
            Some(laps) => {
                let lap = if plan.test.is_ping_pong() { 2e3 } else { 1e3 };
                let quantile = |quantile| laps.value_at_quantile(quantile) as f64 / lap;
                Figures::Latency {
                    min_us: laps.min() as f64 / lap,
                    median_us: quantile(0.5),
                    mean_us: laps.mean() / lap,
                    p99_us: quantile(0.99),
                    p99_9_us: quantile(0.999),
                    max_us: laps.max() as f64 / lap,
                }
            }
            None => {
                let streams = plan.endpoints * (1 + usize::from(plan.bidirectional));
                let rate = iterations as f64 * streams as f64 / seconds / 1e6;
                Figures::Bandwidth {
                    megabytes_per_second: rate * bytes as f64,
                    million_operations_per_second: rate,
                }
            }
        };
        Self { bytes, iterations, seconds, figures }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn values(&self) -> Vec<f64> {
        match self.figures {
            Figures::Latency { min_us, median_us, mean_us, p99_us, p99_9_us, max_us } => {
                vec![min_us, median_us, mean_us, p99_us, p99_9_us, max_us]
            }
            Figures::Bandwidth { megabytes_per_second, million_operations_per_second } => {
                vec![megabytes_per_second, million_operations_per_second]
            }
        }
    }

    pub fn text(&self) -> String {
        let values = match self.figures {
            Figures::Bandwidth { megabytes_per_second, million_operations_per_second } => {
                format!(" {megabytes_per_second:11.3} {million_operations_per_second:11.6}")
            }
            _ => self.values().iter().map(|value| format!(" {value:11.3}")).collect(),
        };
        format!("{:10} {:11}{values}", self.bytes, self.iterations)
    }
}
