//! Bucket policies.
//!
//! Invariant: a policy is accepted only if all of it is understood. A field, operator or key that
//! was skipped could be the one that restricts a grant.

mod condition;

use crate::error::{Code, Error, Result};
use crate::text::fits;
use condition::Condition;
use serde_json::{Map, Value};
use std::cell::Cell;

pub const MAX_POLICY_BYTES: usize = 20 << 10;

/// A request is denied if judging it takes more, at about one step for each character compared.
const MOST_STEPS: usize = 250_000;

/// The values that a request has for a condition key, whose name is in lower case up to any slash.
pub type Facts<'a> = &'a dyn Fn(&str) -> Vec<String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allow,
    Deny,
    Silent,
}

pub struct Policy(Vec<Statement>);

struct Statement {
    allows: bool,
    principals: Patterns,
    actions: Patterns,
    resources: Patterns,
    conditions: Vec<Condition>,
    /// Policies of the older version take `${...}` literally.
    variables: bool,
}

/// The list under `Field` or under `NotField`.
struct Patterns {
    list: Vec<String>,
    negated: bool,
}

fn malformed(message: impl Into<String>) -> Error {
    Code::MalformedPolicy.because(message.into())
}

/// `None` once no steps are left.
fn spend(steps: &Cell<usize>, count: usize) -> Option<()> {
    steps.update(|left| left.saturating_sub(count));
    (steps.get() > 0).then_some(())
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn strings(value: &Value) -> Result<Vec<String>> {
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err(malformed(format!("{value} is not a string."))),
    };
    match one_or_many(value) {
        [] => Err(malformed("A list in the policy is empty.")),
        values => values.iter().map(text).collect(),
    }
}

fn fields<'a>(value: &'a Value, known: &[&str]) -> Result<&'a Map<String, Value>> {
    let fields = value.as_object().ok_or_else(|| malformed(format!("{value} is not an object.")))?;
    match fields.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(malformed(format!("Unknown field {name}"))),
        None => Ok(fields),
    }
}

/// Tenants' names, or `*`.
fn principals(value: &Value) -> Result<Vec<String>> {
    if value == "*" {
        return Ok(vec!["*".into()]);
    }
    let mut tenants = Vec::new();
    for (kind, names) in fields(value, &["AWS", "CanonicalUser", "Service"])? {
        // No AWS service ever calls, so a statement about one applies to nobody.
        for name in strings(names)?.iter().filter(|_| kind != "Service") {
            let tenant = name
                .strip_prefix("arn:aws:iam::")
                .and_then(|rest| rest.strip_suffix(":root"))
                .unwrap_or(name);
            if name != "*" && (tenant.is_empty() || tenant.contains([':', '/', '*', '?'])) {
                return Err(malformed(format!(
                    "Invalid principal in policy: {name}. Use arn:aws:iam::TENANT:root."
                )));
            }
            tenants.push(tenant.into());
        }
    }
    Ok(tenants)
}

/// Replaces each `${KEY}` with its value, or gives None if the request has none. For a pattern, what
/// is put in is escaped, so that a value cannot act as a wildcard.
fn expand(mut template: &str, facts: Option<Facts>, pattern: bool) -> Option<String> {
    let mut out = String::new();
    let mut push = |text: &str, special: &str| {
        for character in text.chars() {
            out.extend((pattern && special.contains(character)).then_some('\\'));
            out.push(character);
        }
    };
    while let Some(facts) = facts
        && let Some((before, rest)) = template.split_once("${")
        && let Some((name, after)) = rest.split_once('}')
    {
        push(before, "\\");
        match name {
            "*" | "?" | "$" => push(name, "*?"),
            _ => push(facts(&condition::normalise(name)).first()?, "\\*?"),
        }
        template = after;
    }
    push(template, "\\");
    Some(out)
}

fn check_variables(template: &str) -> Result<()> {
    let mut names = template.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    match names
        .find(|name| !matches!(*name, "*" | "?" | "$") && !condition::is_known(&condition::normalise(name)))
    {
        Some(name) => Err(malformed(format!("Policy has an invalid variable: {name}"))),
        None => Ok(()),
    }
}

