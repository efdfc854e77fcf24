//! The conditions of a policy's statement.

use super::{Facts, check_variables, expand, malformed, spend, strings};
use crate::error::Result;
use crate::text::{self, fits};
use ipnet::IpNet;
use serde_json::Value;
use std::cell::Cell;
use std::cmp::Ordering;
use std::net::IpAddr;

/// Keys that say who calls. Those that only AWS can give are never present.
const CALLER_KEYS: &str = "aws:principalaccount aws:principalarn aws:userid aws:principalorgid aws:sourceaccount \
    aws:sourcearn aws:sourceowner aws:sourcevpc aws:sourcevpce";
const OTHER_KEYS: &str = "aws:currenttime aws:epochtime aws:principaltype aws:principalisawsservice aws:referer \
    aws:requestedregion aws:resourceaccount aws:securetransport aws:sourceip aws:useragent aws:username \
    s3:authtype s3:delimiter s3:existingobjecttag/ s3:if-match s3:if-none-match s3:max-keys \
    s3:object-lock-legal-hold s3:object-lock-mode s3:object-lock-remaining-retention-days \
    s3:object-lock-retain-until-date s3:objectcreationoperation s3:prefix s3:requestobjecttag/ \
    s3:requestobjecttagkeys s3:resourceaccount s3:signatureage s3:signatureversion s3:versionid";

/// A key's name ignores case, but the name of a tag in it does not.
pub fn normalise(key: &str) -> String {
    let (name, tag) = key.split_at(key.find('/').unwrap_or(key.len()));
    name.to_ascii_lowercase() + tag
}

pub fn is_known(key: &str) -> bool {
    let name = key.split_inclusive('/').next().unwrap_or("");
    name.starts_with("s3:x-amz-")
        || CALLER_KEYS.split(' ').chain(OTHER_KEYS.split(' ')).any(|known| known == name)
}

#[derive(Clone, Copy)]
enum Test {
    Equals,
    EqualsIgnoringCase,
    Like,
    /// How to read both sides, and which order passes.
    Compare(fn(&str) -> Option<f64>, fn(Ordering) -> bool),
    InNetwork,
    Absent,
}

pub struct Condition {
    key: String,
    values: Vec<String>,
    test: Test,
    negated: bool,
    /// Whether every value of the request must pass, or only one.
    every: bool,
    if_exists: bool,
}

