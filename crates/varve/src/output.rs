//! All that the commands print.
//!
//! Invariant: text reaches a terminal only through [`plain`], a line at a time. Paths, and the names
//! that errors repeat, come from users and must not move the cursor or forge a line.

use crate::error::{Context, Error, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::io::{self, Write};
use std::time::Duration;
use varve_admin::wire::{Failure, FailureDetail};

/// How often long work is asked for its progress.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a command's result: `value` with `--json`, and `lines` without.
    pub fn show(self, value: &impl Serialize, lines: impl IntoIterator<Item = String>) -> Result<()> {
        let text = if self.json {
            serde_json::to_string(value).context("cannot write JSON")? + "\n"
        } else {
            lines.into_iter().map(|line| plain(&line) + "\n").collect()
        };
        match io::stdout().write_all(text.as_bytes()) {
            // `varve volume list | head -1` is not a failure.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the output"),
        }
    }

    /// With `--json` the warnings go to stderr, so that they are never lost.
    pub fn show_and_warn(
        self,
        value: &impl Serialize,
        lines: Vec<String>,
        warnings: Vec<String>,
    ) -> Result<()> {
        warnings.iter().filter(|_| self.json).for_each(|warning| note(warning));
        self.show(value, lines.into_iter().chain(warnings))
    }

    /// With `--json`, prints an error as the admin API would.
    pub fn failure(self, error: &Error) {
        let error = FailureDetail { code: error.code.clone(), message: error.message.clone() };
        // The same message has gone to stderr.
        let _ = self.show(&Failure { error }, []);
    }
}

/// One line on stderr. If that fails there is nowhere left to say so.
pub fn note(line: &str) {
    let _ = io::stderr().write_all((plain(line) + "\n").as_bytes());
}

/// Spells out control characters, and those that reverse the direction of text.
fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| plain(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Values beside their labels.
pub fn fields(fields: Vec<(&str, String)>) -> Vec<String> {
    table(fields.into_iter().map(|(label, value)| [label.to_owned(), value]))
}

pub fn headed_table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    table(std::iter::once(head.map(str::to_owned)).chain(rows))
}

/// A progress bar on stderr. It shows only on a terminal, and only once there is work to count.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new(label: &'static str) -> Bar {
        let template = "{msg} [{wide_bar}] {binary_bytes}/{binary_total_bytes}, {eta} left";
        let style =
            ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
        Bar(ProgressBar::no_length().with_style(style).with_message(label))
    }

    pub fn set(&self, done_bytes: u64, total_bytes: u64) {
        if total_bytes > 0 {
            self.0.update(|state| {
                state.set_len(total_bytes);
                state.set_pos(done_bytes);
            });
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Sends `tracing` events to stderr, at the level in `VARVE_LOG`.
pub fn start_log(as_json: bool) -> Result<()> {
    let level = match std::env::var("VARVE_LOG") {
        Ok(level) if !level.is_empty() => level.parse().map_err(|_| {
            Error::invalid(format!("VARVE_LOG is {level:?}; set it to error, warn, info, debug or trace"))
        })?,
        _ => tracing::Level::INFO,
    };
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    if as_json {
        log.json().flatten_event(true).with_writer(io::stderr).init();
    } else {
        log.with_writer(|| LogLine).init();
    }
    Ok(())
}

/// The subscriber writes each event in one call.
struct LogLine;

impl Write for LogLine {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelt_out_and_letters_kept() {
        assert_eq!(plain("é 名\x1b[2J\n\u{9b}\u{202e}"), r"é 名\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn columns_line_up() {
        let rows = [["é\n", "1"], ["b", "22"]].map(|row| row.map(str::to_owned));
        assert_eq!(headed_table(["A", "B"], rows), ["A    B", r"é\n  1", "b    22"]);
    }
}