impl Patterns {
    fn parse(
        fields: &Map<String, Value>,
        name: &str,
        read: fn(&Value) -> Result<Vec<String>>,
    ) -> Result<Self> {
        match (fields.get(name), fields.get(&format!("Not{name}"))) {
            (Some(value), None) => Ok(Self { list: read(value)?, negated: false }),
            (None, Some(value)) => Ok(Self { list: read(value)?, negated: true }),
            _ => Err(malformed(format!("A statement needs either {name} or Not{name}."))),
        }
    }

    fn cover(&self, test: &dyn Fn(&str) -> bool) -> bool {
        self.list.iter().any(|pattern| test(pattern)) != self.negated
    }
}

impl Statement {
    fn parse(value: &Value, variables: bool) -> Result<Self> {
        let known = [
            "Sid",
            "Effect",
            "Principal",
            "NotPrincipal",
            "Action",
            "NotAction",
            "Resource",
            "NotResource",
            "Condition",
        ];
        let fields = fields(value, &known)?;
        let mut statement = Self {
            allows: match fields.get("Effect").and_then(Value::as_str) {
                Some("Allow") => true,
                Some("Deny") => false,
                _ => return Err(malformed("A statement's Effect must be Allow or Deny.")),
            },
            principals: Patterns::parse(fields, "Principal", principals)?,
            actions: Patterns::parse(fields, "Action", strings)?,
            resources: Patterns::parse(fields, "Resource", strings)?,
            conditions: fields
                .get("Condition")
                .map_or(Ok(Vec::new()), |block| Condition::parse(block, variables))?,
            variables,
        };
        if statement.allows && statement.principals.negated {
            return Err(malformed("NotPrincipal can only deny."));
        }
        for action in &mut statement.actions.list {
            if action != "*" && !action.get(..3).is_some_and(|service| service.eq_ignore_ascii_case("s3:")) {
                return Err(malformed(format!("Policy has invalid action: {action}")));
            }
            action.make_ascii_lowercase();
        }
        for resource in &statement.resources.list {
            if resource != "*" && !resource.starts_with("arn:aws:s3:::") {
                return Err(malformed(format!("Policy has invalid resource: {resource}")));
            }
            if variables {
                check_variables(resource)?;
            }
        }
        Ok(statement)
    }
}

impl Policy {
    pub fn parse(document: &[u8]) -> Result<Self> {
        if document.len() > MAX_POLICY_BYTES {
            return Err(malformed(format!("A policy has at most {MAX_POLICY_BYTES} bytes.")));
        }
        let value = serde_json::from_slice(document)
            .map_err(|error| malformed(format!("The policy is not JSON: {error}")))?;
        let fields = fields(&value, &["Version", "Id", "Statement"])?;
        let variables = match fields.get("Version").map(Value::as_str) {
            Some(Some("2012-10-17")) => true,
            None | Some(Some("2008-10-17")) => false,
            _ => return Err(malformed("The policy's Version must be 2012-10-17 or 2008-10-17.")),
        };
        match fields.get("Statement").map(one_or_many) {
            None | Some([]) => Err(malformed("The policy has no statement.")),
            Some(all) => {
                all.iter().map(|one| Statement::parse(one, variables)).collect::<Result<_>>().map(Self)
            }
        }
    }

    pub fn judge(&self, tenant: Option<&str>, action: &str, resource: &str, facts: Facts) -> Verdict {
        let (action, mut verdict) = (format!("s3:{}", action.to_ascii_lowercase()), Verdict::Silent);
        let steps = Cell::new(MOST_STEPS);
        let facts: Facts = &|name| {
            let values = spend(&steps, 1).map(|()| facts(name)).unwrap_or_default();
            spend(&steps, values.iter().map(String::len).sum()).map(|()| values).unwrap_or_default()
        };
        for statement in &self.0 {
            let variables = statement.variables.then_some(facts);
            let names = |template: &str| {
                expand(template, variables, true).is_some_and(|pattern| fits(&pattern, resource, &steps))
            };
            if statement.principals.cover(&|name| name == "*" || tenant == Some(name))
                && statement.actions.cover(&|pattern| fits(pattern, &action, &steps))
                && statement.resources.cover(&names)
                && statement.conditions.iter().all(|condition| condition.holds(facts, variables, &steps))
            {
                if !statement.allows {
                    return Verdict::Deny;
                }
                verdict = Verdict::Allow;
            }
        }
        if steps.get() == 0 { Verdict::Deny } else { verdict }
    }