fn numeric(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

fn date(text: &str) -> Option<f64> {
    let unix_ms = text::from_iso_time(text).or_else(|| text::from_iso_time(&format!("{text}T00:00:00Z")));
    numeric(text).or(unix_ms.map(|ms| ms as f64 / 1000.0))
}

fn truth(text: &str) -> Option<f64> {
    text::boolean(text).map(f64::from)
}

fn network(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn test(operator: &str) -> Option<Test> {
    let compare = |read, relation| {
        let passes = match relation {
            "Equals" => Ordering::is_eq,
            "LessThan" => Ordering::is_lt,
            "LessThanEquals" => Ordering::is_le,
            "GreaterThan" => Ordering::is_gt,
            "GreaterThanEquals" => Ordering::is_ge,
            _ => return None,
        };
        Some(Test::Compare(read, passes))
    };
    match operator {
        "StringEquals" => Some(Test::Equals),
        "StringEqualsIgnoreCase" => Some(Test::EqualsIgnoringCase),
        "StringLike" | "ArnLike" | "ArnEquals" => Some(Test::Like),
        "IpAddress" => Some(Test::InNetwork),
        "Null" => Some(Test::Absent),
        "Bool" => compare(truth as fn(&str) -> Option<f64>, "Equals"),
        _ => match operator.strip_prefix("Numeric") {
            Some(relation) => compare(numeric, relation),
            None => compare(date, operator.strip_prefix("Date")?),
        },
    }
}

impl Condition {
    pub fn parse(block: &Value, variables: bool) -> Result<Vec<Self>> {
        let shapeless = || malformed("A Condition maps operators to keys, and keys to values.");
        let mut conditions = Vec::new();
        for (operator, keys) in block.as_object().ok_or_else(shapeless)? {
            let unknown = || malformed(format!("Invalid Condition type: {operator}"));
            let (quantifier, name) = operator.split_once(':').unwrap_or(("", operator));
            let (name, if_exists) = name.strip_suffix("IfExists").map_or((name, false), |name| (name, true));
            let negated = ["NotEquals", "NotLike", "NotIpAddress"].iter().any(|form| name.contains(form));
            let test = test(&name.replacen("Not", "", negated.into())).ok_or_else(unknown)?;
            let every = match quantifier {
                "" => negated,
                "ForAllValues" => true,
                "ForAnyValue" => false,
                _ => return Err(unknown()),
            };
            for (key, values) in keys.as_object().ok_or_else(shapeless)? {
                let condition =
                    Self { key: normalise(key), values: strings(values)?, test, negated, every, if_exists };
                condition.check(variables)?;
                conditions.push(condition);
            }
        }
        Ok(conditions)
    }

    fn check(&self, variables: bool) -> Result<()> {
        if !is_known(&self.key) {
            return Err(malformed(format!("Policy has an invalid condition key: {}", self.key)));
        }
        for value in &self.values {
            let readable = match self.test {
                Test::Compare(read, _) => read(value).is_some(),
                Test::InNetwork => network(value).is_some(),
                Test::Absent => truth(value).is_some(),
                _ => !variables || check_variables(value).map(|()| true)?,
            };
            if !readable {
                return Err(malformed(format!("{value} does not suit its condition on {}.", self.key)));
            }
        }
        Ok(())
    }

    pub fn holds(&self, facts: Facts, variables: Option<Facts>, steps: &Cell<usize>) -> bool {
        let actual = facts(&self.key);
        if let Test::Absent = self.test {
            return self.values.iter().any(|value| text::boolean(value) == Some(actual.is_empty()));
        }
        let passes = |actual: &String| {
            self.values.iter().any(|wanted| self.matches(actual, wanted, variables, steps) == Some(true))
                != self.negated
        };
        (self.if_exists && actual.is_empty())
            || if self.every { actual.iter().all(passes) } else { actual.iter().any(passes) }
    }

    fn matches(
        &self,
        actual: &str,
        wanted: &str,
        variables: Option<Facts>,
        steps: &Cell<usize>,
    ) -> Option<bool> {
        spend(steps, actual.len())?;
        Some(match self.test {
            Test::Equals => expand(wanted, variables, false)? == actual,
            Test::EqualsIgnoringCase => {
                expand(wanted, variables, false)?.to_lowercase() == actual.to_lowercase()
            }
            Test::Like => fits(&expand(wanted, variables, true)?, actual, steps),
            Test::Compare(read, passes) => passes(read(actual)?.partial_cmp(&read(wanted)?)?),
            Test::InNetwork => network(wanted)?.contains(&actual.parse::<IpAddr>().ok()?),
            Test::Absent => false,
        })
    }

    /// Whether only fixed callers, or a narrow network, can meet it.
    pub fn pins_caller(&self) -> bool {
        let fixed = |value: &String| match self.test {
            Test::InNetwork => {
                let narrow = |net: IpNet| net.prefix_len() >= if net.addr().is_ipv4() { 8 } else { 32 };
                self.key == "aws:sourceip" && network(value).is_some_and(narrow)
            }
            Test::Equals | Test::EqualsIgnoringCase | Test::Like => {
                let named = !value.contains(['*', '?', '$']) && !value.eq_ignore_ascii_case("anonymous");
                named && CALLER_KEYS.split(' ').any(|known| known == self.key)
            }
            _ => false,
        };
        !self.negated && !self.every && !self.if_exists && self.values.iter().all(fixed)
    }
}
