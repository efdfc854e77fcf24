//! The parts of a page that needs no other file.
//!
//! Invariant: text reaches the page only through [`escape`]. A report may come from anyone.

use super::table::Table;

const STYLE: &str = include_str!("page.css");

pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' | '<' | '>' | '"' | '\'' => safe += &format!("&#{};", u32::from(c)),
            _ if c.is_control() => safe.push('\u{fffd}'),
            _ => safe.push(c),
        }
    }
    safe
}

pub struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let title = escape(title);
        Self(format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title}</title>\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn element(&mut self, tag: &'static str, class: &'static str, text: &str) {
        self.0 += &format!("<{tag} class=\"{class}\">{}</{tag}>\n", escape(text));
    }

    pub fn section(&mut self, title: &str, explanation: &str) {
        self.element("h2", "", title);
        self.element("p", "note", explanation);
    }

    pub fn table(&mut self, table: &Table) {
        self.0 += "<div class=\"wide\"><table>\n";
        for (number, row) in table.rows.iter().enumerate() {
            let tag = if number == 0 { "th" } else { "td" };
            self.0 += "<tr>";
            for (at, cell) in row.iter().enumerate() {
                let class = if at < table.labels { "" } else { " class=\"number\"" };
                self.0 += &format!("<{tag}{class}>{}</{tag}>", escape(cell));
            }
            self.0 += "</tr>\n";
        }
        self.0 += "</table></div>\n";
    }

    pub fn figures(&mut self, figures: impl IntoIterator<Item = super::chart::Figure>) {
        self.0 += "<div class=\"figures\">\n";
        self.0.extend(figures.into_iter().map(String::from));
        self.0 += "</div>\n";
    }

    pub fn finish(mut self) -> String {
        let origin = "Measured by varve bench, with workloads of its own. These are not SPC or SPEC results.";
        self.element("footer", "note", origin);
        self.0 + "</html>\n"
    }
}
