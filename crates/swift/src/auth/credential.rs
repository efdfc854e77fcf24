//! The file with which Varve proves itself to Keystone: the `OS_` variables of an `openrc`.

use serde_json::{Value, json};

/// The body of a request for a token. An error never quotes the file.
pub fn parse(text: &str) -> Result<Value, &'static str> {
    let get = |wanted: &str| {
        let mut settings = text.lines().rev().filter_map(|line| {
            let line = line.trim();
            line.strip_prefix("export ").unwrap_or(line).split_once('=')
        });
        let (_, value) = settings.find(|(name, _)| name.trim() == wanted)?;
        let unquoted = |mark| value.strip_prefix(mark)?.strip_suffix(mark);
        Some(unquoted('"').or_else(|| unquoted('\'')).unwrap_or(value))
    };
    if let (Some(id), Some(secret)) =
        (get("OS_APPLICATION_CREDENTIAL_ID"), get("OS_APPLICATION_CREDENTIAL_SECRET"))
    {
        let credential = json!({ "id": id, "secret": secret });
        let identity = json!({ "methods": ["application_credential"], "application_credential": credential });
        return Ok(json!({ "auth": { "identity": identity } }));
    }
    let (Some(name), Some(password), Some(project)) =
        (get("OS_USERNAME"), get("OS_PASSWORD"), get("OS_PROJECT_NAME"))
    else {
        return Err("it must set OS_USERNAME, OS_PASSWORD and OS_PROJECT_NAME, or \
                    OS_APPLICATION_CREDENTIAL_ID and OS_APPLICATION_CREDENTIAL_SECRET");
    };
    let domain = |of: &str| match get(&format!("OS_{of}_DOMAIN_NAME")) {
        Some(name) => json!({ "name": name }),
        None => json!({ "id": get(&format!("OS_{of}_DOMAIN_ID")).unwrap_or("default") }),
    };
    let user = json!({ "name": name, "password": password, "domain": domain("USER") });
    Ok(json!({ "auth": {
        "identity": { "methods": ["password"], "password": { "user": user } },
        "scope": { "project": { "name": project, "domain": domain("PROJECT") } },
    } }))
}
