//! Charts as inline SVG.

use super::html::escape;
use super::table::number;

const WIDTH: f64 = 520.0;
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 240.0;
/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

/// Markup in which all text is escaped.
pub struct Figure(String);

impl From<Figure> for String {
    fn from(figure: Figure) -> Self {
        figure.0
    }
}

/// Lines of one colour. Each point is a place on the x axis and microseconds.
pub struct Series {
    pub name: String,
    pub solid: Vec<(f64, f64)>,
    pub dashed: Vec<(f64, f64)>,
}

pub enum Axis {
    /// From zero, in operations a second.
    Rate,
    /// At 0, 1, 2 and so on.
    Named(&'static [&'static str]),
}

fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

fn figure<'a>(title: &str, legend: impl Iterator<Item = &'a str>, height: f64, body: &str) -> Figure {
    let key =
        |(index, name)| format!("<span><b style=\"color:{}\">■</b> {}</span>", colour(index), escape(name));
    let (title, legend) = (escape(title), legend.enumerate().map(key).collect::<String>());
    Figure(format!(
        "<figure><figcaption><b>{title}</b>{legend}</figcaption>\n\
         <svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{title}\">\n{body}</svg></figure>\n"
    ))
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>\n", escape(words))
}

fn rule((x1, y1): (f64, f64), (x2, y2): (f64, f64)) -> String {
    format!("<line x1=\"{x1:.1}\" y1=\"{y1:.1}\" x2=\"{x2:.1}\" y2=\"{y2:.1}\"/>\n")
}

fn duration(micros: f64) -> String {
    match micros {
        1e6.. => format!("{:.0} s", micros / 1e6),
        1e3.. => format!("{:.0} ms", micros / 1e3),
        _ => format!("{micros:.0} µs"),
    }
}

/// Round numbers from zero to at least `most`.
fn rate_ticks(most: f64) -> Vec<(f64, String)> {
    let most = most.clamp(5.0, 1e15);
    let power = 10f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|times| 5.0 * times * power >= most).unwrap_or(10.0) * power;
    let label = |rate: f64| if rate < 100.0 { rate.to_string() } else { number(rate) };
    (0..=(most / step).ceil() as u32).map(|at| f64::from(at) * step).map(|rate| (rate, label(rate))).collect()
}

/// Latency is on a logarithmic axis.
pub fn latencies(title: &str, axis: Axis, all: &[Series]) -> Figure {
    let points = || all.iter().flat_map(|series| series.solid.iter().chain(&series.dashed));
    let decade = |micros: f64| micros.clamp(1.0, 1e12).log10();
    let low = points().map(|point| decade(point.1)).reduce(f64::min).unwrap_or(0.0).floor();
    let high = points().map(|point| decade(point.1)).fold(low + 1.0, f64::max).ceil();
    let (ticks, unit) = match axis {
        Axis::Rate => (rate_ticks(points().map(|point| point.0).fold(0.0, f64::max)), "operations a second"),
        Axis::Named(names) => {
            (names.iter().enumerate().map(|(at, name)| (at as f64, name.to_string())).collect(), "")
        }
    };
    let last = ticks.last().map_or(1.0, |tick| tick.0);
    let x = |value: f64| LEFT + (RIGHT - LEFT) * (value / last).clamp(0.0, 1.0);
    let y = |micros: f64| BOTTOM - (BOTTOM - TOP) * (decade(micros) - low) / (high - low);

    let mut body = text((LEFT + RIGHT) / 2.0, BOTTOM + 36.0, "middle", unit);
    for (value, label) in &ticks {
        body +=
            &(rule((x(*value), TOP), (x(*value), BOTTOM)) + &text(x(*value), BOTTOM + 18.0, "middle", label));
    }
    let times: &[f64] = if high - low > 2.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let marks =
        (low as i32..=high as i32).flat_map(|power| times.iter().map(move |times| times * 10f64.powi(power)));
    for micros in marks.filter(|micros| *micros < 1.5 * 10f64.powf(high)) {
        body += &(rule((LEFT, y(micros)), (RIGHT, y(micros)))
            + &text(LEFT - 8.0, y(micros) + 4.0, "end", &duration(micros)));
    }
    for (index, series) in all.iter().enumerate() {
        let colour = colour(index);
        for (line, dashes, fill) in [(&series.solid, "none", colour), (&series.dashed, "5 4", "transparent")]
        {
            let path: String =
                line.iter().map(|&(at, micros)| format!("{:.1},{:.1} ", x(at), y(micros))).collect();
            body += &format!(
                "<polyline points=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\" stroke-dasharray=\"{dashes}\"/>\n"
            );
            for &(at, micros) in line {
                let (cx, cy, hint) = (x(at), y(micros), number(micros));
                body += &format!(
                    "<circle cx=\"{cx:.1}\" cy=\"{cy:.1}\" r=\"3.5\" fill=\"{fill}\" stroke=\"{colour}\"><title>{hint} µs</title></circle>\n"
                );
            }
        }
    }
    figure(title, all.iter().map(|series| &*series.name), BOTTOM + 44.0, &body)
}

/// For each label, a bar of each kind that it has a value of. `least_scale` is a value that is sure to fit.
pub fn bars(
    title: &str,
    kinds: &[&str],
    rows: &[(String, Vec<Option<f64>>)],
    (unit, least_scale): (&str, f64),
) -> Figure {
    const START: f64 = 150.0;
    let scale = rows
        .iter()
        .flat_map(|(_, values)| values.iter().flatten())
        .fold(least_scale, |a, b| a.max(b.min(f64::MAX)));
    let (mut body, mut y) = (String::new(), TOP);
    for (label, values) in rows {
        body += &text(START - 8.0, y + 11.0, "end", label);
        for (index, value) in values.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?)))
        {
            let (width, colour) = ((value / scale).clamp(0.0, 1.0) * (RIGHT - START - 50.0), colour(index));
            body += &format!(
                "<rect x=\"{START}\" y=\"{y}\" width=\"{width:.1}\" height=\"14\" fill=\"{colour}\"/>\n"
            );
            body += &text(START + width + 6.0, y + 11.0, "start", &format!("{}{unit}", number(value)));
            y += 17.0;
        }
        y += if values.iter().any(Option::is_some) { 10.0 } else { 27.0 };
    }
    figure(title, kinds.iter().copied(), y, &body)
}