    pub fn denies(&self) -> bool {
        self.0.iter().any(|statement| !statement.allows)
    }

    /// Whether it allows something to callers whom it does not pin down.
    pub fn is_public(&self) -> bool {
        self.0.iter().any(|statement| {
            statement.allows
                && statement.principals.cover(&|name| name == "*")
                && !statement.conditions.iter().any(Condition::pins_caller)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;

    fn policy(resource: &str, condition: Value) -> Result<Policy> {
        let statement = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:Get*", "Resource": resource, "Condition": condition});
        Policy::parse(json!({"Version": "2012-10-17", "Statement": statement}).to_string().as_bytes())
    }

    fn facts(key: &str) -> Vec<String> {
        let values: &[&str] = match key {
            "aws:sourceip" => &["10.1.2.3"],
            "aws:currenttime" => &["2020-01-01T00:00:00Z"],
            "aws:securetransport" => &["false"],
            "aws:referer" => &["*"],
            "s3:max-keys" => &["10"],
            "s3:requestobjecttagkeys" => &["a", "b"],
            _ => &[],
        };
        values.iter().map(|value| value.to_string()).collect()
    }

    fn allows(policy: &Policy, resource: &str) -> bool {
        policy.judge(None, "GetObject", resource, &facts) == Verdict::Allow
    }

    #[test]
    fn a_request_that_takes_too_long_to_judge_is_denied() {
        let policy = policy("*", json!({"StringNotLike": {"aws:UserAgent": "*${aws:Referer}b"}})).unwrap();
        let judge = |length: usize| {
            let facts = |key: &str| vec!["a".repeat(if key == "aws:referer" { length } else { 2 * length })];
            policy.judge(None, "GetObject", "x", &facts)
        };
        assert_eq!([judge(100), judge(20_000)], [Verdict::Allow, Verdict::Deny]);
    }

    #[test]
    fn conditions_decide() {
        for (operator, key, value, expected) in [
            ("IpAddress", "aws:SourceIp", "10.0.0.0/8", true),
            ("NotIpAddress", "aws:SourceIp", "10.1.2.3", false),
            ("DateLessThan", "aws:CurrentTime", "2019-06-01", false),
            ("DateGreaterThan", "aws:CurrentTime", "1000", true),
            ("Bool", "aws:SecureTransport", "true", false),
            ("NumericLessThanEquals", "s3:max-keys", "10", true),
            ("StringEquals", "s3:prefix", "a", false),
            ("StringEqualsIfExists", "s3:prefix", "a", true),
            ("StringNotLike", "s3:prefix", "a*", true),
            ("Null", "s3:prefix", "true", true),
            ("ForAnyValue:StringEquals", "s3:RequestObjectTagKeys", "a", true),
            ("ForAllValues:StringEquals", "s3:RequestObjectTagKeys", "a", false),
            ("ForAnyValue:StringNotEquals", "s3:prefix", "a", false),
        ] {
            assert_eq!(
                allows(&policy("*", json!({operator: {key: value}})).unwrap(), "x"),
                expected,
                "{operator}"
            );
        }
    }

    #[test]
    fn a_variable_is_no_wildcard() {
        let policy = policy("arn:aws:s3:::b/${aws:Referer}", json!({})).unwrap();
        assert!(allows(&policy, "arn:aws:s3:::b/*") && !allows(&policy, "arn:aws:s3:::b/secret"));
    }

    #[test]
    fn only_a_narrow_network_is_private() {
        let public =
            |network| policy("*", json!({"IpAddress": {"aws:SourceIp": network}})).unwrap().is_public();
        assert!(public("0.0.0.0/1") && !public("10.0.0.0/8"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_condition_panics(
            operator in "(ForAllValues:)?(String|Numeric|Date|Arn)(Not)?(Equals|Like|LessThan)(IfExists)?|IpAddress|Null",
            key in "aws:SourceIp|s3:max-keys|aws:CurrentTime|s3:ExistingObjectTag/é|é",
            value in "(\\$\\{|\\}|aws:Referer|[*?\\\\é1./-]){0,5}",
        ) {
            if let Ok(policy) = policy(&format!("arn:aws:s3:::{value}"), json!({operator: {key: value}})) {
                let _ = (allows(&policy, "arn:aws:s3:::1"), policy.is_public());
            }
        }
    }
}
