//! The ratios as bars on a logarithmic axis.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const BAR_PITCH: u32 = 22;
const AHEAD: RGBColor = RGBColor(0x1f, 0x77, 0xb4);
const BEHIND: RGBColor = RGBColor(0xd6, 0x27, 0x28);

/// Each bar is a label, and the peer's cost over Weft's.
pub fn svg(title: &str, bars: &[(String, f64)]) -> Result<String> {
    let ratios = || bars.iter().map(|bar| bar.1);
    let span = ratios().fold(1.0, f64::min) / 1.5..ratios().fold(2.0, f64::max) * 2.0;
    let mut svg = String::new();
    let size = (860, 100 + BAR_PITCH * bars.len() as u32);
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 18))
        .margin(12)
        .margin_left(290)
        .x_label_area_size(40)
        .build_cartesian_2d(span.clone().log_scale(), 0.0..bars.len() as f64)?;
    (chart.configure_mesh().disable_y_mesh().max_light_lines(0))
        .x_desc("times faster or smaller")
        .x_label_formatter(&|ratio| format!("{}", *ratio as f32))
        .draw()?;
    let font = |side| TextStyle::from(("sans-serif", 14)).pos(Pos::new(side, VPos::Center));
    for (place, &(ref label, ratio)) in bars.iter().rev().enumerate() {
        let (middle, colour) = (place as f64 + 0.5, if ratio < 1.0 { BEHIND } else { AHEAD });
        let corners = [(1.0, middle - 0.35), (ratio, middle + 0.35)];
        chart.plotting_area().draw(&Rectangle::new(corners, colour.filled()))?;
        let (end, height) = chart.backend_coord(&(ratio.max(1.0), middle));
        area.draw_text(&format!("{ratio:.2}"), &font(HPos::Left), (end + 6, height))?;
        area.draw_text(label, &font(HPos::Right), (282, height))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
