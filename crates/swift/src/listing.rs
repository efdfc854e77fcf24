//! What listings of accounts and of containers share: their parameters and their three formats.

use std::fmt::Write;

use http::StatusCode;
use serde_json::Value;
use varve_web::Response;

use crate::access::Call;
use crate::reply::{JSON, PLAIN, Reply, Result, refuse};
use crate::target::Query;
use crate::text::escape_xml;

pub const MAX_ENTRIES: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Plain,
    Json,
    /// With its content type, of which it has two.
    Xml(&'static str),
}

const OFFERS: [(&str, Format); 4] = [
    ("text/plain", Format::Plain),
    ("application/json", Format::Json),
    ("application/xml", Format::Xml("application/xml; charset=utf-8")),
    ("text/xml", Format::Xml("text/xml; charset=utf-8")),
];

impl Format {
    pub fn wanted(call: &Call) -> Result<Self> {
        match call.query.get("format").map(str::to_ascii_lowercase).as_deref() {
            Some("json") => Ok(Self::Json),
            Some("xml") => Ok(OFFERS[2].1),
            Some(_) => Ok(Self::Plain),
            None => Self::accepted(call.header("accept"))
                .ok_or_else(|| refuse(StatusCode::NOT_ACCEPTABLE, "A listing is plain text, JSON or XML.")),
        }
    }

    /// By quality, and then by how exactly it is named.
    pub fn accepted(accept: Option<&str>) -> Option<Self> {
        let mut best = None;
        for item in accept.filter(|accept| !accept.is_empty()).unwrap_or("*/*").split(',') {
            let mut parts = item.split(';').map(str::trim);
            let kind = parts.next().unwrap_or_default().to_ascii_lowercase();
            let quality = parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0f32);
            let fits = |offer: &str| {
                kind == "*/*"
                    || kind.strip_suffix('*').map_or(offer == kind, |start| offer.starts_with(start))
            };
            let rank = (quality, !kind.ends_with('*'));
            if let Some((_, format)) = OFFERS.iter().find(|(offer, _)| fits(offer))
                && quality > 0.0
                && best.is_none_or(|(best, _)| rank > best)
            {
                best = Some((rank, *format));
            }
        }
        best.map(|(_, format)| format)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Plain => PLAIN,
            Self::Json => JSON,
            Self::Xml(content_type) => content_type,
        }
    }
}

pub fn bounds(query: &Query) -> Result<varve_bucket::Query> {
    let text = |name| query.get(name).unwrap_or_default().to_owned();
    // Swift ignores a limit that is not a number.
    let limit = query.get("limit").and_then(|limit| limit.parse().ok()).unwrap_or(MAX_ENTRIES);
    if limit > MAX_ENTRIES {
        return Err(refuse(StatusCode::PRECONDITION_FAILED, format!("Maximum limit is {MAX_ENTRIES}")));
    }
    Ok(varve_bucket::Query {
        prefix: text("prefix"),
        delimiter: text("delimiter"),
        after: text("marker"),
        before: text("end_marker"),
        limit,
        ..Default::default()
    })
}

/// A listing that is being written.
pub struct Page {
    format: Format,
    /// The XML elements of the whole, and of an entry.
    elements: (&'static str, &'static str),
    text: String,
    pub entries: usize,
}

impl Page {
    pub fn new(format: Format, elements: (&'static str, &'static str), name: &str) -> Self {
        let text = match format {
            Format::Plain => String::new(),
            Format::Json => "[".to_owned(),
            Format::Xml(_) => {
                format!(
                    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{} name=\"{}\">",
                    elements.0,
                    escape_xml(name)
                )
            }
        };
        Self { format, elements, text, entries: 0 }
    }

    fn begin_entry(&mut self) -> &mut String {
        if self.format == Format::Json && self.entries > 0 {
            self.text.push(',');
        }
        self.entries += 1;
        &mut self.text
    }

    pub fn add(&mut self, name: &str, fields: &[(&str, Value)]) {
        let (format, element, out) = (self.format, self.elements.1, self.begin_entry());
        match format {
            Format::Plain => _ = writeln!(out, "{name}"),
            Format::Json => {
                _ = write!(out, "{{\"name\":{}", Value::from(name));
                fields.iter().for_each(|(field, value)| _ = write!(out, ",\"{field}\":{value}"));
                out.push('}');
            }
            Format::Xml(_) => {
                _ = write!(out, "<{element}><name>{}</name>", escape_xml(name));
                for (field, value) in fields {
                    let text = value.as_str().map_or_else(|| value.to_string(), escape_xml);
                    _ = write!(out, "<{field}>{text}</{field}>");
                }
                _ = write!(out, "</{element}>");
            }
        }
    }

    pub fn add_prefix(&mut self, prefix: &str) {
        _ = match (self.format, self.begin_entry()) {
            (Format::Plain, out) => writeln!(out, "{prefix}"),
            (Format::Json, out) => write!(out, "{{\"subdir\":{}}}", Value::from(prefix)),
            (Format::Xml(_), out) => {
                write!(out, "<subdir name=\"{0}\"><name>{0}</name></subdir>", escape_xml(prefix))
            }
        };
    }

    pub fn into_text(mut self) -> String {
        match self.format {
            Format::Plain => {}
            Format::Json => self.text.push(']'),
            Format::Xml(_) => _ = write!(self.text, "</{}>", self.elements.0),
        }
        self.text
    }

    pub fn finish(self) -> Response {
        let (content_type, text) = (self.format.content_type(), self.into_text());
        let status = if text.is_empty() { StatusCode::NO_CONTENT } else { StatusCode::OK };
        Response::text(status, content_type, text).with("vary", "Accept")
    }
}
