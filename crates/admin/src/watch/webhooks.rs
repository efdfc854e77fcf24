//! Posting events to the administrator's URLs.

use crate::wire::{Delivery, Event, EventState};
use axum::http::Uri;
use serde_json::json;
use std::time::Duration;
use tokio::sync::mpsc::Receiver;
use varve_node::Node;

pub const MOST_QUEUED: usize = 256;
const MOST_WEBHOOKS: usize = 16;
const MOST_URL_BYTES: usize = 2048;
const PATIENCE: Duration = Duration::from_secs(5);
/// Before each attempt.
const PAUSE_SECONDS: [u64; 4] = [0, 1, 5, 25];

pub fn check(urls: &[String]) -> Result<(), String> {
    let is_fit = |url: &String| {
        let is_web = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
        };
        url.len() <= MOST_URL_BYTES && url.parse().is_ok_and(is_web)
    };
    if urls.len() > MOST_WEBHOOKS || !urls.iter().all(is_fit) {
        return Err(format!(
            "give at most {MOST_WEBHOOKS} webhooks, each an http or https URL of up to {MOST_URL_BYTES} bytes"
        ));
    }
    Ok(())
}

/// The rest of a URL is often its secret.
pub fn redacted(url: &str) -> String {
    let uri: Uri = url.parse().unwrap_or_default();
    format!("{}://{}/…", uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default())
}

pub async fn post(node: &Node, urls: Vec<String>, event: &Event) -> Vec<Delivery> {
    let (map, is_over) = (node.map(), event.state == EventState::Cleared);
    let text = if is_over {
        format!("Varve, no longer so: {}", event.message)
    } else {
        format!("Varve: {} {}", event.message, event.advice)
    };
    let name = map.node(node.id()).map(|own| &own.name);
    // Chat services show `text`, and read these three as markup.
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let body =
        json!({"text": text, "cluster": format!("{:016x}", map.cluster), "node": name, "event": event})
            .to_string();
    let send = |url: String| {
        let (body, target) = (body.clone(), url.clone());
        let sending = tokio::task::spawn_blocking(move || {
            let request =
                varve_outside::new_agent().post(&target).config().timeout_global(Some(PATIENCE)).build();
            match request.content_type("application/json").send(&body) {
                Ok(answer) => {
                    (!answer.status().is_success()).then(|| format!("it answered {}", answer.status()))
                }
                Err(error) => Some(error.to_string()),
            }
        });
        async { Delivery { url, error: sending.await.unwrap_or_else(|error| Some(error.to_string())) } }
    };
    futures_util::future::join_all(urls.into_iter().map(send)).await
}

pub async fn deliver(node: Node, mut queue: Receiver<Event>) {
    while let Some(event) = queue.recv().await {
        let mut urls = node.map().webhooks.clone();
        // A webhook that is down must not hold up the others for long.
        for pause in PAUSE_SECONDS {
            if urls.is_empty() || pause > 1 && !queue.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_secs(pause)).await;
            let failed = post(&node, urls, &event).await.into_iter().filter_map(|Delivery { url, error }| {
                let error = error?;
                tracing::warn!("cannot post an alert to {}: {error}", redacted(&url));
                Some(url)
            });
            urls = failed.collect();
        }
    }
}
