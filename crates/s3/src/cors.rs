//! Which other origins a browser may let use a bucket.

use crate::error::{Code, Result};
use crate::headers::Headers;
use crate::rules::Rules;
use crate::xml::{Element, Xml, malformed};
use http::{HeaderMap, Method};
use varve_bucket::Buckets;

const MAX_RULES: usize = 100;

struct Rule {
    id: Option<String>,
    origins: Vec<String>,
    methods: Vec<String>,
    headers: Vec<String>,
    exposed: Vec<String>,
    max_age_seconds: Option<u64>,
}

pub struct Cors(Vec<Rule>);

fn fits(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}

impl Rule {
    fn parse(element: &Element) -> Result<Self> {
        element.only(&[
            "ID",
            "AllowedOrigin",
            "AllowedMethod",
            "AllowedHeader",
            "ExposeHeader",
            "MaxAgeSeconds",
        ])?;
        let list = |name| element.all(name).map(|item| item.text.trim().to_string()).collect();
        let rule = Self {
            id: element.get("ID").map(String::from),
            origins: list("AllowedOrigin"),
            methods: list("AllowedMethod"),
            headers: list("AllowedHeader"),
            exposed: list("ExposeHeader"),
            max_age_seconds: element
                .integer("MaxAgeSeconds")?
                .map(u64::try_from)
                .transpose()
                .map_err(|_| malformed())?,
        };
        if rule.origins.is_empty() || rule.methods.is_empty() {
            return Err(malformed());
        }
        if let Some(method) = rule
            .methods
            .iter()
            .find(|method| !["GET", "HEAD", "PUT", "POST", "DELETE"].contains(&method.as_str()))
        {
            return Code::InvalidRequest.fail(format!("A CORS rule cannot allow the method {method}."));
        }
        if let Some(pattern) =
            rule.origins.iter().chain(&rule.headers).find(|pattern| pattern.matches('*').count() > 1)
        {
            return Code::InvalidRequest.fail(format!("{pattern} has more than one wildcard."));
        }
        if let Some(name) =
            rule.exposed.iter().find(|name| http::HeaderName::from_bytes(name.as_bytes()).is_err())
        {
            return Code::InvalidRequest.fail(format!("{name} is not the name of a header."));
        }
        Ok(rule)
    }
}

impl Cors {
    pub fn parse(document: &[u8]) -> Result<Self> {
        let root = Element::parse(document, "CORSConfiguration")?;
        if !(1..=MAX_RULES).contains(&root.only(&["CORSRule"])?.children.len()) {
            return Err(malformed());
        }
        root.children.iter().map(Rule::parse).collect::<Result<_>>().map(Self)
    }

    pub fn to_xml(&self) -> String {
        let mut xml = Xml::new("CORSConfiguration");
        for rule in &self.0 {
            xml.open("CORSRule").maybe("ID", rule.id.as_deref());
            let names = ["AllowedOrigin", "AllowedMethod", "AllowedHeader", "ExposeHeader"];
            for (name, list) in
                names.into_iter().zip([&rule.origins, &rule.methods, &rule.headers, &rule.exposed])
            {
                for item in list {
                    xml.text(name, item);
                }
            }
            if let Some(seconds) = rule.max_age_seconds {
                xml.number("MaxAgeSeconds", seconds);
            }
            xml.close();
        }
        xml.finish()
    }

    /// The response headers of the first rule that allows the request.
    fn allow(&self, origin: &str, method: &str, headers: &str) -> Option<Vec<(&'static str, String)>> {
        let headers = headers.to_ascii_lowercase();
        let asked: Vec<&str> = headers.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let (rule, pattern) = self.0.iter().find_map(|rule| {
            let allowed =
                |name: &&str| rule.headers.iter().any(|pattern| fits(&pattern.to_ascii_lowercase(), name));
            let pattern = rule.origins.iter().find(|pattern| fits(pattern, origin))?;
            (rule.methods.iter().any(|known| known == method) && asked.iter().all(allowed))
                .then_some((rule, pattern))
        })?;
        let anyone = pattern == "*";
        let mut answer = vec![
            ("access-control-allow-origin", if anyone { "*" } else { origin }.to_string()),
            ("access-control-allow-credentials", if anyone { "" } else { "true" }.to_string()),
            ("access-control-allow-methods", rule.methods.join(", ")),
            ("access-control-allow-headers", asked.join(", ")),
            ("access-control-expose-headers", rule.exposed.join(", ")),
            (
                "access-control-max-age",
                rule.max_age_seconds.map_or(String::new(), |seconds| seconds.to_string()),
            ),
            ("vary", "Origin, Access-Control-Request-Headers, Access-Control-Request-Method".to_string()),
        ];
        answer.retain(|(_, value)| !value.is_empty());
        Some(answer)
    }
}

/// The CORS headers for a request. Only a preflight request can fail for want of them.
pub async fn answer(
    buckets: &Buckets,
    method: &Method,
    bucket: &str,
    headers: &HeaderMap,
) -> Result<Vec<(&'static str, String)>> {
    let (origin, asked) = (headers.text("origin"), headers.text("access-control-request-method"));
    let rules = buckets.get(bucket).await.map(|bucket| Rules::of(&bucket));
    if method != Method::OPTIONS {
        let allow = || rules.ok()?.cors.as_ref()?.allow(origin?, asked.unwrap_or(method.as_str()), "");
        return Ok(allow().unwrap_or_default());
    }
    let (Some(origin), Some(asked)) = (origin, asked) else {
        return Code::BadRequest.fail("A preflight request needs Origin and Access-Control-Request-Method.");
    };
    let names = headers.text("access-control-request-headers").unwrap_or("");
    let allowed = rules?.cors.as_ref().and_then(|cors| cors.allow(origin, asked, names));
    allowed.ok_or_else(|| Code::AccessForbidden.because("No CORS rule of the bucket allows this request."))
}
