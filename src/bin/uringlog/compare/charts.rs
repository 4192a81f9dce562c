//! Line and bar charts as SVG.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::spread::Spread;

const FONT: (&str, u32) = ("sans-serif", 16);
const GRID: RGBColor = RGBColor(228, 228, 228);
pub const MARK: RGBColor = RGBColor(150, 150, 150);
/// Okabe and Ito's colours, which people with any colour vision can tell apart, and five of Paul Tol's.
pub const COLOURS: [RGBColor; 12] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(51, 34, 136),
    RGBColor(170, 68, 153),
    RGBColor(17, 119, 51),
    RGBColor(153, 153, 51),
    RGBColor(136, 34, 85),
    RGBColor(0, 0, 0),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
];

#[derive(Clone, Copy)]
pub struct Axis {
    pub title: &'static str,
    /// The base, for a logarithmic axis.
    pub log: Option<f64>,
    pub label: fn(f64) -> String,
}

pub struct Line {
    pub name: &'static str,
    pub colour: RGBColor,
    pub points: Vec<(f64, f64)>,
}

impl Axis {
    /// Where a value lies on the axis: itself, or its logarithm.
    fn position(self, value: f64) -> f64 {
        self.log.map_or(value, |base| value.max(0.01).log(base))
    }

    /// The label at a position. A logarithmic axis has labels only at whole powers.
    fn label_at(self, position: f64) -> String {
        match self.log {
            None => (self.label)(position),
            Some(_) if (position - position.round()).abs() > 1e-6 => String::new(),
            Some(base) => (self.label)(base.powf(position)),
        }
    }

    /// The range that holds the values, and how many labels it takes.
    fn span(self, values: impl Iterator<Item = f64>) -> (std::ops::Range<f64>, usize) {
        let Spread { min, max, .. } = Spread::of(values.map(|value| self.position(value)));
        if self.log.is_none() {
            return (0.0..(max * 1.02).max(1e-3), 7);
        }
        let range = min.floor()..max.ceil().max(min.floor() + 1.0);
        let labels = (range.end - range.start) as usize + 1;
        (range, labels.min(12))
    }
}

/// `marks` are values of x that get a vertical line.
pub fn lines(size: (u32, u32), x: Axis, y: Axis, lines: &[Line], marks: &[f64]) -> Result<String> {
    let points = || lines.iter().flat_map(|line| line.points.iter().copied());
    let (x_range, x_labels) = x.span(points().map(|point| point.0));
    let (y_range, y_labels) = y.span(points().map(|point| point.1));
    let legend_width = 50 + text_width(lines.iter().map(|line| line.name));
    draw(size, |area| {
        let (plot, legend) = area.split_horizontally(size.0 - legend_width);
        let mut chart = ChartBuilder::on(&plot)
            .margin(12)
            .margin_right(30)
            .x_label_area_size(44)
            .y_label_area_size(if y.title.is_empty() { 76 } else { 110 })
            .build_cartesian_2d(x_range, y_range.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style(FONT)
            .x_labels(x_labels)
            .y_labels(y_labels)
            .x_label_formatter(&|position| x.label_at(*position))
            .y_label_formatter(&|position| y.label_at(*position))
            .x_desc(x.title)
            .y_desc(y.title)
            .draw()?;
        chart.draw_series(
            marks.iter().map(|&at| PathElement::new([(at, y_range.start), (at, y_range.end)], MARK)),
        )?;
        for (line, top) in lines.iter().zip((24..).step_by(22)) {
            let positions = || line.points.iter().map(|point| (x.position(point.0), y.position(point.1)));
            let stroke = line.colour.stroke_width(2);
            chart.draw_series(LineSeries::new(positions(), stroke))?;
            if line.points.len() <= 16 {
                chart.draw_series(positions().map(|point| Circle::new(point, 3, line.colour.filled())))?;
            }
            legend.draw(&PathElement::new([(0, top), (18, top)], line.colour.stroke_width(4)))?;
            legend.draw(&Text::new(line.name, (26, top), label_style(HPos::Left)))?;
        }
        Ok(())
    })
}

/// A bar to each median, with a whisker from the lowest round to the highest.
pub fn bars(width: u32, x: Axis, bars: &[(&'static str, RGBColor, Spread)]) -> Result<String> {
    let (x_range, labels) = x.span(bars.iter().map(|bar| bar.2.max));
    draw((width, 70 + 32 * bars.len() as u32), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .margin_left(20 + text_width(bars.iter().map(|bar| bar.0)))
            .margin_right(90)
            .x_label_area_size(44)
            .build_cartesian_2d(x_range, 0.0..bars.len() as f64)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style(FONT)
            .x_labels(labels)
            .x_label_formatter(&|position| x.label_at(*position))
            .x_desc(x.title)
            .draw()?;
        for (row, &(name, colour, Spread { median, min, max })) in bars.iter().rev().enumerate() {
            let y = row as f64 + 0.5;
            chart.draw_series([Rectangle::new(
                [(0.0, y - 0.35), (median, y + 0.35)],
                colour.mix(0.75).filled(),
            )])?;
            let ends = [min, max].map(|at| [(at, y - 0.15), (at, y + 0.15)]);
            chart.draw_series(
                ends.into_iter().chain([[(min, y), (max, y)]]).map(|ends| PathElement::new(ends, BLACK)),
            )?;
            let (left, top) = chart.backend_coord(&(0.0, y));
            let (right, _) = chart.backend_coord(&(max, y));
            area.draw(&Text::new(name, (left - 8, top), label_style(HPos::Right)))?;
            area.draw(&Text::new((x.label)(median), (right + 8, top), label_style(HPos::Left)))?;
        }
        Ok(())
    })
}

/// About how many pixels the longest of the names takes.
fn text_width(names: impl Iterator<Item = &'static str>) -> u32 {
    8 * names.map(|name| name.len() as u32).max().unwrap_or(0)
}

fn label_style(side: HPos) -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(side, VPos::Center))
}

fn draw(
    size: (u32, u32),
    paint: impl FnOnce(&DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()>,
) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    paint(&area)?;
    area.present()?;
    drop(area);
    Ok(svg)
}
